"""Kernels on disk. The cache is only ever a saving: a damaged entry is a missing one."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import llvmlite

from cnnctl.cache import cache_folder, publish


@functools.cache
def generator_version() -> str:
    """Changes with any source file that kernels are made by, so a stale kernel is never used."""
    package = Path(__file__).parents[1]
    files = sorted(
        path for room in ("graph", "kernels", "backends") for path in (package / room).rglob("*.py")
    )
    return digest(" ".join([llvmlite.__version__, *(path.read_text("utf-8") for path in files)]))[:16]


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
    return cache_folder(f"kernels/{generator_version()}") / digest(key)
