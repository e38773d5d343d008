"""Finds the table in a CSV file, as spreadsheets save them: with any delimiter, titles and blank rows."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnctl.data.limits import MAX_LIST_BYTES, require_memory
from cnnctl.data.samples import Array
from cnnctl.data.sources.paths import names_an_image
from cnnctl.data.sources.table import BORDER, BREAK, Table, is_number
from cnnctl.errors import InputError

DELIMITERS = "\t;|,"  # a tie goes to the one less likely to be part of a value
FILLED = re.compile(rf"[^\s{BORDER}]")
HEAD = 200  # rows that tell a file's layout
HEAD_CELLS = 2**18  # of a wide table, fewer rows do


class Row(NamedTuple):
    place: int  # among all records
    cells: list[str]  # stripped, and without the empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Sheet:
    """A file's records, whose header is not yet known."""

    def __init__(self, path: Path) -> None:
        self.path, text = path, _text(path)
        self._delimiter = max(DELIMITERS, key=lambda delimiter: _rows_divided(text, delimiter, path))
        self._records, self._lines = _records(text, self._delimiter, path)
        rows = (Row(place, _trimmed(record.split(BORDER))) for place, record in enumerate(self._records))
        widest = max(record.count(BORDER) + 1 for record in self._records[:HEAD])
        count = min(HEAD, max(HEAD // 10, HEAD_CELLS // widest))
        self.head = list(itertools.islice((row for row in rows if row.cells), count))

    def table(self, files: Collection[int], known: Sequence[str]) -> Table:
        """`files` are the columns that list images, and `known` the titles by which a header is told."""
        wanted = {name.casefold() for name in known}
        titled = [row for row in self.head if not wanted.isdisjoint(map(str.casefold, row.cells))]
        widest = max((len(row.cells) for row in self.head), default=0)
        samples = [row for row in self.head if _is_sample(row, files, widest)]
        if titled and not files:  # titles may be numbers too
            samples = [row for row in samples if row.place > titled[0].place] or samples
        if not samples:
            raise InputError(
                f"{self.path}: no column lists image files or numbers. Expected a header such as path,label "
                "and rows such as photos/1.jpg,cat."
            )
        if header := self._header_above(samples[0], titled, widest):
            return self._table(header.cells, header.place + 1)
        if len(cells := samples[0].cells) > 3 and cells == [*map(str, range(len(cells)))]:  # as pandas writes
            raise InputError(
                f"{self.path}, line {self._lines[samples[0].place]}: is this a header of numbers, or a "
                "sample? Give the columns a header of names."
            )
        return self._table([str(at + 1) for at in range(len(samples[0].cells))], samples[0].place)

    def _header_above(self, first: Row, titled: list[Row], widest: int) -> Row | None:
        wide = [row for row in self.head if row.place < first.place and len(row.cells) >= min(widest, 2)]
        full = [row for row in wide if len(row.cells) == widest]
        headers = [row for row in wide if row in titled] or full or wide
        if len(headers) > 1:
            lines = " or ".join(str(self._lines[row.place]) for row in headers[:2])
            raise InputError(
                f"{self.path}: is the header on line {lines}? Remove the rows above it, or set data.label."
            )
        return headers[0] if headers else None

    def _table(self, titles: list[str], first: int) -> Table:
        filled = [*map(bool, map(FILLED.search, self._records[first:]))]
        records, lines = list(itertools.compress(self._records[first:], filled)), self._lines[first:][filled]
        require_memory(9 * len(titles) * len(records), self.path)
        widths = np.fromiter(map(str.count, records, itertools.repeat(BORDER)), np.int64, len(records)) + 1
        for row in np.flatnonzero(widths != len(titles)).tolist():
            records[row] = self._evened(records[row], lines[row], len(titles))
        return Table(self.path, titles, records, lines, self._delimiter)

    def _evened(self, record: str, line: int, width: int) -> str:
        if len(cells := _trimmed(record.split(BORDER))) > width:
            raise InputError(
                f"{self.path}, line {line}: {len(cells)} values for {width} columns. "
                "Quote a value that holds the delimiter."
            )
        return BORDER.join(cells + [""] * (width - len(cells)))


def _is_sample(row: Row, files: Collection[int], widest: int) -> bool:
    if files:
        return any(names_an_image(row.cell(column)) for column in files)
    return 2 * len(row.cells) > widest and any(map(is_number, row.cells))


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_LIST_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_LIST_BYTES:,} bytes for a CSV file.")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _no_text(path, error.object.count(b"\n", 0, error.start)) from None
    if BORDER in text:
        raise _no_text(path, text.count("\n", 0, text.index(BORDER)))
    return text


def _no_text(path: Path, lines_before: int) -> InputError:
    return InputError(f"{path}, line {lines_before + 1}: not UTF-8 text. Save the file as 'CSV UTF-8'.")


def _rows_divided(text: str, delimiter: str, path: Path) -> int:
    """Of the first rows. csv.Sniffer would be misled by title rows and decimal commas."""
    count = 0
    with contextlib.suppress(InputError):
        for _, cells in itertools.islice(_parsed(text[: 2**20], delimiter, path), HEAD):
            count += any(map(str.strip, cells[1:]))
    return count


def _records(text: str, delimiter: str, path: Path) -> tuple[list[str], Array]:
    """As a `Table` holds them, and the line that each starts on. Without quotes, a line is a record."""
    if '"' not in text:
        records = text.replace(delimiter, BORDER).split("\n")
        return records, np.arange(1, len(records) + 1)
    records, lines = [], []
    for line, cells in _parsed(text, delimiter, path):
        records.append(BORDER.join(cells).replace("\n", BREAK))
        lines.append(line)
    return records, np.array(lines)


def _parsed(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    lines = (line + "\n" for line in text.split("\n"))
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Is a quotation mark left open?") from None


def _trimmed(values: list[str]) -> list[str]:
    cells = [value.strip() for value in values]
    while cells and not cells[-1]:
        cells.pop()
    return cells
