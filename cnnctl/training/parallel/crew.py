"""The workers as MPI joins them: how they wait for each other, and how a job ends when one fails."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import psutil
from mpi4py import MPI
from mpi4py.util import pkl5

from cnnctl.errors import InputError, RunError
from cnnctl.training.parallel.placement import Seat
from cnnctl.training.parallel.remote import START_SECONDS, TICK_SECONDS
from cnnctl.training.signals import Interrupted

NAP_SECONDS = 2e-4
EAGER_SECONDS = 0.25  # of waiting without a nap, for a worker with cores of its own
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))  # the second is how Windows yields


class Crew:
    def __init__(self) -> None:
        self.world = MPI.COMM_WORLD
        self.rank, self.size = self.world.rank, self.world.size
        self.name = f"worker {self.rank} on {socket.gethostname()}"
        self.timeout: float = START_SECONDS
        self._objects = pkl5.Intracomm(self.world)  # which has no limit of 2 GB
        self._wait: object = None
        self._eager = 0.0
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        self.seat = self._seat()
        self._eager = 0.0 if self.seat.crowded else EAGER_SECONDS

    def _seat(self) -> Seat:
        process = psutil.Process()
        cores = set(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else {0}
        host, cards = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
        seats = self.all_of((host, cores, cards))
        sharing = sum(h == host and not cores.isdisjoint(c) for h, c, _ in seats)
        tenants = sum(h == host for h, _, _ in seats)
        return Seat(tenants, sharing, sum((h, c) == (host, cards) for h, _, c in seats[: self.rank]))

    def broadcast(self, value: Any) -> Any:
        """Worker 0's."""
        with self.meeting():
            return self._objects.bcast(value)

    def gather(self, value: Any) -> list[Any]:
        """Every worker's on worker 0, and none on the others."""
        with self.meeting():
            return self._objects.gather(value) or []

    def all_of(self, value: Any) -> list[Any]:
        with self.meeting():
            return self.world.allgather(value)

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """MPI's blocking calls spin, so they come only once everyone has arrived."""
        with self.watched():
            self.poll(self.world.Ibarrier().Test)
            yield

    def poll(self, done: Callable[[], object], eager: bool = True) -> None:
        """Waits without keeping the core from anyone who has work."""
        napping = time.perf_counter() + eager * self._eager
        while not done():
            _give_way() if time.perf_counter() < napping else time.sleep(NAP_SECONDS)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Ends the job if this takes longer than the timeout, wherever the thread is stuck."""
        outer, self._wait = self._wait, object()
        try:
            yield
        finally:
            self._wait = outer

    def _watch(self) -> None:
        """Counts ticks, not the clock, so that a job may be suspended as a whole."""
        seen, waited = None, 0.0
        while waited < self.timeout:
            time.sleep(TICK_SECONDS)
            seen, waited = self._wait, waited + TICK_SECONDS if seen and seen is self._wait else 0
        self._abort(
            f"waited {self.timeout:g} s for another worker, which hangs or is lost. "
            "If it is only slow, raise parallel.timeout."
        )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Surrounds work that the others count on: they cannot go on if it fails."""
        try:
            yield
        except (InputError, RunError, OSError, MemoryError, Interrupted, KeyboardInterrupt) as error:
            self._abort(f"failed: {str(error) or type(error).__name__}")
        except Exception as error:
            self._abort(f"failed: {error!r}", error)

    def _abort(self, problem: str, cause: Exception | None = None) -> NoReturn:
        """No exception could reach the user from here, so the message goes to the log."""
        logging.getLogger("cnnctl").critical("Error: %s %s", self.name, problem, exc_info=cause)
        time.sleep(TICK_SECONDS)  # for the launcher to pass it on
        self.world.Abort(1)
