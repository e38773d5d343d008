"""The cache folder. It holds what can be made again: compiled kernels, timings, decoded images, downloads."""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

CHECKSUM_BYTES = 32


def get_cache_folder(name: str) -> Path:
    """Return the cache's subfolder of this name, and create it if it is missing."""
    root = os.environ.get("CNNCTL_CACHE") or platformdirs.user_cache_dir("cnnctl")
    folder = Path(root, name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """Write a cache file so that other processes see either all of it or none of it."""
    with tempfile.TemporaryDirectory(".part", dir=path.parent) as folder:
        temporary = Path(folder, path.name)
        temporary.write_bytes(content)
        temporary.replace(path)


def write_checked(path: Path, content: bytes) -> None:
    """Write a cache file that starts with the SHA-256 checksum of its content."""
    write_atomically(path, hashlib.sha256(content).digest() + content)


def read_checked(path: Path) -> bytes:
    """Return the content that `write_checked` wrote, or no bytes if the file is damaged."""
    stored = path.read_bytes()
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else b""
