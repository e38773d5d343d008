"""Decoded images in the user's cache: built once, checked at every use, and memory-mapped."""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock
import numpy as np
import PIL
from pydantic import BaseModel

from cnnctl.cache import cache_folder, publish
from cnnctl.data.decoder import Unreadable, read_picture
from cnnctl.data.digests import row_digests
from cnnctl.data.preprocessing import Decoding, Native, Policy
from cnnctl.data.samples import Array, Progress
from cnnctl.data.sources.base import Images
from cnnctl.data.workers import decode_all
from cnnctl.errors import InputError, RunError

VERSION = 1  # of the decoder's results
UNUSED_DAYS = 30  # after which an entry is deleted


class Stored(NamedTuple):
    x: Array
    digests: Array  # of each row
    decoding: Decoding
    failures: dict[int, str]  # causes, by row


class Manifest(BaseModel):
    stamp: str  # of the sources
    decoding: Decoding
    failures: dict[int, str]
    checksum: str = ""

    def checksum_for(self, digests: Array) -> str:
        """Changes with the stored pixels, and with the manifest itself."""
        own = self.model_dump_json(exclude={"checksum"}).encode()
        return hashlib.sha256(own + digests.tobytes()).hexdigest()


def store(images: Images, origin: str, policy: Policy, progress: Progress | None) -> Stored:
    """A source has one entry for each policy, replaced when its images change."""
    name = hashlib.sha256(repr((VERSION, PIL.__version__, origin, policy)).encode()).hexdigest()[:32]
    try:
        entry, stamp = cache_folder("images") / name, _stamp(images)
        with filelock.FileLock(entry.with_suffix(".lock")):
            if stored := _opened(entry, stamp, len(images)):
                return stored
            _delete_unused(entry.parent)
            stored = _built(entry, images, policy, _first_native(images, policy.pages, origin), progress)
            _record(entry, stamp, stored)
            return stored
    except OSError as error:
        raise RunError(
            f"cannot keep the decoded images of {origin}: {error}. "
            "Free some space, choose a smaller data.size, or set CNNCTL_CACHE to another folder."
        ) from None


def _stamp(images: Images) -> str:
    if not isinstance(images, list):
        return hashlib.sha256(
            repr((images.shape, images.dtype)).encode() + row_digests(images).tobytes()
        ).hexdigest()
    stamp = hashlib.sha256()
    for path in images:
        stamp.update(os.fsencode(path))
        with suppress(OSError):  # the decoder will say what is wrong with it
            status = os.stat(path)  # noqa: PTH116 - Path is slow
            # Tools that copy or edit files can set the time of modification back, but not that of change.
            stamp.update(b" %d %d %d\0" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamp.hexdigest()


def _opened(entry: Path, stamp: str, count: int) -> Stored | None:
    """None if the entry is missing, stale or damaged."""
    try:
        manifest = Manifest.model_validate_json(entry.with_suffix(".json").read_bytes())
        x = _mapped(entry, manifest.decoding, count)
    except (OSError, ValueError, OverflowError):
        return None
    if manifest.stamp != stamp or manifest.checksum != manifest.checksum_for(digests := row_digests(x)):
        return None
    entry.with_suffix(".json").touch()
    return Stored(x, digests, manifest.decoding, manifest.failures)


def _mapped(entry: Path, decoding: Decoding, count: int) -> Array:
    return np.memmap(entry.with_suffix(".pixels"), decoding.dtype, "r", shape=(count, *decoding.shape))


def _built(entry: Path, images: Images, policy: Policy, native: Native, progress: Progress | None) -> Stored:
    """Writes all images, starting again if one calls for another decoding.

    That is rare and mostly early, whereas reading every header first would slow small images by a third.
    """
    decoding, digests, failures, done = policy(native), np.empty(len(images), "<u8"), dict[int, str](), 0
    with (
        _pixel_file(entry, len(images) * decoding.nbytes) as file,
        closing(decode_all(images, decoding)) as chunks,
    ):
        for chunk in chunks:
            native = functools.reduce(Native.joined, chunk.natives, native)
            if policy(native) != decoding:
                break
            file.write(chunk.pixels.data)
            digests[done : done + len(chunk.digests)] = chunk.digests
            failures |= chunk.failures
            done += len(chunk.digests)
            if progress:
                progress(done, len(images))
    if done < len(images):
        return _built(entry, images, policy, native, progress)
    return Stored(_mapped(entry, decoding, done), digests, decoding, failures)


@contextmanager
def _pixel_file(entry: Path, nbytes: int) -> Iterator[BinaryIO]:
    """Always a new file, so that a run that has mapped the old one keeps what it had."""
    path = entry.with_suffix(".pixels")
    path.unlink(missing_ok=True)
    if nbytes > (free := shutil.disk_usage(entry.parent).free):
        raise OSError(f"they need {nbytes:,} bytes, and {entry.parent} has {free:,} free")
    try:
        with path.open("xb") as file:
            yield file
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _record(entry: Path, stamp: str, stored: Stored) -> None:
    manifest = Manifest(stamp=stamp, decoding=stored.decoding, failures=stored.failures)
    manifest.checksum = manifest.checksum_for(stored.digests)
    publish(entry.with_suffix(".json"), manifest.model_dump_json().encode())


def _first_native(images: Images, pages: bool, origin: str) -> Native:
    causes = []
    for image in images:
        try:
            return read_picture(image, pages, size=(1, 1)).native
        except Unreadable as cause:
            causes.append(f"  {image}: {cause}")
    raise InputError("\n".join([f"{origin}: none of its {len(images):,} file(s) can be used:", *causes[:20]]))


def _delete_unused(folder: Path) -> None:
    for pixels in folder.glob("*.pixels"):
        files = [path for path in (pixels, pixels.with_suffix(".json")) if path.exists()]
        with suppress(OSError):  # another run may be doing the same
            if all(time.time() - path.stat().st_mtime > UNUSED_DAYS * 86400 for path in files):
                for path in files:
                    path.unlink()
