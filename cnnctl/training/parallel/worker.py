"""A worker carries out the leader's commands. They reach worker 0 first, which relays them to the others."""

from __future__ import annotations

import signal
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.base import Backend, Unsupported
from cnnctl.compiler.choices import Choices
from cnnctl.data import Signature
from cnnctl.data.split import SplitRecord
from cnnctl.errors import InputError
from cnnctl.graph.tensor import Tensor
from cnnctl.installation import VERSION
from cnnctl.job import Job
from cnnctl.tasks.scoring import Batch
from cnnctl.training.parallel.commands import Command, Reply, TensorRef
from cnnctl.training.parallel.parameter_server import AsyncReplica
from cnnctl.training.parallel.placement import inspect_resources, place_worker
from cnnctl.training.parallel.process_group import ProcessGroup
from cnnctl.training.parallel.replicas import PeriodicReplica, Replica, SyncReplica
from cnnctl.training.parallel.transport import Transport, open_transport
from cnnctl.training.preparation import prepare
from cnnctl.training.step.executor import LocalExecutor
from cnnctl.training.step.planner import StepPlanner, StepPlans
from cnnctl.training.step.program import Step
from cnnctl.training.tuning import choose_algorithms, verify_algorithms
from cnnctl.training.watcher import Watcher

# These keys of the job may differ between machines. The data is compared by its content, not by its paths.
LOCAL_KEYS: dict[str, Any] = {
    **dict.fromkeys(("name", "device", "threads", "memory", "tune", "plugins"), True),
    "data": {"train", "val", "test"},
    "model": {"weights"},
}


