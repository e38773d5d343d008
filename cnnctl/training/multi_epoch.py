"""Runs many whole epochs in one call, for jobs so small that Python would take longer than the device.

The step and the validation use their usual kernels, so the bits are the same. After each epoch the device
copies the loss, the validation outputs and the training state into a log, which the host reads only once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.base import Launch
from cnnctl.compiler.program import Plan
from cnnctl.data import Fields, prepare_for_device
from cnnctl.graph.expr import const
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Tensor
from cnnctl.tasks import Outputs
from cnnctl.tasks.scoring import Batch
from cnnctl.training.device_log import DeviceLog, RowBuffer, redirect_to_row
from cnnctl.training.progress import compute_learning_rates, shuffle_epochs
from cnnctl.training.step.executor import Executor, LocalExecutor
from cnnctl.training.step.parameters import FlatLayout
from cnnctl.training.step.planner import StepPlans
from cnnctl.training.step.program import Step
from cnnctl.training.step.trainer import Snapshot

# These bound one call.
MIN_EPOCHS, MAX_EPOCHS = 32, 128
MAX_FLOPS = 10**9  # It counts the forward passes, and keeps a call short enough to be interrupted soon.
MAX_LAUNCHES = 2**15
MAX_LOG_BYTES = 2**23


def create_multi_epoch_runner(step: Step, executor: Executor) -> MultiEpochRunner | None:
    """Return None for a job that would gain nothing from the runner, or whose settings rule it out."""
    job = step.job
    needs_host = (
        job.parallel.workers > 1 or step.stream or step.feature_cache or job.train.checkpoint_every < 1
    )
    if needs_host or job.memory.limit or not isinstance(executor, LocalExecutor):
        return None
    epochs = _count_epochs_per_call(step, executor.plans)
    return MultiEpochRunner(step, executor, epochs) if min(epochs, job.train.epochs) >= MIN_EPOCHS else None


def _count_epochs_per_call(step: Step, plans: StepPlans) -> int:
    batching, validation, validation_batches = step.batching, step.validation, _count_validation_batches(step)
    batch_flops = sum(layer.flops for layer in step.network.summary) * batching.rows
    batch_bytes = sum(tensor.nbytes for tensor in (*validation.stored, *validation.program.outputs))
    epoch_flops = batch_flops * (batching.steps * batching.slices + validation_batches)
    training_launches = batching.steps * len(plans.step.launches)
    validation_launches = validation_batches * len(plans.validation.launches)
    return min(
        MAX_EPOCHS,
        step.feed.capacity // batching.steps,
        MAX_FLOPS // max(1, epoch_flops),
        MAX_LAUNCHES // (training_launches + validation_launches),
        MAX_LOG_BYTES // (step.state.nbytes + validation_batches * batch_bytes),
    )


def _count_validation_batches(step: Step) -> int:
    return math.ceil(len(step.data.val or ()) / step.validation.rows)


@dataclass(frozen=True)
class EpochResults:
    """What one call logged. Each array has a row for each epoch."""

    rates: NDArray[Any]  # The learning rate of each epoch's last step.
    loss_sums: NDArray[Any]
    states: Mapping[str, tuple[FlatLayout, NDArray[Any]]]
    outputs: Batch  # The outputs for the validation data, one epoch after another.

    @property
    def finite(self) -> NDArray[np.bool_]:
        """For each epoch, whether its loss and its whole state are finite."""
        states = [np.isfinite(rows).all(axis=1) for _, rows in self.states.values()]
        return np.asarray(np.all([np.isfinite(self.loss_sums), *states], axis=0))

    def snapshot(self, index: int) -> Snapshot:
        """Return the state at the end of one of the epochs."""
        return Snapshot({name: (layout, rows[index].copy()) for name, (layout, rows) in self.states.items()})


class MultiEpochRunner:
    """Links the launches of `epochs` epochs, with their validation, into one executable."""

    def __init__(self, step: Step, executor: LocalExecutor, epochs: int) -> None:
        self.epochs = epochs
        self._step, self._data, self._feed, self._validation = step, step.data, step.feed, step.validation
        self._sections, self._validation_batches = step.state.sections, _count_validation_batches(step)
        self._runtime, self._log = executor.runtime, DeviceLog(executor.runtime)
        plans = executor.plans
        validation = self._upload_validation(plans.validation.launches)
        launches = self._list_launches(plans.step.launches, validation)
        self._executable = self._runtime.link(Plan(launches, plans.step.offsets | plans.validation.offsets))

    def run(self, first: int) -> EpochResults:
        """Run from the start of epoch `first`, counting from 0. The last epochs may be past the run's end."""
        job, feed, write = self._step.job, self._feed, self._runtime.write
        steps = self._feed.batching.steps
        rates = compute_learning_rates(job, steps, first * steps, self.epochs * steps)
        feed.fill(write, shuffle_epochs(job, self._data, first, self.epochs), rates)
        write(self._validation.batch.valid, self._validation.rows)
        self._executable.run()
        states = {name: (layout, self._log.read(flat)) for name, (layout, flat) in self._sections.items()}
        return EpochResults(
            rates[steps - 1 :: steps], self._log.read(feed.loss_sum), states, self._read_outputs()
        )

    def _list_launches(self, step: Sequence[Launch], validation: list[list[Launch]]) -> list[Launch]:
        """Each epoch takes its steps, validates and logs each batch, logs its state, and resets the loss."""
        loss_sum = self._feed.loss_sum
        outputs = self._validation.program.outputs
        log_outputs = iter(self._log.lower_copies(outputs, self.epochs * len(validation)))
        state = [loss_sum, *(flat for _, flat in self._sections.values())]
        reset = self._runtime.backend.lower_map(
            Map((), (Store(loss_sum, const(0, loss_sum.dtype)),), "update")
        )
        launches: list[Launch] = []
        for log_state in self._log.lower_copies(state, self.epochs):
            launches += [*step] * self._feed.batching.steps
            for batch in validation:
                launches += batch + next(log_outputs)
            launches += log_state + reset
        return launches

    def _upload_validation(self, forward: Sequence[Launch]) -> list[list[Launch]]:
        """Copy the validation data to the device, and return the forward pass's launches for each batch."""
        inference, val = self._validation, self._data.val
        if val is None:
            return []
        count = self._validation_batches
        padded_rows = val.rows[np.minimum(np.arange(count * inference.rows), len(val) - 1)]
        stored = Fields(val.inputs, val.targets).map(lambda array: array[padded_rows])
        buffers = {tensor: RowBuffer(tensor, count) for tensor in inference.stored}
        for tensor, values in zip(buffers, prepare_for_device(stored, inference.signature, inference.real)):
            for row, batch in enumerate(np.split(values, count)):
                self._runtime.write(buffers[tensor].view_row(row, tensor), batch)
        return [redirect_to_row(forward, buffers, row) for row in range(count)]

    def _read_outputs(self) -> Batch:
        val = self._data.val
        if val is None:
            return {}
        rows = np.tile(val.rows, self.epochs)
        outputs = {}
        for name, results in self._validation.results.items():
            values, *losses = (self._read_without_padding(tensor, len(val)) for tensor in results)
            outputs[name] = Outputs(values, val.targets[name][rows], *losses)
        return outputs

    def _read_without_padding(self, result: Tensor, samples: int) -> NDArray[Any]:
        """Drop the copies of the last sample that fill up each epoch's last validation batch."""
        by_epoch = self._log.read(result).reshape(self.epochs, -1, *result.shape[1:])
        return by_epoch[:, :samples].reshape(-1, *result.shape[1:])
