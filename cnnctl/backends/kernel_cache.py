"""The disk cache of generated and compiled kernels.

Each entry is one file, `kernels/GENERATOR_HASH/KEY_HASH`, that holds a SHA-256 checksum and then the content.
The cache only saves time, so a damaged entry counts as missing and a failed write is ignored.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import llvmlite

from cnnctl.cache import get_cache_folder, read_checked, write_checked

KEPT_SECONDS = 30 * 24 * 3600  # Another version's kernels are deleted after this long without use.
GENERATOR_PACKAGES = ("graph", "kernels", "backends")
GENERATOR_DIGITS = 16


@functools.cache
def hash_generator() -> str:
    """Hash all source code that generates kernels, so that no kernel outlives a change to that code."""
    root = Path(__file__).parents[1]
    files = sorted(path for package in GENERATOR_PACKAGES for path in (root / package).rglob("*.py"))
    sources = [path.read_text("utf-8") for path in files]
    return hash_text(" ".join([llvmlite.__version__, *sources]))[:GENERATOR_DIGITS]


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def read_entry(key: str) -> bytes:
    """Return the content that is cached under `key`, or no bytes if it is missing or damaged."""
    try:
        return read_checked(_locate_entry(key))
    except OSError:
        return b""


def write_entry(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):  # A full or read-only disk only costs the next run some time.
        write_checked(_locate_entry(key), content)


def read_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the content that is cached under `key`. If there is none, build it and cache it."""
    content = read_entry(key)
    if not content:
        content = build()
        write_entry(key, content)
    return content


def _locate_entry(key: str) -> Path:
    folder = get_cache_folder(f"kernels/{hash_generator()}")
    _evict_other_versions(folder)
    return folder / hash_text(key)


@functools.cache
def _evict_other_versions(folder: Path) -> None:
    """Mark this version's folder as used now, and delete the folders of long unused versions.

    The decorator makes this happen only once in each process.
    """
    with contextlib.suppress(OSError):
        os.utime(folder)
        for other in folder.parent.glob("[0-9a-f]" * GENERATOR_DIGITS):
            if folder.stat().st_mtime - other.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
