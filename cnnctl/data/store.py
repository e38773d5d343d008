"""Decoded images in the user's cache: built once, checked at every use, and memory-mapped."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import time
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
    decoding: Decoding
    failures: dict[int, str]
    checksum: str = ""

    def checksum_for(self, stamp: bytes, digests: Array) -> str:
        """Changes with the sources, the stored pixels and the manifest itself."""
        own = self.model_dump_json(exclude={"checksum"}).encode()
        return hashlib.sha256(stamp + own + digests.tobytes()).hexdigest()


def store(images: Array | list[str], origin: str, policy: Policy, progress: Progress | None) -> Stored:
    """A source has one entry for each policy, replaced when its images change.

    A new file takes the entry's name, so a run that has mapped the old one keeps what it had.
    """
    name = hashlib.sha256(repr((VERSION, PIL.__version__, origin, policy)).encode()).hexdigest()[:32]
    try:
        entry, stamp = cache_folder("images") / name, _stamp(images)
        with filelock.FileLock(entry.with_suffix(".lock")):
            if stored := _opened(entry, stamp, len(images)):
                return stored
            _delete_unused(entry.parent)
            return _built(entry, stamp, images, policy, origin, progress)
    except OSError as error:
        raise RunError(
            f"cannot keep the decoded images of {origin}: {error}. "
            "Free some space, choose a smaller data.size, or set CNNCTL_CACHE to another folder."
        ) from None


def _stamp(images: Array | list[str]) -> bytes:
    if not isinstance(images, list):
        return hashlib.sha256(
            repr((images.shape, images.dtype)).encode() + row_digests(images).tobytes()
        ).digest()
    stamp = hashlib.sha256()
    for path in images:
        stamp.update(os.fsencode(path))
        with contextlib.suppress(OSError):  # the decoder will say what is wrong with it
            status = os.stat(path)  # noqa: PTH116 - Path is slow
            # Tools that copy or edit files can set the time of modification back, but not that of change.
            stamp.update(b" %d %d %d\0" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamp.digest()


def _opened(entry: Path, stamp: bytes, count: int) -> Stored | None:
    """None if the entry is missing, stale or damaged."""
    try:
        manifest = Manifest.model_validate_json(entry.with_suffix(".json").read_bytes())
        stored = _mapped(entry, manifest, count)
    except (OSError, ValueError, OverflowError):
        return None
    if manifest.checksum != manifest.checksum_for(stamp, stored.digests):
        return None
    entry.with_suffix(".json").touch()
    return stored


def _mapped(entry: Path, manifest: Manifest, count: int) -> Stored:
    decoding = manifest.decoding
    x = np.memmap(entry.with_suffix(".pixels"), decoding.dtype, "r", shape=(count, *decoding.shape))
    return Stored(x, row_digests(x), decoding, manifest.failures)


def _built(
    entry: Path,
    stamp: bytes,
    images: Array | list[str],
    policy: Policy,
    origin: str,
    progress: Progress | None,
) -> Stored:
    part = entry.with_suffix(".part")
    entry.with_suffix(".pixels").unlink(missing_ok=True)
    try:
        outcome: Manifest | Native = _first_native(images, policy.pages, origin)
        while not isinstance(outcome, Manifest):
            with part.open("wb") as file:
                outcome = _fill(file, images, policy, outcome, progress)
        part.replace(entry.with_suffix(".pixels"))
    finally:
        part.unlink(missing_ok=True)
    stored = _mapped(entry, outcome, len(images))
    outcome.checksum = outcome.checksum_for(stamp, stored.digests)
    publish(entry.with_suffix(".json"), outcome.model_dump_json().encode())
    return stored


def _first_native(images: Array | list[str], pages: bool, origin: str) -> Native:
    causes = []
    for image in images:
        try:
            return read_picture(image, pages, size=(1, 1)).native
        except Unreadable as cause:
            causes.append(f"{image}: {cause}")
    raise InputError(
        f"{origin}: none of its {len(images):,} file(s) is a readable image:\n" + "\n".join(causes[:20])
    )


def _fill(
    file: BinaryIO, images: Array | list[str], policy: Policy, native: Native, progress: Progress | None
) -> Manifest | Native:
    """Write all images, or stop at one that calls for another decoding, and say what to start again with.

    That is rare and mostly early, whereas reading every header first would slow small images by a third.
    """
    manifest, done = Manifest(decoding=policy(native), failures={}), 0
    _require_space(Path(file.name).parent, len(images), manifest.decoding)
    with contextlib.closing(decode_all(images, manifest.decoding)) as chunks:
        for chunk in chunks:
            native = functools.reduce(Native.joined, chunk.natives, native)
            if policy(native) != manifest.decoding:
                return native
            file.write(chunk.pixels.data)
            manifest.failures |= chunk.failures
            done += len(chunk.pixels)
            if progress:
                progress(done, len(images))
    return manifest


def _require_space(folder: Path, count: int, decoding: Decoding) -> None:
    needed, free = count * decoding.nbytes, shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(f"they need {needed:,} bytes, and {folder} has {free:,} free")


def _delete_unused(folder: Path) -> None:
    for path in [*folder.glob("*.json"), *folder.glob("*.part")]:
        with contextlib.suppress(OSError):  # another run may be doing the same
            if time.time() - path.stat().st_mtime > UNUSED_DAYS * 86400:
                path.with_suffix(".pixels").unlink(missing_ok=True)
                path.unlink()
