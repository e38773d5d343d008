"""A step as calls on a stream, which are captured once and then replayed as a CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import cupy

if TYPE_CHECKING:
    from cnnctl.backends.cuda.backend import CudaBackend

Call = Callable[[], None]
HOLD = """extern "C" __global__ void hold(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}"""
CYCLES_PER_CALL = 200_000  # more than Python takes to queue one
FEWEST_CALLS = 16  # in a graph that keeps the card busy for longer than the host takes to launch it


class CudaExecutable:
    """The first run is call by call, so that libraries load what they need. Later ones replay a graph."""

    def __init__(self, backend: CudaBackend, calls: Sequence[Call], buffers: Collection[Any]) -> None:
        self._backend, self._stream, self._calls = backend, backend.stream, calls
        self._buffers = buffers  # the calls hold bare pointers
        self._graphs: dict[int, Any] = {}  # by the runs that each makes, the most first

    def run(self, count: int = 1) -> None:
        with self._backend.reporting():
            if count and not self._graphs:
                self._queue_calls(1)
                lengths = dict.fromkeys([FEWEST_CALLS // max(len(self._calls), 1) or 1, 1])
                self._graphs, count = {runs: self._captured(runs) for runs in lengths}, count - 1
            for runs, graph in self._graphs.items():
                launches, count = divmod(count, runs)
                for _ in range(launches):
                    graph.launch(self._stream)

    def _queue_calls(self, runs: int) -> None:
        for call in list(self._calls) * runs:
            call()

    def _captured(self, runs: int) -> Any:
        self._stream.begin_capture()
        try:
            self._queue_calls(runs)
        finally:
            graph = self._stream.end_capture()
        return graph

    def profile(self) -> list[float]:
        """The card is held back while the calls are queued, or short ones would time Python."""
        with self._backend.reporting():
            hold = self._backend.compile(HOLD).get_function("hold")
            self._backend.call(hold, 1, 1, [CYCLES_PER_CALL * len(self._calls)])()
            events = [self._stream.record()]
            for call in self._calls:
                call()
                events.append(self._stream.record())
            self._stream.synchronize()
            return [cupy.cuda.get_elapsed_time(*pair) / 1000 for pair in itertools.pairwise(events)]
