"""Runs a linked step on a thread pool. Python starts the threads, and the native scheduler does the rest."""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cnnctl.backends.base import Bytes
from cnnctl.backends.cpu.library import KernelLibrary, NativeKernel
from cnnctl.backends.cpu.scheduler import COUNTER_SPACING, KernelCall, StepTables, print_scheduler

POINTER, INTEGER = ctypes.c_void_p, ctypes.c_int64
KERNEL_SIGNATURE = ctypes.CFUNCTYPE(None, POINTER, POINTER, INTEGER)
SCHEDULER_SIGNATURE = ctypes.CFUNCTYPE(None, POINTER, POINTER, INTEGER, INTEGER, POINTER, INTEGER, INTEGER)


class ThreadPool:
    """The calling thread and `threads - 1` background threads, each with scratch memory of its own."""

    def __init__(self, library: KernelLibrary, threads: int, allocate: Callable[[int], Bytes]) -> None:
        self._library, self._allocate = library, allocate
        self._background = ThreadPoolExecutor(max(1, threads - 1), "cnnctl")
        self._scratch = [allocate(0)] * threads

    @functools.cached_property
    def _scheduler(self) -> Callable[..., None]:
        print_source = functools.partial(print_scheduler, self._library.target)
        return SCHEDULER_SIGNATURE(self._library.load_function("scheduler", print_source))

    def reserve_scratch(self, nbytes: int) -> None:
        """Make sure that each thread has at least this much scratch memory."""
        if nbytes > self._scratch[0].size:
            self._scratch = [self._allocate(nbytes) for _ in self._scratch]

    def run(self, schedule: StepTables, steps: int) -> None:
        """Run a schedule `steps` times, and return when all its work is done. ctypes releases the GIL."""
        # Each run has new counters. So a thread that wakes too late finds its own run finished, and returns.
        threads = min(len(self._scratch), schedule.max_chunks)
        counters, scheduler = np.zeros((threads + 1) * COUNTER_SPACING // 8, np.int64), self._scheduler

        def work(thread: int, scratch: Bytes) -> None:
            tables = (counters.ctypes.data, schedule.stages.ctypes.data)
            scheduler(*tables, schedule.tickets, steps, scratch.ctypes.data, thread, threads)

        for thread in range(1, threads):
            self._background.submit(work, thread, self._scratch[thread])
        work(0, self._scratch[0])


class CpuExecutable:
    """A list of kernel calls that can be run many times."""

    def __init__(self, thread_pool: ThreadPool, calls: Sequence[KernelCall]) -> None:
        self.calls, self._thread_pool, self._schedule = calls, thread_pool, StepTables(calls)
        thread_pool.reserve_scratch(max(call.kernel.scratch_bytes for call in calls))

    def run(self, count: int = 1) -> None:
        self._thread_pool.run(self._schedule, count)

    def profile(self) -> list[float]:
        """Time each call, by running a Python callback that reads the clock between every two calls."""
        times: list[float] = []
        callback = KERNEL_SIGNATURE(lambda *_: times.append(time.perf_counter()))
        address = ctypes.cast(callback, POINTER).value or 0
        read_clock = KernelCall(NativeKernel(address, chunks=1, scratch_bytes=0), [])
        calls = [read_clock]
        for call in self.calls:
            calls += [call, read_clock]
        self._thread_pool.run(StepTables(calls), 1)
        return [after - before for before, after in itertools.pairwise(times)]
