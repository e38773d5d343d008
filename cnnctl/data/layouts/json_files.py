"""Reads the JSON files of annotation tools."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cnnctl.data.limits import MAX_LIST_BYTES, require_memory
from cnnctl.errors import InputError
from cnnctl.units import format_bytes

MEMORY_PER_BYTE = 8  # Parsed JSON takes about this many bytes for each byte of the file.
SNIFFED_BYTES = 2**20


def mentions_key(path: Path, *keys: str) -> bool:
    """Whether the start of a file has one of these keys. This is far quicker than parsing it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    return any(f'"{key}"'.encode() in start for key in keys)


def read_json(path: Path, one_per_line: bool = False) -> Any:
    """Return a file's value or, for JSON Lines, the number and the value of each line."""
    if (size := path.stat().st_size) > MAX_LIST_BYTES:
        raise InputError(f"{path}: over the limit of {format_bytes(MAX_LIST_BYTES)} for a JSON file.")
    if size > SNIFFED_BYTES:
        require_memory(MEMORY_PER_BYTE * size, path)
    if not one_per_line:
        return _parse(path.read_bytes(), path)
    lines = enumerate(path.read_bytes().splitlines(), 1)
    return [(number, _parse(line, f"{path}, line {number}")) for number, line in lines if line.strip()]


@contextmanager
def explain_structure(path: Path, kind: str) -> Iterator[None]:
    """Report a missing key, or a value of the wrong type, as a mistake in the file."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}: not a valid {kind} file, because {error} is missing.") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path}: not a valid {kind} file ({error}).") from None


def read_name(value: object) -> str:
    """Return a class's name, which a file may give as a number."""
    if value is None:
        raise ValueError("a class has no name")
    return str(value)


def _parse(content: bytes, origin: object) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not valid JSON in UTF-8 ({error}). Export it again.") from None
