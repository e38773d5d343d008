"""A step as calls on a stream, which are captured once and then replayed as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any, NamedTuple

import cupy
import numpy as np

if TYPE_CHECKING:
    from cnnctl.backends.cuda.backend import CudaBackend

HOLD = """extern "C" __global__ void hold(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}"""
CYCLES_PER_CALL = 200_000  # more than Python takes to queue one
FEWEST_CALLS = 16  # in a graph that keeps the card busy for longer than the host takes to launch it


Span = tuple[int, int]  # of addresses


class Call(NamedTuple):
    queue: Callable[[Any], None]  # on a stream
    aside: bool
    touches: Sequence[Span]
    writes: Sequence[Span]

    def conflicts(self, other: Call) -> bool:
        pairs = [*product(self.writes, other.touches), *product(self.touches, other.writes)]
        return any(
            start < other_end and other_start < end for (start, end), (other_start, other_end) in pairs
        )


def launcher(function: Any, groups: int, threads: int, arguments: Sequence[int]) -> Callable[[Any], None]:
    """Pointers pass as the 64-bit integers that they are."""
    values = tuple(map(np.uint64, arguments))
    return lambda stream: function((groups,), (threads,), values, stream=stream)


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
        """A call that runs aside starts after all before it, and ends before any that shares its bytes.

        That is decided on addresses, so the result is that of one stream however the pool was laid out.
        """
        main, side = self._stream, self._backend.side_stream
        running: list[tuple[Call, Any]] = []
        for call in list(self._calls) * runs:
            if call.aside:
                side.wait_event(main.record())
                call.queue(side)
                running.append((call, side.record()))
                continue
            if ended := max(
                (n for n, (other, _) in enumerate(running, 1) if call.conflicts(other)), default=0
            ):
                main.wait_event(running[ended - 1][1])
                del running[:ended]
            call.queue(main)
        if running:
            main.wait_event(running[-1][1])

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
            launcher(hold, 1, 1, [CYCLES_PER_CALL * len(self._calls)])(self._stream)
            events = [self._stream.record()]
            for call in self._calls:
                call.queue(self._stream)
                events.append(self._stream.record())
            self._stream.synchronize()
            return [cupy.cuda.get_elapsed_time(*pair) / 1000 for pair in pairwise(events)]
