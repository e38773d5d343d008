"""Draws a training batch as the network sees it, using the step's own formulas."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.devices import open_backend
from cnnctl.compiler.pipeline import plan_program
from cnnctl.compiler.program import Program
from cnnctl.compiler.runtime import Runtime
from cnnctl.data import Data, Fields, assemble, prepare_for_device
from cnnctl.data.batches.patches import PatchSampler
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.dtypes import DType
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.report.pictures import draw_contact_sheet, stretch, to_rgb
from cnnctl.training.progress import shuffle_epochs
from cnnctl.training.step.feed import make_batch

MAX_ROWS, MAX_PIXELS = 24, 2**20


def draw_batch(job: Job, data: Data) -> bytes:
    """Return a PNG file of the first samples of the first epoch, augmented but not normalised."""
    signature, rule = data.signature, data.preprocessing
    count = min(MAX_ROWS, max(2, MAX_PIXELS // math.prod(rule.size)))
    rows = shuffle_epochs(job, data, 0, 1)[0, :count]
    given = _assemble_batch(job, data, rows)
    images = given.inputs[signature.main] * rule.std + rule.mean
    if rule.dtype != "uint8":
        images = stretch(images)
    pictures, captions = [*map(to_rgb, images)], data.format_labels(data.train, rows)
    # Boxes are drawn last, because they change the size of the picture.
    tasks = sorted(signature.outputs.items(), key=lambda item: item[1].kind.picture_side)
    for name, task in tasks:
        for row, target in enumerate(given.targets[name]):
            pictures[row] = task.kind.draw_target(pictures[row], target, task.names)
            if len(signature.outputs) == 1:
                captions[row] = task.kind.write_caption(target, task.names) or captions[row]
    return draw_contact_sheet(np.stack(pictures), captions, tasks[-1][1].kind.picture_side)


def _assemble_batch(job: Job, data: Data, rows: NDArray[np.int32]) -> Fields[NDArray[Any]]:
    """Run the step's batch assembly in NumPy, which for one batch is quicker than compiling."""
    graph, batch, train = Graph(Precision()), make_batch(), data.train
    seed = int(np.uint32(job.seed).view(np.int32))
    given: dict[Tensor, Any] = {batch.valid: len(rows), batch.seed: seed}

    def to_tensor(values: NDArray[Any]) -> Tensor:
        tensor = Tensor(values.shape, DType[values.dtype.name], persistent=True)
        given[tensor] = values
        return tensor

    arrays = Fields(train.inputs, train.targets)
    if sampler := PatchSampler.for_data(data, graph.precision.real):
        chosen = sampler.cut(arrays, rows, sampler.draw_corners(rows[None], seed, first_step=0)[0])
    else:
        chosen = arrays.map(lambda array: array[rows])
    stored = prepare_for_device(chosen, data.signature, graph.precision.real).map(to_tensor)
    batch = replace(batch, sample_of_row=to_tensor(rows).at)
    made = assemble(graph, batch, stored, lambda row: row, len(rows), data.signature, job.data.augment)
    backend = open_backend("reference", 1)
    planned = plan_program(Program(graph.ops, outputs=[*made]), backend)
    runtime = Runtime(backend, [planned])
    for tensor, values in given.items():
        runtime.write(tensor, values)
    runtime.link(planned).run()
    return made.map(runtime.read)
