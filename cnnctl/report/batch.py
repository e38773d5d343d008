"""A training batch as the network sees it, made by the step's own formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.devices import open_backend
from cnnctl.compiler.plan import Program, plan
from cnnctl.compiler.runtime import Runtime
from cnnctl.data import Data, assemble
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.dtypes import DType
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.report.pictures import contact_sheet
from cnnctl.training.course import epoch_order
from cnnctl.training.feed import new_batch

MOST_ROWS, MOST_PIXELS = 24, 2**20


def batch_picture(job: Job, data: Data) -> bytes:
    """The first samples of the first epoch, augmented, as a PNG file. Only the normalisation is undone."""
    rule = data.preprocessing
    count = min(MOST_ROWS, max(2, MOST_PIXELS // math.prod(rule.size)))
    x, targets = _assembled(job, data, epoch_order(data.train.rows, job.seed, 0)[:count])
    return contact_sheet(x * rule.std + rule.mean, [_caption(target, data.classes) for target in targets])


def _assembled(job: Job, data: Data, rows: NDArray[np.int32]) -> tuple[NDArray[Any], NDArray[Any]]:
    """In NumPy, which for one batch is quicker than compiling."""
    graph, batch, rule = Graph(Precision()), new_batch(), data.preprocessing
    images = Tensor((len(rows), *rule.shape), DType[rule.dtype], "images", persistent=True)
    labels = Tensor((len(rows),), DType.int32, "labels", persistent=True)
    stored = (images, labels, lambda row: row)
    x, target = assemble(graph, batch, *stored, len(rows), rule, job.data.augment, len(data.classes))
    assert target is not None
    backend = open_backend("reference", 1)
    planned = plan(Program(graph.ops, outputs=[x, target]), backend)
    runtime = Runtime(backend, [planned])
    runtime.write(images, data.train.x[rows])
    runtime.write(labels, data.train.y[rows])
    runtime.write(batch.valid, len(rows))
    runtime.write(batch.seed, np.uint32(job.seed).view(np.int32))
    runtime.link(planned).run()
    return runtime.read(x), runtime.read(target)


def _caption(target: NDArray[Any], classes: Sequence[str]) -> str:
    """A class, or the shares of mixed ones."""
    if not target.ndim:
        return classes[int(target)]
    return ", ".join(f"{classes[i]} {target[i]:.0%}" for i in np.argsort(-target)[:2] if target[i])
