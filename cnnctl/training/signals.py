"""Requests to stop: Ctrl-C, and what schedulers send before they take a machine away."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")]


class Interrupted(BaseException):
    """A signal stopped the work. If that was training, `folder` holds a checkpoint to resume from."""

    def __init__(self, cause: signal.Signals, folder: Path | None = None) -> None:
        super().__init__(f"stopped by {cause.name}")
        self.cause, self.folder = cause, folder


@contextlib.contextmanager
def on_stop_signal(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Python delivers signals to the main thread only, so on any other this does nothing."""
    wanted = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {s: signal.signal(s, lambda number, _: handle(signal.Signals(number))) for s in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
