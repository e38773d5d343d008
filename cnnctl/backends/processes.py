"""Helper processes, which leave Ctrl-C to their parent and do not outlive it, even if it is killed."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import cast

import psutil

MOST_ON_WINDOWS = 60  # it waits on 63 things at most, of which the pool has a few of its own


def process_pool(count: int) -> Executor:
    import loky  # unlike multiprocessing, it neither forks our threads nor runs the user's script again

    count = min(count, MOST_ON_WINDOWS) if sys.platform == "win32" else count
    quiet = {"OPENBLAS_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(count, initializer=_serve, initargs=[os.getpid()], env=quiet)
    with _ignoring_ctrl_c():
        pool.submit(int)  # the first task starts them all
    return cast(Executor, pool)


@contextlib.contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Children inherit this, which covers the time that they take to reach `_serve`."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGINT, handler or signal.SIG_DFL)
        yield


def _serve(parent: int) -> None:
    def follow() -> None:
        try:
            process = psutil.Process(parent)  # which tells it from a later one with its number
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, daemon=True).start()
