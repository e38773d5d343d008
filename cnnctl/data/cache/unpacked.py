"""Keeps the files that are unpacked from an archive or a Parquet file in the user's cache folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cnnctl.cache import write_atomically
from cnnctl.data.cache.store import FolderManifest, SourceCache, compute_stamp, delete_entry, mark_as_used


def load_or_unpack(source: Path, unpack: Callable[[Path], None]) -> Path:
    """Return the folder of a source's files. If it is missing or has changed, `unpack` fills a new one."""
    with SourceCache.open(f"{source.absolute()} (unpacked)", [str(source)]) as cache:
        folder = cache.folder / f"{cache.name}-{cache.stamp[:12]}.files"
        manifest = folder.with_suffix(".json")
        mark_as_used(folder)
        with suppress(OSError, ValueError):
            if FolderManifest.model_validate_json(manifest.read_bytes()) == _describe(folder, cache.stamp):
                manifest.touch()
                return folder
        for stale in cache.folder.glob(f"{cache.name}-*.files"):
            delete_entry(stale)
        folder.mkdir()
        try:
            unpack(folder)
            write_atomically(manifest, _describe(folder, cache.stamp).model_dump_json().encode())
        finally:
            if not manifest.exists():
                delete_entry(folder)
        cache.make_room(0)
        return folder


def _describe(folder: Path, stamp: str) -> FolderManifest:
    paths = sorted(parent + os.sep + name for parent, _, names in os.walk(folder) for name in names)
    nbytes = sum(os.lstat(path).st_size for path in paths)
    return FolderManifest(stamp=stamp, checksum=compute_stamp(paths), nbytes=nbytes)
