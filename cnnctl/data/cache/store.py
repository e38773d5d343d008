"""The folder of cached data: the names and locks of its entries, and the one limit on their size.

An entry is a `.pixels` file or a `.files` folder. It is valid once its `.json` manifest has been written.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock
import PIL
from pydantic import BaseModel, ByteSize, TypeAdapter, ValidationError

from cnnctl.cache import get_cache_folder
from cnnctl.data.cache.digests import hash_rows
from cnnctl.data.cache.results import UNUSED_DAYS
from cnnctl.data.samples import Array
from cnnctl.data.sources.base import Images
from cnnctl.errors import InputError, RunError

VERSION = 5  # Increase this when the same files would give different entries.
LIMIT_VARIABLE, DEFAULT_LIMIT = "CNNCTL_IMAGE_CACHE_LIMIT", "20 GB"

# These track the entries that the process still uses, so that one part of a data set never evicts another.
_mapped: weakref.WeakValueDictionary[tuple[Path, int], Array] = weakref.WeakValueDictionary()
_used_folders: set[Path] = set()


class FolderManifest(BaseModel):
    """The content of the `.json` file of a `.files` folder."""

    stamp: str  # This changes whenever the source file changes.
    checksum: str  # This changes whenever a file in the folder changes.
    nbytes: int


@dataclass(frozen=True)
class SourceCache:
    """The entries that were made from one source. Their file names start with `name`."""

    folder: Path
    name: str
    stamp: str  # This changes whenever the source changes.

    @classmethod
    @contextmanager
    def open(cls, origin: str, images: Images) -> Iterator[Self]:
        """Lock a source's entries, so that concurrent runs share one build. `origin` names the source."""
        name = hashlib.sha256(repr((VERSION, PIL.__version__, origin)).encode()).hexdigest()[:32]
        try:
            cache = cls(get_cache_folder("images"), name, compute_stamp(images))
            with filelock.FileLock(cache.folder / f"{name}.lock"):
                yield cache
        except OSError as error:
            raise RunError(
                f"cannot keep the decoded images of {origin}: {error}. "
                "Free some space, choose a smaller data.size, or set CNNCTL_CACHE to another folder."
            ) from None

    def make_room(self, nbytes: int) -> None:
        """Evict the least recently used entries until `nbytes` more fit the limit, and all expired ones."""
        entries = sorted(_list_entries(self.folder))
        excess = sum(size for _, size, _ in entries) + nbytes - _read_limit()
        in_use, expiry = {path for path, _ in _mapped} | _used_folders, time.time() - UNUSED_DAYS * 86400
        for last_use, size, path in entries:
            if (excess > 0 or last_use < expiry) and path not in in_use and self._evict(path):
                excess -= size

    def _evict(self, path: Path) -> bool:
        """Delete an entry, unless another run holds its source's lock to build or check it."""
        name = path.name.partition("-")[0]
        lock = nullcontext() if name == self.name else filelock.FileLock(self.folder / f"{name}.lock", 0)
        with suppress(OSError), lock:
            delete_entry(path)
        return not path.exists()


def mark_as_mapped(path: Path, content: Array) -> None:
    """Protect an entry from eviction by this process, for as long as its mapped content exists."""
    _mapped[path, id(content)] = content


def mark_as_used(folder: Path) -> None:
    """Protect an entry from eviction by this process, until it ends."""
    _used_folders.add(folder)


def compute_stamp(images: Images) -> str:
    """Return a digest that changes if an array's values change, or any file's path, size or time."""
    if not isinstance(images, list):
        layout = repr((images.shape, images.dtype)).encode()
        return hashlib.sha256(layout + hash_rows(images).tobytes()).hexdigest()
    stamp = hashlib.sha256()
    for path in images:
        stamp.update(os.fsencode(path))
        try:
            status = os.stat(path)  # noqa: PTH116 - Path is slow
            # A tool that copies or edits a file can restore its mtime, but not its ctime.
            stamp.update(b" %d %d %d\0" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            if sys.platform == "win32":  # There, st_ctime is the time of creation.
                stamp.update(hashlib.sha256(Path(path).read_bytes()).digest())
        except OSError:  # The decoder will say what is wrong with the file. `suppress` is slow.
            continue
    return stamp.hexdigest()


def _read_limit() -> int:
    given = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT
    try:
        return int(TypeAdapter(ByteSize).validate_python(given))
    except ValidationError:
        raise InputError(f"{LIMIT_VARIABLE} is {given!r}. Set it to a size, such as 50GB.") from None


def _list_entries(folder: Path) -> Iterator[tuple[float, int, Path]]:
    """Yield the time of last use, the bytes and the path of each entry."""
    for path in [*folder.glob("*.pixels"), *folder.glob("*.files")]:
        with suppress(OSError, ValueError):  # Another run may be deleting it.
            manifest = path.with_suffix(".json")
            last_use = (manifest if manifest.exists() else path).stat().st_mtime
            if path.is_dir() and manifest.exists():
                yield last_use, FolderManifest.model_validate_json(manifest.read_bytes()).nbytes, path
            else:
                yield last_use, path.stat().st_size, path


def delete_entry(path: Path) -> None:
    """Delete the manifest first. If Windows refuses to delete mapped pixels, a later run deletes them."""
    with suppress(OSError):
        path.with_suffix(".json").unlink(missing_ok=True)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