class Worker:
    """All workers must be created together, because they divide the machine among themselves."""

    # The commands `load_data` and `plan` make these, unless the worker has adopted the leader's.
    _step: Step
    _planner: StepPlanner
    _plans: StepPlans

    def __init__(self, group: ProcessGroup, job: Job) -> None:
        self._group, self._job = group, job
        self._placement = place_worker(group.all_gather(inspect_resources(job)), group.rank)
        group.may_spin = self._placement.has_own_core
        self._transport: Transport | None = None
        self._stop_signal: signal.Signals | None = None
        self._is_consolidated = True
        self._has_adopted = False

    @cached_property
    def backend(self) -> Backend:
        return self._placement.open_backend(self._job)

    def adopt(self, step: Step, plans: StepPlans) -> None:
        """Use the step and the plans of a leader in this process, so that the data is read only once."""
        self._step, self._plans, self._has_adopted = step, plans, True

    def relay(self, command: Command) -> Reply:
        """On worker 0: have all workers carry out the command, and return their results."""
        with self._group.abort_on_error():
            return self._carry_out(self._group.broadcast(command))

    def serve(self) -> Any:
        """On any other worker: carry out commands until worker 0 calls `stop_all`, and return the outcome."""
        with self._group.abort_on_error():
            while isinstance(message := self._group.broadcast(None), Command):
                self._carry_out(message)
            self._close()
        return message

    def stop_all(self, outcome: Any = None) -> None:
        """On worker 0: end the work of all workers, and pass the outcome on to the others."""
        with self._group.abort_on_error():
            self._group.broadcast(outcome)
            self._close()

    def record_signal(self, cause: signal.Signals) -> None:
        """A worker does not stop by itself. It tells the leader in its next reply, and the leader saves."""
        self._stop_signal = cause

    def _close(self) -> None:
        if self._transport:
            with self._group.enforce_timeout():
                self._transport.close()

    def _carry_out(self, command: Command) -> Reply:
        for reference, values in command.writes:
            self._replica.write(self._find_tensor(reference), values)
        replies = self._group.gather((self._call(command), self._stop_signal))
        signals = [stop_signal for _, stop_signal in replies if stop_signal]
        return Reply([result for result, _ in replies], signals[0] if signals else None)

    def _call(self, command: Command) -> Any:
        """A mistake that shows during planning is returned as the result, for the leader to raise."""
        try:
            return getattr(self, command.method)(*command.arguments)
        except (InputError, Unsupported) as error:
            if not command.is_planning:
                raise
            return InputError(f"{self._group.name}: {error}") if isinstance(error, InputError) else error

    # The methods below are the commands, in the order in which the leader first sends them.

    def ask_backend(self, method: str, *arguments: Any) -> Any:
        """Worker 0 answers a question about its card, for a leader that must not open the card itself."""
        return getattr(self.backend, method)(*arguments) if self._group.rank == 0 else None

    def load_data(self, signature: Signature, split: SplitRecord, precision: str) -> dict[str, Any]:
        """Read the data and build the step. Return everything that must be equal on all workers."""
        if self._job.precision == "auto":  # The leader may have taken its precision from a checkpoint.
            self._job = self._job.model_copy(update={"precision": precision})
        if not self._has_adopted:
            self._step, self._planner, _ = prepare(
                self._job, Watcher(), self.backend, self._group.rank, signature, split
            )
        settings = self._job.model_dump(mode="json", exclude=LOCAL_KEYS)
        return {
            **{f"the job's `{key}`": value for key, value in settings.items()},
            "cnnctl's version": VERSION,
            "the kind of device": self.backend.name.partition(":")[0],
            "the precision": self._step.precision,
            "the data": self._step.data.fingerprint,
        }

    def search_algorithms(self, recorded: Choices) -> Choices | None:
        """Worker 0 chooses the convolution algorithms for all workers."""
        if self._group.rank > 0:
            return None
        return choose_algorithms(self._planner, recorded, self._job.tune.budget, Watcher()).choices

    def plan(self, choices: Choices) -> None:
        if not self._has_adopted:
            self._plans = verify_algorithms(self._planner, choices)
            self._planner.require_room(self._plans)

    def link(self) -> tuple[str, ...]:
        """Compile the step and allocate its memory. Return notes for the user."""
        with self._group.enforce_timeout():
            self._replica = self._build_replica()
        self._tensors = _name_tensors(self._step)
        self._group.barrier()  # The job's timeout starts only when the slowest worker has compiled.
        self._group.timeout = self._job.parallel.timeout
        return self._placement.notes

    def run(self, steps: int) -> None:
        self._replica.run(steps)
        self._is_consolidated = False

    def read(self, reference: TensorRef) -> NDArray[Any] | None:
        if reference.shape:  # Scalars, such as the loss, are always up to date on worker 0.
            self._consolidate()
        return self._replica.read(self._find_tensor(reference)) if self._group.rank == 0 else None

    def predict(self, split: str, rows: NDArray[np.int32]) -> list[Batch]:
        """Return the outputs for this worker's part of the rows."""
        self._consolidate()
        own_rows = np.array_split(rows, self._group.size)[self._group.rank]
        samples = replace(self._step.data.splits[split], rows=own_rows)
        return list(self._replica.executor.predict(samples)) if len(own_rows) else []

    def _build_replica(self) -> Replica:
        group, step, parallel = self._group, self._step, self._job.parallel
        if parallel.mode == "periodic":
            return PeriodicReplica(group, LocalExecutor(step, self._plans), step, parallel.period)
        if parallel.mode == "async":
            return AsyncReplica(group, LocalExecutor(step, self._plans), step, parallel.staleness)
        self._transport = open_transport(group, self.backend, self._placement.allows_nccl)
        return SyncReplica(
            group, LocalExecutor(step, self._plans, self._transport.link), step, self._transport
        )

    def _find_tensor(self, reference: TensorRef) -> Tensor:
        root = self._tensors[reference.name]
        return root if reference.shape == root.shape else root.view(reference.shape, reference.offset)

    def _consolidate(self) -> None:
        if not self._is_consolidated:
            self._replica.consolidate()
        self._is_consolidated = True


def _name_tensors(step: Step) -> dict[str, Tensor]:
    """Find the tensors that the leader may write or read: those of the feed, the batch and the state."""
    attributes = [*vars(step.feed).values(), *vars(step.feed.batch).values()]
    tensors = [attribute for attribute in attributes if isinstance(attribute, Tensor)]
    tensors += [buffer for _, buffer in step.state.sections.values()]
    return {tensor.name: tensor for tensor in tensors}
