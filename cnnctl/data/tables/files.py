"""Reads the cells of a CSV file, a workbook or a Parquet file. `Sheet` then finds the header among them."""

from __future__ import annotations

import csv
import io
import itertools
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from cnnctl.data.limits import MAX_LIST_BYTES, require_memory
from cnnctl.data.samples import Array
from cnnctl.data.tables.column import Column
from cnnctl.data.tables.spelling import format_cell
from cnnctl.errors import InputError
from cnnctl.installation import needs_extra
from cnnctl.units import format_bytes

Cell = tuple[int, int]  # a row and a column

DELIMITERS = "\t;|,"  # A tie goes to the one that is less likely to be part of a value.
DELIMITER_ROWS = 200  # the rows that decide the delimiter
BLOCK_CELLS = 2**18  # the cells that are held as Python strings at a time
BLOCK_BYTES = 2**22  # of a CSV file, which one of Arrow's threads parses at a time
BYTES_PER_CELL = 24  # for its text, its offset and its number

csv.field_size_limit(max(csv.field_size_limit(), MAX_LIST_BYTES))  # A run-length mask can be a long cell.


class Grid:
    """Rows of text, which may differ in length. Titles and blank rows are still among them."""

    path: Path
    delimiter = ""  # of a CSV file
    notes: tuple[str, ...] = ()  # for the user

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the cells of each row, after the number of the line on which it starts."""
        raise NotImplementedError

    def read_columns(self, first_line: int, width: int) -> tuple[list[Column], Array]:
        """Return `width` columns from this line on, and the line of each row. Blank rows are left out."""
        rows = ((line, trim_cells(cells)) for line, cells in self.iterate_rows() if line >= first_line)
        filled = (row for row in rows if row[1])
        chunks: list[list[pa.Array]] = [[] for _ in range(width)]
        lines: list[int] = []
        while block := list(itertools.islice(filled, BLOCK_CELLS // width + 1)):
            lines += [line for line, _ in block]
            require_memory(BYTES_PER_CELL * width * len(lines), self.path)
            padded = [self._pad(cells, line, width) for line, cells in block]
            for own, cells in zip(chunks, zip(*padded)):
                own.append(pa.array(cells, pa.string()))
        return [Column(pa.chunked_array(own, pa.string())) for own in chunks], np.array(lines, int)

    def _pad(self, cells: list[str], line: int, width: int) -> list[str]:
        if len(cells) > width:
            remedy = "Quote a value that holds the delimiter." if self.delimiter else "Give each a title."
            raise InputError(f"{self.path}, line {line}: {len(cells)} values for {width} columns. {remedy}")
        return cells + [""] * (width - len(cells))


class CsvFile(Grid):
    """Arrow parses the body. Python's `csv` module reads the rows that Arrow cannot: titles above the
    header, rows of unequal length, and quotes that follow a space.
    """

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self._content = path, _read_as_utf8(path, encoding)
        self.delimiter = max(DELIMITERS, key=self._measure_divided_share)

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        return _parse_rows(self._content, self.delimiter)

    def read_columns(self, first_line: int, width: int) -> tuple[list[Column], Array]:
        require_memory(BYTES_PER_CELL * len(self._content) // 8, self.path)
        columns, lines = self._parse_body(first_line, width) or super().read_columns(first_line, width)
        if len(lines) and b'"' in self._content:
            self._refuse_open_quote([column[-1] for column in columns], lines[-1])
        return columns, lines

    def _measure_divided_share(self, delimiter: str) -> float:
        """Return the share of the first rows that this divides. Titles would mislead `csv.Sniffer`."""
        rows = itertools.islice(_parse_rows(self._content[: 2**20], delimiter), DELIMITER_ROWS)
        divided = [any(map(str.strip, cells[1:])) for _, cells in rows]
        return sum(divided) / max(1, len(divided))

    def _parse_body(self, first_line: int, width: int) -> tuple[list[Column], Array] | None:
        """Return None if the rows are not regular enough for Arrow."""
        content = self._content
        has_quotes = b'"' in content
        if has_quotes and self._has_quote_after_space():
            return None
        first_row = next((cells for line, cells in self.iterate_rows() if line >= first_line and cells), [])
        if len(first_row) < width:
            return None
        start = sum(map(len, itertools.islice(io.BytesIO(content), first_line - 1)))
        names = [str(at) for at in range(len(first_row))]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content)[start:],
                pyarrow.csv.ReadOptions(column_names=names, block_size=BLOCK_BYTES),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=has_quotes, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        columns = [Column(values) for values in table.columns]
        if not all(column.is_in([""]).all() for column in columns[width:]):
            return None
        lines = np.arange(first_line, first_line + len(table))
        if has_quotes and content.count(b"\n", start, -1) >= len(table):
            breaks = sum(column.count_line_breaks() for column in columns)
            lines += np.cumsum(breaks) - breaks
        return _drop_blank_rows(columns[:width], lines)

    def _has_quote_after_space(self) -> bool:
        """Arrow would take the quotes in `a, "b, c"` for part of the values."""
        starts = (self.delimiter.encode() + b' "', b'\n "', b'  "')
        return self._content.startswith(b' "') or any(start in self._content for start in starts)

    def _refuse_open_quote(self, last_row: list[str], line: int) -> None:
        """A quote that is never closed would make one cell of all the rows below it."""
        is_closed = self._content.rstrip(b" \n" + self.delimiter.encode()).endswith(b'"')
        if not is_closed and "\n" in "".join(trim_cells(last_row)[-1:]):
            raise InputError(
                f"{self.path}, line {line}: a quotation mark is never closed. Close or remove it."
            )


class Workbook(Grid):
    """The first visible sheet that holds anything. A formula gives the value that was saved with it."""

    def __init__(self, path: Path) -> None:
        with needs_extra("excel", f"Reading {path.name}"):
            from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

        self.path, self._rows = path, []
        has_merges = path.suffix.lower() != ".ods"  # Calamine does not report them for OpenDocument.
        try:
            _check_size(path, _measure_unpacked_size(path))
            with CalamineWorkbook.from_path(path) as book:
                names = [
                    each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible
                ]
                for name in names:
                    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merges)
                    if rows := sheet.to_python(skip_empty_area=False):
                        self._rows = _fill_merged_cells(rows, sheet.merged_cell_ranges if has_merges else [])
                        break
        except (CalamineError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: cannot be read as a workbook ({error}). Save it again.") from None
        if self._rows and len(names) > 1:
            self.notes = (f"{path} has several sheets. Only {name!r} is read.",)

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        return enumerate(([format_cell(value) for value in row] for row in self._rows), 1)


def read_parquet(path: Path) -> tuple[list[str], list[Column]]:
    """Return the titles and the columns. Columns of lists, records or bytes are left out."""
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            parquet = ParquetFile(file)
            names = [field.name for field in parquet.schema_arrow if _holds_cells(field.type)]
            require_memory(BYTES_PER_CELL * len(names) * parquet.metadata.num_rows, path)
            table = parquet.read([*dict.fromkeys(names)])
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: cannot be read as a Parquet file: {error}") from None
    # pandas saves its row numbers under such a name. In a CSV file they have no title either.
    titles = ["" if name.startswith("__index_level_") else name.strip() for name in table.column_names]
    return titles, [Column(values) for values in table.columns]


def trim_cells(values: Iterable[str]) -> list[str]:
    """Strip each cell, and drop the empty ones at the end."""
    cells = [value.strip() for value in values]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _fill_merged_cells(rows: list[list[Any]], ranges: list[tuple[Cell, Cell]]) -> list[list[Any]]:
    """A cell that is merged with those below it holds the value of all those rows."""
    for (top, left), (bottom, _) in ranges:
        if left < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


def _holds_cells(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _holds_cells(kind.value_type)
    is_bytes = "binary" in str(kind)
    return not (is_bytes or pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType))


def _read_as_utf8(path: Path, encoding: str) -> bytes:
    """Return the file's text in UTF-8, with no byte order mark, and with a plain newline after each line."""
    _check_size(path, path.stat().st_size)
    content = path.read_bytes()
    try:
        if encoding != "utf-8" or not content.isascii():
            content = content.decode(encoding).removeprefix("\ufeff").encode()
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        raise _explain_encoding(path, before.count(b"\n") + 1, encoding) from None
    if b"\0" in content:
        raise _explain_encoding(path, content.count(b"\n", 0, content.index(b"\0")) + 1, encoding)
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content


def _explain_encoding(path: Path, line: int, encoding: str) -> InputError:
    return InputError(
        f"{path}, line {line}: not {encoding.upper()} text. Save the file as 'CSV UTF-8', or name its "
        "encoding in data.encoding (in init, --encoding), such as cp1252, utf-16 or shift_jis."
    )


def _measure_unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _check_size(path: Path, nbytes: int) -> None:
    if nbytes > MAX_LIST_BYTES:
        raise InputError(
            f"{path}: over the limit of {format_bytes(MAX_LIST_BYTES)} for a CSV file or an unpacked "
            "workbook. Save it as Parquet."
        )


def _parse_rows(content: bytes, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    lines = (line.decode(errors="ignore") for line in io.BytesIO(content))  # A slice may end in a character.
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        yield start, cells
        start = reader.line_num + 1


def _drop_blank_rows(columns: list[Column], lines: Array) -> tuple[list[Column], Array]:
    blank = np.flatnonzero(columns[0].is_in([""]))
    for column in columns[1:]:
        if not len(blank):
            break
        blank = blank[column.take(blank).is_in([""])]
    if not len(blank):
        return columns, lines
    kept = np.delete(np.arange(len(lines)), blank)
    return [column.take(kept) for column in columns], lines[kept]
