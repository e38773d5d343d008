"""Runs a linked step on a thread pool. Python starts the threads, and the native scheduler does the rest."""

from __future__ import annotations

import ctypes
import functools
import itertools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from cnnctl.backends.base import Bytes
from cnnctl.backends.cpu.library import KernelLibrary, NativeKernel
from cnnctl.backends.cpu.scheduler import COUNTER_SPACING, KernelCall, StepTables, print_scheduler

POINTER, INTEGER = ctypes.c_void_p, ctypes.c_int64
KERNEL_SIGNATURE = ctypes.CFUNCTYPE(None, POINTER, POINTER, INTEGER)
SCHEDULER_SIGNATURE = ctypes.CFUNCTYPE(None, POINTER, POINTER, INTEGER, INTEGER, POINTER, INTEGER, INTEGER)
JobQueue = queue.SimpleQueue[Callable[[int], None] | None]


class ThreadPool:
    """The calling thread and `threads - 1` background threads, each with scratch memory of its own."""

    def __init__(self, library: KernelLibrary, threads: int, allocate: Callable[[int], Bytes]) -> None:
        self._library, self._allocate = library, allocate
        self._queues: list[JobQueue] = []  # Each background thread has one, from when it is first needed.
        weakref.finalize(self, _stop_threads, self._queues)
        self._scratch, self._scratch_addresses = [allocate(0)] * threads, [0] * threads

    @functools.cached_property
    def _scheduler(self) -> Callable[..., None]:
        print_source = functools.partial(print_scheduler, self._library.target)
        return SCHEDULER_SIGNATURE(self._library.load_function("scheduler", print_source))

    def reserve_scratch(self, nbytes: int) -> None:
        """Make sure that each thread has at least this much scratch memory."""
        if nbytes > self._scratch[0].size:
            self._scratch = [self._allocate(nbytes) for _ in self._scratch]
            self._scratch_addresses = [scratch.ctypes.data for scratch in self._scratch]

    def run(self, schedule: StepTables, steps: int) -> None:
        """Run a schedule `steps` times, and return when all its work is done. ctypes releases the GIL."""
        # Each run has new counters. So a thread that wakes too late finds its own run finished, and returns.
        threads = min(len(self._scratch), schedule.max_chunks)
        counters = (INTEGER * ((threads + 1) * COUNTER_SPACING // 8))()
        scheduler, scratch = self._scheduler, self._scratch_addresses

        def work(thread: int) -> None:
            scheduler(counters, schedule.address, schedule.tickets, steps, scratch[thread], thread, threads)

        while len(self._queues) < threads - 1:
            self._queues.append(JobQueue())
            arguments = (self._queues[-1], len(self._queues))
            threading.Thread(target=_serve, args=arguments, name="cnnctl", daemon=True).start()
        for jobs in self._queues[: threads - 1]:
            jobs.put(work)
        work(0)


def _serve(jobs: JobQueue, thread: int) -> None:
    """Run jobs until None arrives. An executor's bookkeeping would keep the GIL from the caller."""
    while job := jobs.get():
        job(thread)
        del job  # It keeps a whole step's buffers alive.


def _stop_threads(queues: list[JobQueue]) -> None:
    for jobs in queues:
        jobs.put(None)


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
