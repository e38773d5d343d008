"""Keeps arrays that are made from a data set in the user's cache folder.

An entry is built once, checked at every use, and memory-mapped. It is a `.pixels` file, which holds the rows
one after another and then a `RECORD` for each row, and a `.json` manifest, which is written last.
"""

from __future__ import annotations

import hashlib
import math
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from pydantic import BaseModel

from cnnctl.cache import write_atomically
from cnnctl.data.cache.digests import hash_rows
from cnnctl.data.cache.store import SourceCache, delete_entry, mark_as_mapped
from cnnctl.data.ragged import is_ragged, measure_sizes, split_images
from cnnctl.data.samples import Array
from cnnctl.units import format_bytes

# A record holds the digest of a row's source, and the source's own height and width.
RECORD = np.dtype([("identity", "<u8"), ("size", "<i4", 2)])


class CacheEntry(NamedTuple):
    """A cached array, with a digest and a `RECORD` for each of its rows."""

    array: Array
    digests: Array
    records: Array
    label: str  # This says how the entry was made.


class Manifest(BaseModel):
    """The content of an entry's `.json` file."""

    stamp: str  # This changes whenever the source files change.
    shape: tuple[int, ...] = ()  # If the rows are ragged, this leaves out their heights and widths.
    dtype: str = ""
    ragged: bool = False
    label: str = ""
    checksum: str = ""

    def compute_checksum(self, digests: Array, records: Array) -> str:
        """The checksum covers the rows, their records and the manifest itself."""
        own = self.model_dump_json(exclude={"checksum"}).encode()
        return hashlib.sha256(own + digests.tobytes() + records.tobytes()).hexdigest()

    def map_file(self, path: Path) -> tuple[Array, Array]:
        """Return the rows and their records."""
        content = np.memmap(path, np.uint8, "r")
        mark_as_mapped(path, content)
        count, *row_shape = self.shape
        end = len(content) - count * RECORD.itemsize
        values, records = content[:end].view(self.dtype), np.frombuffer(content[end:].tobytes(), RECORD)
        if self.ragged:
            return split_images(np.asarray(values).reshape(-1, *row_shape), records["size"]), records
        return values.reshape(self.shape), records


@dataclass
class EntryWriter:
    """Writes a new entry, a block of rows at a time."""

    path: Path
    file: BinaryIO
    manifest: Manifest
    digests: bytearray = field(default_factory=bytearray)
    records: bytearray = field(default_factory=bytearray)

    def add(self, rows: Array, digests: Array, identities: Array | int = 0, sizes: Array | int = 0) -> None:
        """Append rows, which may be ragged, and remember the identities and sizes of their sources."""
        ragged = is_ragged(rows)
        for part in rows if ragged else [rows]:
            self.file.write(np.ascontiguousarray(part).reshape(-1).data)
        records = np.empty(len(rows), RECORD)
        records["identity"], records["size"] = identities, measure_sizes(rows) if ragged else sizes
        self.digests += digests.tobytes()
        self.records += records.tobytes()
        count, row_shape = len(self.records) // RECORD.itemsize, rows[0].shape[2 if ragged else 0 :]
        self.manifest.shape, self.manifest.dtype = (count, *row_shape), rows[0].dtype.name
        self.manifest.ragged = ragged

    def finish(self, label: str) -> CacheEntry:
        """Write the records and the manifest, which makes the entry valid."""
        self.file.write(self.records)
        self.file.flush()
        digests = np.frombuffer(self.digests, "<u8")
        array, records = self.manifest.map_file(self.path)
        self.manifest.label = label
        self.manifest.checksum = self.manifest.compute_checksum(digests, records)
        write_atomically(self.path.with_suffix(".json"), self.manifest.model_dump_json().encode())
        return CacheEntry(array, digests, records, label)


class ArrayCache(SourceCache):
    """The arrays of one source. Files are never rewritten, so a run that has mapped one is not affected."""

    def find(self, fits: Callable[[str], bool]) -> CacheEntry | None:
        """Return an entry whose label fits. Stale and damaged entries are deleted on the way."""
        for path in sorted(self.folder.glob(f"{self.name}-*.pixels")):
            with suppress(OSError, ValueError, TypeError, OverflowError):
                manifest = Manifest.model_validate_json(path.with_suffix(".json").read_bytes())
                if manifest.stamp == self.stamp and not fits(manifest.label):
                    continue
                if manifest.stamp == self.stamp and (entry := _load_entry(path, manifest)):
                    return entry
            delete_entry(path)
        return None

    @contextmanager
    def write_entry(self, nbytes: int, evict: bool = True) -> Iterator[EntryWriter]:
        """Start an entry of at least `nbytes`. It is deleted again unless `finish` is called."""
        if evict:
            self.make_room(nbytes)
        free = shutil.disk_usage(self.folder).free
        if nbytes > free:
            raise OSError(f"they need {format_bytes(nbytes)}; {self.folder} has {format_bytes(free)} free")
        path = self.folder / f"{self.name}-{uuid.uuid4().hex[:12]}.pixels"
        try:
            with path.open("xb") as file:
                yield EntryWriter(path, file, Manifest(stamp=self.stamp))
        finally:
            if not path.with_suffix(".json").exists():
                delete_entry(path)
        if evict:
            self.make_room(0)  # The size of ragged rows is known only now.

    def load_or_build(self, label: str, shape: tuple[int, ...], dtype: str, blocks: Iterable[Array]) -> Array:
        """Return the array that has this label. Its `blocks` of rows are read only if it must be built."""
        if entry := self.find(lambda found: found == label):
            return entry.array
        # A summary, such as the values in each mask, is small. It is built before the set's images are in
        # use, so it must not evict them.
        holds_images = len(shape) > 2 or dtype == "object"
        with self.write_entry(math.prod(shape) * np.dtype(dtype).itemsize, evict=holds_images) as writer:
            for rows in blocks:
                writer.add(rows, hash_rows(rows))
            entry = writer.finish(label)
        return entry.array


def _load_entry(path: Path, manifest: Manifest) -> CacheEntry | None:
    """Map an entry and mark it as used, by touching its manifest. Return None if it is damaged."""
    array, records = manifest.map_file(path)
    digests = hash_rows(array)
    if manifest.checksum != manifest.compute_checksum(digests, records):
        return None
    path.with_suffix(".json").touch()
    return CacheEntry(array, digests, records, manifest.label)
