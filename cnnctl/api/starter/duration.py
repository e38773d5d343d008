"""Estimates how long a job will train, from its layers and from a short measurement of the device."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from cnnctl.backends.base import Backend
from cnnctl.backends.devices import open_backend
from cnnctl.backends.host import HostBackend
from cnnctl.data import Data, Preprocessing, Samples, Signature, Survey
from cnnctl.errors import InputError
from cnnctl.job import Job, parse_job
from cnnctl.layers import INPUT, OUTPUT, Network
from cnnctl.layers.linear import Conv2d
from cnnctl.layers.wiring import index_by_name
from cnnctl.tasks import Task
from cnnctl.training.step.executor import LocalExecutor
from cnnctl.training.step.frozen_prefix import allows_caching, find_last_frozen_outputs, fits_cache
from cnnctl.training.step.planner import StepPlanner
from cnnctl.training.step.program import Step
from cnnctl.training.step.timing import time_steps
from cnnctl.training.step.tracing import trace_network
from cnnctl.training.step.trainer import Trainer

# Work is counted in FLOPs. What the memory's speed limits is counted as the FLOPs that take equally long.
FLOPS_PER_ELEMENT = 120  # This is for each value that a convolution writes.
FLOPS_PER_UPDATE = 350  # This is for each trained parameter in each step.
WINOGRAD_SAVING = 3  # The CPU computes a 3x3 convolution with about a third of its multiplications.
TRAINING_PASSES = 3  # A trained layer has one forward pass and two backward passes.

# These times do not depend on the device.
START_SECONDS, SECONDS_PER_LAYER = 2.0, 0.06  # They cover compiling, and writing the report.
SECONDS_PER_SAVED_VALUE = 4e-9  # This is for the checkpoint after each epoch.
SECONDS_PER_FILE, SECONDS_PER_PIXEL = 1e-4, 3e-9  # They cover decoding.

# The device is timed on one block of ConvNeXt, which takes a few seconds to compile the first time.
PROBE_SIZE = (56, 56)
PROBE_LAYERS = [
    {"type": "conv", "channels": 256, "kernel": 4, "stride": 4, "padding": 0},
    {"type": "conv", "channels": 256, "kernel": 7, "groups": 256},
    {"type": "conv", "channels": 1024, "kernel": 1},
    "gelu",
    {"type": "conv", "channels": 256, "kernel": 1},
    "global_avg_pool",
    {"type": "dense", "units": "classes"},
]


@dataclass(frozen=True)
class DeviceSpeed:
    device: str
    flops_per_second: float


@dataclass(frozen=True)
class Duration:
    """The seconds that a job takes once, and those that it takes for each epoch."""

    once: float
    per_epoch: float

    def count_seconds(self, epochs: int) -> float:
        return self.once + epochs * self.per_epoch

    def count_epochs(self, seconds: float) -> int:
        """Return how many epochs fit in this time."""
        return max(0, math.floor((seconds - self.once) / self.per_epoch))


@functools.cache
def measure_speed() -> DeviceSpeed:
    """Time a few training steps on the device that `device: auto` stands for."""
    backend = _open_usable_backend()
    rows = 16 if isinstance(backend, HostBackend) else 256
    job = parse_job(
        {"data": {"train": "unread"}, "model": {"layers": PROBE_LAYERS}, "train": {"batch_size": rows}}
    )
    step = Step(job, _make_blank_data(rows), backend)
    trainer = Trainer(step, LocalExecutor(step, StepPlanner(step, backend).plan()))
    trainer.start()
    seconds = min(time_steps(trainer, 1) for _ in range(8))
    flops = TRAINING_PASSES * rows * sum(_count_flops(job, step.network, has_winograd=False))
    return DeviceSpeed(backend.name, flops / seconds)


def estimate_duration(job: Job, found: Survey, speed: DeviceSpeed) -> Duration:
    """Estimate the time of a job with one input and one output, on data that has not been loaded."""
    size = job.data.size or found.size
    shapes, classes = {INPUT: (1, *size, found.channels)}, {OUTPUT: len(found.task.names)}
    trace = trace_network(job.model.resolved_layers, shapes, classes, training=True)
    network = trace.network
    trained = [parameter for parameter in network.parameters if parameter.lr_mult]
    learning_layers = {parameter.name.rpartition(".")[0] for parameter in trained}
    first = next(place for place, layer in enumerate(network.summary) if layer.name in learning_layers)
    flops = _count_flops(job, network, has_winograd=speed.device == "cpu")
    frozen, learning = sum(flops[:first]), sum(flops[first:])

    patches = math.ceil(math.prod(found.size) / math.prod(size)) if job.data.resize == "patch" else 1
    counts = (found.samples, found.val_samples or found.samples // 10, found.test_samples)
    train, val, test = (count * patches for count in counts)
    trained_values = sum(parameter.tensor.size for parameter in trained)
    updates = math.ceil(train / int(job.train.batch_size)) * trained_values * FLOPS_PER_UPDATE
    epoch_flops = (TRAINING_PASSES * train + val) * learning + updates
    once_flops = val * learning + test * (frozen + learning)  # The report validates the best epoch again.
    if allows_caching(job) and fits_cache(find_last_frozen_outputs(trace), train + val):
        once_flops += (train + val) * frozen
    else:
        epoch_flops += (train + val) * frozen
        once_flops += val * frozen

    saved_values = sum(layer.parameters for layer in network.summary) + 2 * trained_values
    files = sum(counts) * found.from_files
    decoding = files * (SECONDS_PER_FILE + SECONDS_PER_PIXEL * math.prod(found.size))
    starting = START_SECONDS + SECONDS_PER_LAYER * len(network.summary)
    return Duration(
        once=starting + decoding + once_flops / speed.flops_per_second,
        per_epoch=epoch_flops / speed.flops_per_second + SECONDS_PER_SAVED_VALUE * saved_values,
    )


def _open_usable_backend() -> Backend:
    """A card that does not work is no reason to write no job. `train` says what is wrong with it."""
    try:
        return open_backend("auto")
    except InputError:
        return open_backend("cpu")


def _make_blank_data(count: int) -> Data:
    images, labels = np.zeros((count, *PROBE_SIZE, 3), np.uint8), np.zeros(count, np.int32)
    samples = Samples({INPUT: images}, {OUTPUT: labels}, np.arange(count, dtype=np.int32))
    rule = Preprocessing(size=PROBE_SIZE, channels=3, mean=(0.5,) * 3, std=(0.25,) * 3)
    task = Task.parse({"type": "classification", "classes": ["a", "b"]})
    return Data(samples, None, None, Signature(inputs={INPUT: rule}, outputs={OUTPUT: task}), "blank", ())


def _count_flops(job: Job, network: Network, has_winograd: bool) -> list[float]:
    """Count each layer's work on one sample. Other layers than convolutions are mostly fused into those."""
    specs = index_by_name(job.model.resolved_layers)
    counts = []
    for layer in network.summary:
        spec = specs[layer.name]
        is_plain_3x3 = isinstance(spec, Conv2d) and (spec.kernel, spec.stride, spec.groups) == (
            (3, 3),
            (1, 1),
            1,
        )
        products = layer.flops / (WINOGRAD_SAVING if has_winograd and is_plain_3x3 else 1)
        counts.append(products + FLOPS_PER_ELEMENT * math.prod(layer.output.shape[1:]) if layer.flops else 0)
    return counts
