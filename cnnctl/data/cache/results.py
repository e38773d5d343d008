"""Keeps small results that are slow to compute, such as the near-copies in a data set."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from cnnctl.cache import get_cache_folder, read_checked, write_checked

UNUSED_DAYS = 30  # Cached data is deleted after this many days without use.


def load_or_compute(kind: str, key: str, compute: Callable[[], bytes]) -> bytes:
    """`key` is a digest of all that the result depends on. A cache that cannot be used only costs time."""
    with suppress(OSError):
        if content := read_checked(path := get_cache_folder(kind) / key):
            path.touch()
            return content
    content = compute()
    with suppress(OSError):
        folder, expiry = get_cache_folder(kind), time.time() - UNUSED_DAYS * 86400
        write_checked(folder / key, content)
        for other in folder.iterdir():
            if other.is_file() and other.stat().st_mtime < expiry:
                other.unlink()
    return content
