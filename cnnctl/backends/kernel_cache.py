"""Kernels on disk. The cache is only ever a saving: a damaged entry is a missing one."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import llvmlite

from cnnctl.cache import cache_folder, publish

KEPT_SECONDS = 30 * 24 * 3600  # after another version's kernels were last used
VERSION_DIGITS = 16


@functools.cache
def generator_version() -> str:
    """Changes with any source file that kernels are made by, so a stale kernel is never used."""
    package = Path(__file__).parents[1]
    files = sorted(
        path for room in ("graph", "kernels", "backends") for path in (package / room).rglob("*.py")
    )
    sources = (path.read_text("utf-8") for path in files)
    return digest(" ".join([llvmlite.__version__, *sources]))[:VERSION_DIGITS]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def recall(key: str) -> bytes:
    """Empty if there is none."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return b""
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else b""


def remember(key: str, content: bytes) -> bytes:
    with contextlib.suppress(OSError):  # a full or read-only disk only costs the next run some time
        publish(_path(key), hashlib.sha256(content).digest() + content)
    return content


def remembered(key: str, make: Callable[[], bytes]) -> bytes:
    return recall(key) or remember(key, make())


def _path(key: str) -> Path:
    folder = cache_folder(f"kernels/{generator_version()}")
    _evict_beside(folder)
    return folder / digest(key)


@functools.cache
def _evict_beside(folder: Path) -> None:
    """Mark this version's folder as in use, and delete those that have fallen out of it. Once a process."""
    with contextlib.suppress(OSError):
        os.utime(folder)
        for other in folder.parent.glob("[0-9a-f]" * VERSION_DIGITS):
            if folder.stat().st_mtime - other.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
