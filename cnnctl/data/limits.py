"""Limits on input. They lie above real use, and refuse a mistaken or hostile file before it costs much."""

from __future__ import annotations

import psutil

from cnnctl.errors import InputError
from cnnctl.units import format_bytes

MAX_PIXELS = 160_000_000  # in one image file, over all its pages
MAX_SIDE = 16_384  # of data.size
MAX_BANDS = 512  # or pages
MAX_VALUES = 640_000_000  # in one image file, over all its bands
MAX_LIST_BYTES = 2**30  # of a CSV or JSON file
MAX_ARCHIVE_BYTES = 2**38  # of all the files in an archive
MAX_ARCHIVE_FILES = 5_000_000
MAX_EXPANSION = 200  # the size of an archive's files over its own size, once they pass 1 GiB
MAX_INPUTS = 16
MAX_AUGMENTATIONS = 16


def require_memory(nbytes: int, origin: object) -> None:
    free = psutil.virtual_memory().available
    if nbytes > free:
        raise InputError(
            f"{origin}: needs {format_bytes(nbytes)} of memory, and {format_bytes(free)} are free. "
            "If the file is not damaged, use fewer samples, or save them as image files, which need not fit "
            "in memory."
        )
