"""Many whole epochs in one call, for jobs so small that Python would take longer than the device.

The step and the validation run as they always do, so the bits are the same. After each epoch the device
copies the loss, the validation's outputs and the state to the next line of a journal, which the host reads
once for all of them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.base import ALIGNMENT, Launch
from cnnctl.compiler.plan import Plan
from cnnctl.data import Fields, for_device
from cnnctl.graph.expr import const
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Tensor
from cnnctl.tasks import Outputs
from cnnctl.tasks.scoring import Batch
from cnnctl.training.blueprint import Blueprint
from cnnctl.training.course import epoch_orders, learning_rates
from cnnctl.training.trainer import Snapshot, Trainer

FEWEST_EPOCHS, MOST_EPOCHS = 32, 128  # in one call
MOST_FLOPS = 10**9  # of the forward passes in one call, which keeps it short
MOST_LAUNCHES = 2**15
MOST_BYTES = 2**23  # of the journal


def epochs_per_call(blueprint: Blueprint) -> int:
    """Zero for a job that would gain nothing, or whose settings rule it out."""
    job, batching, (step, inference) = blueprint.job, blueprint.batching, blueprint.plans
    if job.parallel.workers > 1 or blueprint.step.stream:
        return 0
    if job.memory.limit or job.train.checkpoint_every < 1 or blueprint.data.signature.task.per_pixel:
        return 0
    passes = _passes(blueprint)
    flops = sum(layer.flops for layer in blueprint.step.network.summary) * batching.rows
    state = sum(buffer.nbytes for _, buffer in blueprint.step.state.sections().values())
    validated = [*blueprint.inference.stored, *blueprint.inference.program.outputs]
    most = min(
        MOST_EPOCHS,
        blueprint.step.feed.capacity // batching.steps,
        MOST_FLOPS // max(1, flops * (batching.steps * batching.slices + passes)),
        MOST_LAUNCHES // (batching.steps * len(step.launches) + passes * len(inference.launches)),
        MOST_BYTES // (state + passes * sum(tensor.nbytes for tensor in validated)),
    )
    return most if min(most, job.train.epochs) >= FEWEST_EPOCHS else 0


def _passes(blueprint: Blueprint) -> int:
    """Of the inference, to validate once."""
    return math.ceil(len(blueprint.data.val or ()) / blueprint.inference.rows)


@dataclass(frozen=True)
class Laps:
    """What some epochs left behind. Each array has a row for each of them."""

    rates: NDArray[Any]  # of an epoch's last step
    loss_sums: NDArray[Any]
    states: Mapping[str, tuple[Any, NDArray[Any]]]
    outputs: Batch  # on the validation data, epoch after epoch

    @property
    def finite(self) -> NDArray[np.bool_]:
        states = [np.isfinite(lines).all(axis=1) for _, lines in self.states.values()]
        return np.asarray(np.all([np.isfinite(self.loss_sums), *states], axis=0))

    def snapshot(self, lap: int) -> Snapshot:
        return Snapshot(
            {prefix: (segments, lines[lap].copy()) for prefix, (segments, lines) in self.states.items()}
        )


class _Lines:
    """Room for several values of one tensor."""

    def __init__(self, tensor: Tensor, count: int) -> None:
        self.tensor, width = tensor, -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT // tensor.dtype.itemsize
        self.buffer = Tensor((count, width), tensor.dtype, "journal", persistent=True)

    def line(self, number: int, like: Tensor) -> Tensor:
        return self.buffer.view(
            like.shape, number * self.buffer.shape[1] + like.byte_offset // like.dtype.itemsize
        )


class Sprint:
    def __init__(self, trainer: Trainer, epochs: int) -> None:
        self._trainer, self._blueprint, self.epochs = trainer, trainer.blueprint, epochs
        blueprint, self._passes = self._blueprint, _passes(trainer.blueprint)
        self._journal: dict[Tensor, _Lines] = {}
        self._sections = blueprint.step.state.sections()
        step, inference = blueprint.plans
        validation = self._validation(inference.launches)
        results = self._copies(blueprint.inference.program.outputs, epochs * self._passes)
        ends = self._copies(
            [trainer.feed.loss_sum, *(buffer for _, buffer in self._sections.values())], epochs
        )
        loss_sum = trainer.feed.loss_sum
        reset = blueprint.backend.lower_map(Map((), (Store(loss_sum, const(0, loss_sum.dtype)),), "update"))
        launches: list[Launch] = []
        for epoch in range(epochs):
            launches += list(step.launches) * blueprint.batching.steps
            for number, forward in enumerate(validation):
                launches += forward + results[epoch * self._passes + number]
            launches += ends[epoch] + reset
        self._executable = trainer.runtime.link(Plan(launches, step.offsets | inference.offsets))

    def run(self, first: int) -> Laps:
        """From the start of epoch `first`, which counts from 0. The last laps may be past the run's end."""
        trainer, job, steps = self._trainer, self._blueprint.job, self._blueprint.batching.steps
        rates = learning_rates(job, steps, first * steps, self.epochs * steps)
        trainer.feed.fill(
            trainer.runtime.write, epoch_orders(job, self._blueprint.data, first, self.epochs), rates
        )
        trainer.runtime.write(self._blueprint.inference.batch.valid, self._blueprint.inference.rows)
        self._executable.run()
        states = {
            prefix: (segments, self._read(buffer)) for prefix, (segments, buffer) in self._sections.items()
        }
        return Laps(rates[steps - 1 :: steps], self._read(trainer.feed.loss_sum), states, self._outputs())

    def _validation(self, forward: Sequence[Launch]) -> list[list[Launch]]:
        """The inference's launches for each batch of the validation data, which stays on the device."""
        inference, val = self._blueprint.inference, self._blueprint.data.val
        if val is None:
            return []
        rows = val.rows[np.minimum(np.arange(self._passes * inference.rows), len(val) - 1)]
        stored = Fields(val.inputs, val.targets).map(lambda array: array[rows])
        batches = {tensor: _Lines(tensor, self._passes) for tensor in inference.stored}
        for lines, values in zip(batches.values(), for_device(stored, inference.signature, inference.real)):
            for number, batch in enumerate(np.split(values, self._passes)):
                self._trainer.runtime.write(lines.line(number, lines.tensor), batch)
        return [_on_line(forward, batches, number) for number in range(self._passes)]

    def _copies(self, tensors: Any, count: int) -> list[list[Launch]]:
        """For each of so many lines, launches that copy the tensors there."""
        launches, journal = list[Launch](), dict[Tensor, _Lines]()
        for tensor in tensors if count else ():
            flat, stand_in = (
                tensor.view((tensor.size,)),
                Tensor((tensor.size,), tensor.dtype, persistent=True),
            )
            launches += self._blueprint.backend.lower_map(
                Map(flat.shape, (Store(stand_in, flat.over(flat.shape)),), "update")
            )
            journal[stand_in] = self._journal[tensor] = _Lines(tensor, count)
        return [_on_line(launches, journal, number) for number in range(count)]

    def _read(self, tensor: Tensor) -> NDArray[Any]:
        return self._trainer.runtime.read(self._journal[tensor].buffer)[:, : tensor.size].reshape(
            -1, *tensor.shape
        )

    def _outputs(self) -> Batch:
        val, outputs = self._blueprint.data.val, {}
        for name, results in self._blueprint.inference.results.items() if val else ():
            assert val is not None
            by_epoch = (self._read(tensor).reshape(self.epochs, -1, *tensor.shape[1:]) for tensor in results)
            values, *rest = (each[:, : len(val)].reshape(-1, *each.shape[2:]) for each in by_epoch)
            outputs[name] = Outputs(values, val.targets[name][np.tile(val.rows, self.epochs)], *rest)
        return outputs


def _on_line(launches: Sequence[Launch], homes: Mapping[Tensor, _Lines], number: int) -> list[Launch]:
    """The same kernels, with that line in the place of each of these tensors."""

    def moved(launch: Launch) -> Launch:
        tensors = [homes[t.root].line(number, t) if t.root in homes else t for t in launch.tensors]
        return launch if tensors == [*launch.tensors] else replace(launch, tensors=tensors)

    return [*map(moved, launches)]
