"""A training step from layers and a shape alone, for benchmarks and comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from cnnctl.compiler.autotune.selection import AlgorithmLimits, AlgorithmSelector
from cnnctl.compiler.compilation import Compilation
from cnnctl.compiler.program import Plan, UnfusedProgram
from cnnctl.data import Data, Preprocessing, Samples, Signature
from cnnctl.job import parse_job
from cnnctl.layers import INPUT, OUTPUT
from cnnctl.tasks import Task
from cnnctl.training.step.device import select_backend
from cnnctl.training.step.executor import LocalExecutor
from cnnctl.training.step.planner import StepPlanner
from cnnctl.training.step.program import Step
from cnnctl.training.step.trainer import Trainer


def random_data(shape: Sequence[int], classes: int, count: int, masks: bool = False) -> Data:
    """Bytes of (height, width, channels), which the network sees as (byte / 255 - 0.5) / 0.25.

    Each has a class or, with `masks`, a class for each pixel.
    """
    rng, (height, width, channels) = np.random.default_rng(0), shape
    x = rng.integers(0, 256, (count, *shape), np.uint8)
    task = Task.parse({"type": "segmentation" if masks else "classification", "classes": [*range(classes)]})
    blank = task.make_blank_target((height, width))
    y = rng.integers(0, classes, (count, *blank.shape), blank.dtype)
    rule = Preprocessing(
        size=(height, width), channels=channels, mean=(0.5,) * channels, std=(0.25,) * channels
    )
    samples = Samples({INPUT: x}, {OUTPUT: y}, np.arange(count, dtype=np.int32))
    return Data(samples, None, None, Signature(inputs={INPUT: rule}, outputs={OUTPUT: task}), "random", ())


def write_boxes(folder, count):
    """Write noisy images with up to two red or green rectangles, and their labels in YOLO's layout."""
    rng, size = np.random.default_rng(0), np.array([72, 48])
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        image, lines = rng.integers(0, 80, (*size[::-1], 3), np.uint8), []
        for left in (0, 36)[: rng.choice(3, p=[0.1, 0.3, 0.6])]:
            label, sides = rng.integers(2), rng.integers(16, 32, 2)
            x, y = corner = rng.integers([left, 0], [left + 36, 48] - sides)
            image[y : y + sides[1], x : x + sides[0], label] = 255
            lines.append(" ".join(map(str, [label, *(corner + sides / 2) / size, *sides / size])))
        Image.fromarray(image).save(folder / f"images/{number}.png")
        (folder / f"labels/{number}.txt").write_text("\n".join(lines))


def plan_ops(ops, outputs, backend) -> Plan:
    """Fuse and plan some ops as a job with default settings would."""
    compilation = Compilation([UnfusedProgram(ops, outputs)], backend)
    selector = AlgorithmSelector(backend, backend.precisions[0], AlgorithmLimits())
    return compilation.create_planner(selector.select_all(compilation.find_problems({}), {})).plan(2)[0]


def build_step(job, data, backend=None):
    """Return the job's step on this data, and its planner."""
    backend = backend or select_backend(job)
    step = Step(job, data, backend)
    return step, StepPlanner(step, backend)


def start_trainer(step, plans):
    """Compile the step, and start it from random weights."""
    trainer = Trainer(step, LocalExecutor(step, plans))
    trainer.start()
    return trainer


def synthetic_trainer(data: Data, /, **settings: Any) -> Trainer:
    """Started from random weights. `settings` are a job's keys, such as model={"zoo": "resnet18"}."""
    job = parse_job(
        {
            "name": "synthetic",
            "task": data.signature.task.type,
            **settings,
            "data": {"train": "unread", **settings.get("data", {})},
        }
    )
    step, planner = build_step(job, data)
    return start_trainer(step, planner.plan())
