"""Handles requests to stop: Ctrl-C, and the signals that schedulers send before they end a job."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

# Windows has no SIGUSR1, and its SIGBREAK is the only signal that one program can send to another.
STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.Signals["SIGBREAK" if os.name == "nt" else "SIGUSR1"]]


class Interrupted(BaseException):
    """A signal stopped the work. If that was a run or a sweep, it can be resumed from `folder`."""

    def __init__(self, cause: signal.Signals, folder: Path | None = None) -> None:
        super().__init__(cause, folder)
        self.cause, self.folder = cause, folder

    def __str__(self) -> str:
        remedy = f". To continue, repeat the call with out={str(self.folder)!r}, resume=True"
        return f"stopped by {self.cause.name}{remedy if self.folder else ''}"


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Call `handle` for each stop signal in the block. This works only on Python's main thread."""
    wanted = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []

    def receive(number: int, _frame: object) -> None:
        handle(signal.Signals(number))

    before = {number: signal.signal(number, receive) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
