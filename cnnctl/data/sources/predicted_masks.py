"""Tells the masks that `predict` wrote from a user's own, by their palette."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from cnnctl.tasks.targets.masks import DISTINCT_COLOURS, make_palette

HEAD_BYTES = 1024  # A PNG file that `predict` wrote has its palette within these.
MARK_START = 3 + len(DISTINCT_COLOURS)  # From this byte on, the palette is the same in all versions.


@functools.cache
def get_palette() -> bytes:
    return make_palette().tobytes()


def is_predicted(path: str) -> bool:
    if not path.endswith(".png") or not Path(path).is_file() or not os.access(path, os.R_OK):
        return False
    with Path(path).open("rb") as file:
        return get_palette()[MARK_START:] in file.read(HEAD_BYTES)
