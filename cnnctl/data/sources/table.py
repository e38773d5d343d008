"""The cells of a CSV file, as spreadsheets save them."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.dtypes import StringDType

from cnnctl.data.limits import MAX_LIST_BYTES, require_memory
from cnnctl.data.samples import Array
from cnnctl.errors import InputError
from cnnctl.spec import unknown

DELIMITERS = "\t;|,"  # a tie goes to the one less likely to be part of a value
HEAD = 200  # rows that tell a file's layout
CHUNK_CELLS = 2**16
CONTROL = re.compile(r"[\x00-\x1f\x7f]")
NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and without the empty ones at the end

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Sheet:
    """A file whose first rows have been read, but whose header is not yet known."""

    def __init__(self, path: Path) -> None:
        self.path, text = path, _text(path)
        self._delimiter = max(DELIMITERS, key=lambda delimiter: _split_rows(text, delimiter, path))
        self._rest = _lines(text, self._delimiter, path)
        self.head = _head(self._rest)

    def table(self, header: Row | None, first: int) -> Table:
        """From `head[first]` on. Without a header, columns are numbered from 1."""
        titles = header.cells if header else [str(at + 1) for at in range(len(self.head[first].cells))]
        rows, width = itertools.chain(self.head[first:], self._rest), len(titles)
        chunks = iter(lambda: list(itertools.islice(rows, CHUNK_CELLS // width + 1)), [])
        lines, cells = map(np.concatenate, zip(*(self._block(chunk, width) for chunk in chunks)))
        return Table(self.path, titles, cells, lines, self._delimiter)

    def _block(self, rows: list[tuple[int, list[str]]], width: int) -> tuple[Array, Array]:
        require_memory(32 * width * len(rows), self.path)
        even = [cells if len(cells) == width else self._evened(line, cells, width) for line, cells in rows]
        block = np.strings.strip(np.array(even, StringDType()))
        filled = (block != "").any(axis=1)
        return np.array([line for line, _ in rows])[filled], block if filled.all() else block[filled]

    def _evened(self, line: int, cells: list[str], width: int) -> list[str]:
        if len(cells := _trimmed(cells)) > width:
            raise InputError(
                f"{self.path}, line {line}: {len(cells)} values for {width} columns. "
                "Quote a value that holds the delimiter."
            )
        return cells + [""] * (width - len(cells))


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    header: list[str]
    cells: Array  # (rows, columns) of stripped text; no row is blank
    lines: Array  # of each row
    delimiter: str

    def find(self, name: str | None) -> int | None:
        """In any case, unless that leaves a choice."""
        wanted = (name or "").strip()
        found = [
            at for at, title in enumerate(self.header) if wanted and title.casefold() == wanted.casefold()
        ]
        exact = [at for at in found if self.header[at] == wanted]
        if len(exact or found) > 1:
            raise InputError(f"{self.path}: two columns are named {name!r}. Rename one.")
        return next(iter(exact or found), None)

    def columns(self, names: Sequence[str]) -> list[int]:
        places = {title: at for at, title in enumerate(self.header)}
        unique = len(places) == len(self.header)
        found = [places[name] if unique and name in places else self.find(name) for name in names]
        for name in (name for name, at in zip(names, found) if at is None):
            raise InputError(f"{self.path}: {unknown('column', name, self.header)}")
        return [at for at in found if at is not None]

    def texts(self, column: int, what: str) -> list[str]:
        """None may be empty."""
        texts: list[str] = self.cells[:, column].tolist()
        for text in dict.fromkeys(texts):
            if not text:
                raise self.mistake(texts.index(text), f"the {what} is missing. Fill it in or remove the row.")
            if control := CONTROL.search(text):
                remedy = "Is a quotation mark left open?" if control[0] == "\n" else "Remove it."
                raise self.mistake(
                    texts.index(text), f"the {what} holds the control character {control[0]!r}. {remedy}"
                )
        return texts

    def numbers(self, columns: Sequence[int], remedy: str = "") -> Array:
        """(rows, columns) of finite float64. The decimal mark is a point or a comma, but not both."""
        values, marks = np.empty((len(self.cells), len(columns))), dict[str, tuple[int, int]]()
        for place, column in enumerate(columns):
            cells: list[str] = self.cells[:, column].tolist()
            text = "".join(cells)
            for mark in (mark for mark in ".,_" if mark in text and mark not in marks):
                marks[mark] = next(row for row, cell in enumerate(cells) if mark in cell), column
            if "," in text:
                self._refuse_thousands(cells, column)
                cells = [cell.replace(",", ".") for cell in cells]
            try:
                values[:, place] = np.fromiter(map(float, cells), np.float64, len(cells))
            except ValueError:
                raise self._no_number(column, remedy) from None
            if "_" in marks or not (abs(values[:, place]) < 1e38).all():
                raise self._no_number(column, remedy)
        if marks.keys() >= {".", ","}:
            point, comma = (self.cells[marks[mark]] for mark in ".,")
            raise self._at(
                *marks[","],
                f"{comma!r} has a comma, and {point!r} a point. Use one for decimals, none for thousands.",
            )
        return values

    def mistake(self, row: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {message}")

    def _at(self, row: int, column: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}, column {self.header[column]!r}: {message}")

    def _no_number(self, column: int, remedy: str) -> InputError:
        cells = enumerate(self.cells[:, column].tolist())
        row, cell = next((row, cell) for row, cell in cells if not is_number(cell))
        cause = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
        return self._at(row, column, f"{cause}. Fill in a number or remove the row{remedy}.")

    def _refuse_thousands(self, cells: list[str], column: int) -> None:
        """Semicolons between cells are the sign of a decimal comma."""
        rows = [row for row, cell in enumerate(cells) if "," in cell]
        if self.delimiter != ";" and all(THOUSANDS.fullmatch(cells[row]) for row in rows):
            problem = (
                f"does the comma in {cells[rows[0]]!r} mark thousands or decimals? Save it with no comma."
            )
            raise self._at(rows[0], column, problem)


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) and abs(float(cell.replace(",", "."))) < 1e38


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_LIST_BYTES:
        raise InputError(f"{path}: over the limit of {MAX_LIST_BYTES:,} bytes for a CSV file.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as 'CSV UTF-8'.") from None


def _split_rows(text: str, delimiter: str, path: Path) -> int:
    """How many of the first rows this delimiter divides."""
    count = 0
    with contextlib.suppress(InputError):
        for _, cells in itertools.islice(_lines(text[: 2**20], delimiter, path), HEAD):
            count += len(_trimmed(cells)) > 1
    return count


def _lines(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Is a quotation mark left open?") from None


def _head(lines: Iterator[tuple[int, list[str]]]) -> list[Row]:
    rows = (Row(line, _trimmed(cells)) for line, cells in lines)
    return list(itertools.islice((row for row in rows if row.cells), HEAD))


def _trimmed(values: list[str]) -> list[str]:
    cells = [value.strip() for value in values]
    while cells and not cells[-1]:
        cells.pop()
    return cells
