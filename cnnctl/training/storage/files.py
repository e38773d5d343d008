"""Writes that a crash or a full disk cannot leave half done."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from cnnctl.errors import RunError

Content = bytes | list[bytes | memoryview]  # whole, or in pieces
RENAME_TRIES, RENAME_PAUSE = 100, 0.1  # the pause is in seconds


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into a message."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise RunError(f"cannot write {path}: {cause}. Make room, or choose a writable folder.") from None


def write_file(path: Path, content: Content, keep_old_as: Path | None = None) -> None:
    """What `path` held stays in place until all of the new content is on the disk. Makes its folder."""
    part = path.with_name(f".{path.name}.part")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _flush_to(part, "wb", content)
            if keep_old_as and path.exists():
                _rename(path, keep_old_as)
            _rename(part, path)
        finally:
            part.unlink(missing_ok=True)
        _flush_folder(path.parent)


def write_output(path: Path, content: bytes) -> None:
    """For results that can be made again: with no wait for the disk, and in place, as it may be a pipe."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def append_to_file(path: Path, content: bytes) -> None:
    with writing(path):
        _flush_to(path, "ab", content)


def _rename(old: Path, new: Path) -> None:
    """Windows refuses while either file is open, be it in `cnnctl evaluate` or in a virus scanner."""
    for _ in range(RENAME_TRIES):
        with contextlib.suppress(PermissionError):
            old.replace(new)
            return
        time.sleep(RENAME_PAUSE)
    old.replace(new)


def _flush_to(path: Path, mode: str, content: Content) -> None:
    with path.open(mode) as file:
        file.writelines(content if isinstance(content, list) else [content])
        file.flush()
        os.fsync(file.fileno())


def _flush_folder(folder: Path) -> None:
    """Make a rename outlast a power cut. Windows and some network file systems have no such call."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
