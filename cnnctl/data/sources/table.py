"""Rows of text from a CSV file, as spreadsheets save them."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cnnctl.data.limits import MAX_LIST_BYTES
from cnnctl.errors import InputError

DELIMITERS = "\t;|,"  # a tie goes to the one less likely to be part of a value


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and without the empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(path: Path) -> list[Row]:
    """All rows that are not blank. Every value stays text."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_LIST_BYTES:,} bytes for a CSV file.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as 'CSV UTF-8'.") from None
    return list(_rows(text, max(DELIMITERS, key=lambda delimiter: _split_rows(text, delimiter, path)), path))


def _split_rows(text: str, delimiter: str, path: Path) -> int:
    """How many of the first rows this delimiter divides."""
    count = 0
    with contextlib.suppress(InputError):
        for row in itertools.islice(_rows(text[: 2**20], delimiter, path), 200):
            count += len(row.cells) > 1
    return count


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for values in reader:
            cells = [value.strip() for value in values]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Is a quotation mark left open?") from None
