"""The leader's side: it plans and trains as a lone process would, but the workers do the computing."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

from cnnctl.backends.base import Backend
from cnnctl.compiler.choices import Choices
from cnnctl.data import Samples
from cnnctl.data.samples import Indices
from cnnctl.errors import InputError
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.tasks.scoring import Batch
from cnnctl.training.parallel.commands import Command, Reply, TensorRef
from cnnctl.training.parallel.placement import place_first_worker
from cnnctl.training.step.executor import Executor
from cnnctl.training.step.planner import StepPlanner, StepPlans
from cnnctl.training.step.program import Step
from cnnctl.training.strategy import Strategy
from cnnctl.training.watcher import Watcher

BATCHES_PER_CALL = 4  # Each worker validates this many batches before the leader checks for a stop signal.
# All workers wait for each other at the end of a call. In `async` mode a call must therefore be much longer
# than the staleness, or fast workers could never get ahead of slow ones.
STEPS_PER_STALENESS = 8


class Leader(Strategy):
    """Sends commands to the workers. A run that is already finished may never need to send any."""

    def __init__(self, send: Callable[[Command], Reply], note: Callable[[str], None]) -> None:
        self._send, self._note = send, note
        self._pending_writes: list[tuple[TensorRef, ArrayLike]] = []
        self._has_raised_signal = self._is_loaded = self._is_linked = False

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every `Worker`, and return their results.

        If a worker found a mistake, it is raised here. A stop signal that reached any worker is also raised
        here, once, as if it had been sent to this process.
        """
        writes, self._pending_writes = self._pending_writes, []
        reply = self._send(Command(method, arguments, writes))
        if reply.stop_signal and not self._has_raised_signal:
            self._has_raised_signal = True
            signal.raise_signal(reply.stop_signal)
        if errors := [result for result in reply.results if isinstance(result, Exception)]:
            raise errors[0]
        return reply.results

    def queue_write(self, tensor: Tensor, values: ArrayLike) -> None:
        """The write travels with the next call, which saves a round trip."""
        self._pending_writes.append((TensorRef.from_tensor(tensor), values))

    def open_backend(self, job: Job) -> Backend:
        """Open a back end like worker 0's, for a leader that is not a worker itself.

        It must not occupy worker 0's card. A CUDA context takes memory there, and in exclusive-process mode
        it would lock the worker out.
        """
        placement = place_first_worker(job)
        if not placement.device.startswith("cuda") or placement.is_out_of_cards:
            return placement.open_backend(job)
        from cnnctl.backends.cuda.remote import RemoteCudaPlanner

        return RemoteCudaPlanner(placement.device, lambda *question: self.call("ask_backend", *question)[0])

    def plan(self, step: Step, planner: StepPlanner, recorded: Choices, watcher: Watcher) -> StepPlans:
        """Have worker 0 choose the convolution algorithms, because it may have to time them on its card."""
        self._load_data(step)
        return planner.plan(self.call("search_algorithms", recorded)[0])

    def create_executor(self, step: Step, plans: StepPlans) -> Executor:
        if not self._is_linked:
            self._load_data(step)
            self.call("plan", plans.choices)
            notes = [note for own in self.call("link") for note in own]
            for note in dict.fromkeys(notes):
                self._note(note)
            self._is_linked = True
        parallel = step.job.parallel
        min_steps = STEPS_PER_STALENESS * parallel.staleness if parallel.mode == "async" else 1
        return RemoteExecutor(self, step.data.splits, step.batching.stride, max(1, min_steps))

    def _load_data(self, step: Step) -> None:
        if not self._is_loaded:
            data = step.data
            _require_equal(self.call("load_data", data.signature, data.split_record, step.job.precision))
            self._is_loaded = True


class RemoteExecutor:
    """An `Executor` whose device is all the workers together."""

    def __init__(
        self, leader: Leader, splits: Mapping[str, Samples], batch_rows: int, min_steps: int
    ) -> None:
        """`batch_rows` is how many rows all workers together pass through the network at once."""
        self._leader, self._splits, self._batch_rows = leader, splits, batch_rows
        self.min_steps = min_steps

    def write(self, tensor: Tensor, values: ArrayLike) -> None:
        self._leader.queue_write(tensor, values)

    def read(self, tensor: Tensor) -> NDArray[Any]:
        values: NDArray[Any] = self._leader.call("read", TensorRef.from_tensor(tensor))[0]
        return values

    def read_later(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Only this thread may send commands, so the values are read at once."""
        values = self.read(tensor)
        return lambda: values

    def run(self, steps: int) -> None:
        self._leader.call("run", steps)

    def predict(self, samples: Samples) -> Iterator[Batch]:
        """Every worker has read the data itself, so only the name of the split and its rows are sent."""
        split = next(name for name, each in self._splits.items() if each is samples)
        size = BATCHES_PER_CALL * self._batch_rows
        for start in range(0, len(samples), size):
            for batches in self._leader.call("predict", split, samples.rows[start : start + size]):
                yield from batches

    def cache_features(self, samples: Indices) -> Iterator[tuple[int, int]]:
        """A job with several workers caches no features."""
        return iter(())


def _require_equal(settings: Sequence[Mapping[str, Any]]) -> None:
    """Refuse workers that would not train the same model. There is one mapping for each worker."""
    first = settings[0]
    for rank, own in enumerate(settings):
        if differing := [what for what in {**first, **own} if first.get(what) != own.get(what)]:
            raise InputError(
                f"worker {rank} differs from worker 0 in {' and '.join(differing)}. "
                "Give all workers the same job file, settings and data."
            )
