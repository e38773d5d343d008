"""A training step from layers and a shape alone, for benchmarks and comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnnctl.data import Data, Preprocessing, Samples
from cnnctl.job import parse_job
from cnnctl.training.blueprint import Blueprint, backend_for
from cnnctl.training.trainer import Trainer


def random_data(shape: Sequence[int], classes: int, count: int) -> Data:
    """Bytes of (height, width, channels), which the network sees as (byte / 255 - 0.5) / 0.25."""
    rng, (height, width, channels) = np.random.default_rng(0), shape
    x = rng.integers(0, 256, (count, *shape), np.uint8)
    samples = Samples(x, rng.integers(0, classes, count, np.int32), np.arange(count, dtype=np.int32))
    rule = Preprocessing(
        size=(height, width), channels=channels, mean=(0.5,) * channels, std=(0.25,) * channels
    )
    return Data(samples, None, None, tuple(map(str, range(classes))), rule, "random", ())


def synthetic_trainer(data: Data, **settings: Any) -> Trainer:
    """Started from random weights. `settings` are a job's keys, such as model={"zoo": "resnet18"}."""
    job = parse_job(
        {"name": "synthetic", **settings, "data": {"train": "unread", **settings.get("data", {})}}
    )
    trainer = Trainer(Blueprint(job, data, backend_for(job)))
    trainer.start()
    return trainer
