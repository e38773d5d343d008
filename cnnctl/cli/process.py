"""Settings that make a command start and exit sooner. A program that imports cnnctl keeps its own."""

from __future__ import annotations

import atexit
import functools
import gc
import os

from cnnctl.plugins import get_allowed_plugins

START_UP_OBJECTS = 200_000  # A command's imports leave somewhat fewer objects than this.
YOUNG_OBJECTS = 20_000  # With Python's default, collections take two fifths of the time of tracing a step.


@functools.cache
def configure_process() -> None:
    """Call this before NumPy is imported. Later calls do nothing."""
    # OpenBLAS's idle threads would spin for a tenth of a second, on the cores that the kernels need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # They sleep after 2**16 cycles instead.
    # Pydantic would search every installed package for plug-ins of its own.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    _collect_less_often()
    atexit.register(_skip_last_collection)


def _collect_less_often() -> None:
    """Imports and tracing make many objects and little garbage, so the garbage collector waits for longer."""

    def end_start_up(*_: object) -> None:
        gc.set_threshold(YOUNG_OBJECTS)
        gc.callbacks.remove(end_start_up)

    gc.set_threshold(START_UP_OBJECTS)
    gc.callbacks.append(end_start_up)


def _skip_last_collection() -> None:
    """Leave the objects for the system to free. A plug-in, though, may count on Python to close its files."""
    if not get_allowed_plugins():
        gc.freeze()
