"""Formats amounts of memory, durations and lists of names for messages."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Sequence

UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10}


def format_bytes(nbytes: int, rounding: Callable[[float], int] = round) -> str:
    """Give about three digits in a fitting unit. A job accepts the same text as a size.

    A need is rounded with `math.ceil`, so that a limit of the size shown is enough.
    """
    for unit, size in UNITS.items():
        if nbytes >= size:
            steps = 100 if nbytes < 10 * size else 10 if nbytes < 100 * size else 1
            return f"{rounding(nbytes * steps / size) / steps:g} {unit}"
    return f"{nbytes} bytes"


def join_names(names: Sequence[str], most: int = 4) -> str:
    """List the first few names, and count the others."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))
