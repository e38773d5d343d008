"""A step as a table of kernels, and the threads that walk it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from cnnctl.backends.base import Bytes
from cnnctl.backends.cpu.library import Library, Native
from cnnctl.backends.cpu.walker import walker_source

POINTER, INTEGER = ctypes.c_void_p, ctypes.c_int64
KERNEL = ctypes.CFUNCTYPE(None, POINTER, POINTER, INTEGER)
WALKER = ctypes.CFUNCTYPE(None, POINTER, POINTER, INTEGER, INTEGER, POINTER)


@dataclass(frozen=True)
class Call:
    kernel: Native
    arguments: Sequence[Bytes]  # views that start at each tensor, and keep its buffer alive


class Table:
    """The stages and calls that the walker reads. Neighbouring kernels of one chunk share a stage."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.owners = calls
        self.arguments = np.array([view.ctypes.data for call in calls for view in call.arguments], np.int64)
        starts = itertools.accumulate(
            (8 * len(call.arguments) for call in calls), initial=self.arguments.ctypes.data
        )
        self.calls = np.array([(call.kernel.address, start) for call, start in zip(calls, starts)], np.int64)
        chunks = [call.kernel.chunks for call in calls]
        firsts = [i for i, count in enumerate(chunks) if i == 0 or count > 1 or chunks[i - 1] > 1]
        ends = np.cumsum([chunks[i] for i in firsts])
        bounds = self.calls.ctypes.data + 16 * np.array([*firsts, len(calls)])
        self.stages = np.column_stack([ends, bounds[:-1], bounds[1:]]).astype(np.int64)
        self.tickets, self.widest = int(ends[-1]), max(chunks)


class Team:
    """The calling thread and some helpers, each with scratch memory of its own."""

    def __init__(self, library: Library, threads: int, allocate: Callable[[int], Bytes]) -> None:
        self._library, self._allocate = library, allocate
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), "cnnctl")
        self._scratch = [allocate(0)] * threads

    @functools.cached_property
    def _walk(self) -> Callable[..., None]:
        return WALKER(
            self._library.function(functools.partial(walker_source, self._library.target), "walker")
        )

    def reserve(self, nbytes: int) -> None:
        if nbytes > self._scratch[0].size:
            self._scratch = [self._allocate(nbytes) for _ in self._scratch]

    def run(self, table: Table, steps: int) -> None:
        # Fresh counters each time: a helper that wakes too late finds its own run finished, and leaves.
        counters, walk = np.zeros(32, np.int64), self._walk

        def work(scratch: Bytes) -> None:
            walk(counters.ctypes.data, table.stages.ctypes.data, table.tickets, steps, scratch.ctypes.data)

        for scratch in self._scratch[1 : table.widest]:
            self._helpers.submit(work, scratch)
        work(self._scratch[0])


class CpuExecutable:
    def __init__(self, team: Team, calls: Sequence[Call]) -> None:
        self._team, self._calls, self._table = team, calls, Table(calls)
        team.reserve(max(call.kernel.scratch_bytes for call in calls))

    def run(self, count: int = 1) -> None:
        self._team.run(self._table, count)

    def profile(self) -> list[float]:
        times: list[float] = []
        clock = KERNEL(lambda *_: times.append(time.perf_counter()))
        tick = Call(Native(ctypes.cast(clock, POINTER).value or 0, 1, 0), [])
        self._team.run(Table([tick, *(entry for call in self._calls for entry in (call, tick))]), 1)
        return [after - before for before, after in itertools.pairwise(times)]
