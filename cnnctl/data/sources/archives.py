"""Unpacks zip and tar archives into the cache, where they are read like any folder."""

from __future__ import annotations

import lzma
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

from cnnctl.data.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES, MAX_EXPANSION
from cnnctl.errors import InputError
from cnnctl.units import format_bytes

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
ALWAYS_ALLOWED_BYTES = 2**30  # Up to this size, an archive may be compressed by any factor.


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def unpack(archive: Path) -> Path:
    """Return a folder with the archive's files. It is unpacked again only if it or they have changed."""
    from cnnctl.data.cache.unpacked import load_or_unpack

    return load_or_unpack(archive, lambda folder: _extract(archive, folder / archive.name)) / archive.name


def _extract(archive: Path, folder: Path) -> None:
    folder.mkdir()
    try:
        if archive.suffix.lower() == ".zip":
            _extract_zip(archive, folder)
        else:
            _extract_tar(archive, folder)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError) as error:
        raise InputError(f"{archive}: cannot be unpacked: {error}. Is it damaged or cut short?") from None
    except (RuntimeError, ValueError) as error:  # It has a password, or a compression that Python lacks.
        raise InputError(f"{archive}: cannot be unpacked: {error}. Unpack it with another program.") from None


def _extract_zip(archive: Path, folder: Path) -> None:
    """zipfile keeps every file inside the folder, makes no links, and stops at a file's declared size."""
    with zipfile.ZipFile(archive) as file:
        members = file.infolist()
        nbytes = sum(member.file_size for member in members)
        _check_size(archive, len(members), nbytes, shutil.disk_usage(folder).free)
        for member in members:
            member.filename = member.filename.replace("\\", "/")  # Windows PowerShell writes backslashes.
            file.extract(member, folder)


def _extract_tar(archive: Path, folder: Path) -> None:
    """The `data` filter refuses devices, and paths that lead out of the folder.

    Symbolic links are refused here, because in many releases of Python they can lead a later file past
    that filter, as in CVE-2025-4517.
    """
    if not hasattr(tarfile, "data_filter"):
        raise InputError(f"{archive}: unpacking it safely needs Python 3.11.4 or later. Unpack it with tar.")
    nbytes, free = 0, shutil.disk_usage(folder).free
    with tarfile.open(archive) as file:
        for count, member in enumerate(file, 1):
            nbytes += member.size
            _check_size(archive, count, nbytes, free)
            if member.issym():
                raise InputError(
                    f"{archive}: is not safe to unpack: {member.name[:80]!r} is a symbolic link. If you "
                    "trust the archive, unpack it yourself and name the folder."
                )
            try:
                file.extract(member, folder, set_attrs=False, filter="data")
            except (tarfile.FilterError, KeyError) as error:  # KeyError is for a link to a missing member.
                raise InputError(f"{archive}: is not safe to unpack: {error}.") from None


def _check_size(archive: Path, count: int, nbytes: int, free: int) -> None:
    if count > MAX_ARCHIVE_FILES:
        problem = f"has more than the limit of {MAX_ARCHIVE_FILES:,} files"
    elif nbytes > MAX_ARCHIVE_BYTES:
        problem = f"unpacks to more than the limit of {format_bytes(MAX_ARCHIVE_BYTES)}"
    elif nbytes > ALWAYS_ALLOWED_BYTES and nbytes > MAX_EXPANSION * archive.stat().st_size:
        problem = f"unpacks to more than the limit of {MAX_EXPANSION} times its size"
    elif nbytes > free:
        problem = f"unpacks to more than the {format_bytes(free)} that are free for the cache"
    else:
        return
    raise InputError(f"{archive}: {problem}. If that is right, unpack it yourself and name the folder.")
