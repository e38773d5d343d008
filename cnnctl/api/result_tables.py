"""The CSV files of `evaluate` and `predict`: how they are written, and how they are recognised later.

A command may replace only its own file. That file has the command's columns and no others, and it starts
with exactly the bytes that cnnctl would write for its header and first row.

Columns do not always tell: a regression's `path,age` is also the header of a user's list of labels. Such a
file gets quotation marks around its first cell alone. A CSV reader sees no difference, and other programs
quote either all text or only what needs it.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from cnnctl.training.storage.outputs import OutputFile
from cnnctl.training.storage.tables import encode_rows

Cells = Mapping[str, str | float]  # The keys are the columns' titles.
PLAIN_START, MARKED_START = b"path,", b'"path",'
CELLS_PER_WRITE = 2**14

# A column's kind is its title without the output's name, the rank or the class: `a.p(cat)` is of kind `p(`.
COLUMN_KIND = re.compile(r"(?:[^(]*\.)?([a-z_]+?)(?:_\d+|(\().*\))?", re.DOTALL)
PREDICT_KINDS = re.compile(r"(class probability |classes (p\( )+|mask (share\( )+|distance same )*")
EVALUATE_KINDS = re.compile(
    r"(label (prediction|classes) (p\( )+|predicted\( |mean_iou mean_dice accuracy |label distance same "
    r"|label found missed false_alarms )+"
)
PREDICTED_TARGET = re.compile(r"predicted\((.*)\)\Z", re.DOTALL)
FIRST_ROW_NAME = re.compile(r"0|.+\.(csv|tsv|txt):\d+", re.IGNORECASE)  # It is an index or a line.
UNROUNDED_LENGTH = 12  # A number that a person measured or typed seldom has so many characters.


def make_predict_output(path: Path, inputs: Sequence[Path]) -> OutputFile:
    return OutputFile(path, "predict", _is_predict_file, inputs)


def make_evaluate_output(path: Path, inputs: Sequence[Path]) -> OutputFile:
    return OutputFile(path, "evaluate", _is_evaluate_file, inputs)


def join_cells(cells: Mapping[str, Cells]) -> dict[str, str | float]:
    """Put the cells of all outputs in one row. With several outputs, a column starts with its output."""
    row: dict[str, str | float] = {}
    for output, own in cells.items():
        prefix = f"{output}." if len(cells) > 1 else ""
        row |= {prefix + column: value for column, value in own.items()}
    return row


def write_table(file: IO[bytes], samples: Iterable[tuple[str, Cells]]) -> int:
    """Write a row for each sample's path and cells, as they come. Return the number of samples."""
    samples = iter(samples)
    path, cells = next(samples)
    header, first = ["path", *cells], [path, *cells.values()]
    is_recognisable = _has_evaluate_columns(header) or _has_predict_columns(header, [*map(str, first)])
    file.write(_encode_start(header, first, marked=not is_recognisable))
    rows = ([path, *cells.values()] for path, cells in samples)
    count = 1
    while block := list(itertools.islice(rows, CELLS_PER_WRITE // len(header) + 1)):
        file.write(encode_rows(block))
        count += len(block)
    return count


def _encode_start(header: Sequence[str], first: Sequence[object], marked: bool) -> bytes:
    content = encode_rows([header, first])
    return MARKED_START + content.removeprefix(PLAIN_START) if marked else content


def _is_predict_file(path: Path) -> bool:
    header, first = _read_start(path)
    if _starts_with(path, header, first, marked=True):
        return True
    return _starts_with(path, header, first, marked=False) and _has_predict_columns(header, first)


def _is_evaluate_file(path: Path) -> bool:
    header, first = _read_start(path)
    return _starts_with(path, header, first, marked=False) and _has_evaluate_columns(header)


def _read_start(path: Path) -> tuple[list[str], list[str]]:
    """Return the header and the first row, or empty lists if the file is not a table of samples."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        if not file.read(len(MARKED_START)).lstrip('"').startswith("path"):
            return [], []
        file.seek(0)
        rows = csv.reader(file)
        try:
            return next(rows), next(rows, [])
        except csv.Error:
            return [], []


def _starts_with(path: Path, header: Sequence[str], first: Sequence[str], marked: bool) -> bool:
    if not header or header[0] != "path" or len(first) != len(header):
        return False
    # The reader gives text, and text such as -0.5 would be escaped as a formula.
    values = [float(cell) if cell.startswith("-") and _is_float(cell) else cell for cell in first]
    expected = _encode_start(header, values, marked)
    with path.open("rb") as file:
        return file.read(len(expected)) == expected


def _has_predict_columns(header: Sequence[str], first: Sequence[str]) -> bool:
    """A regression's columns may have any title. They are known by their unrounded values."""
    if _has_evaluate_columns(header):
        return False
    columns = [title for title, cell in zip(header[1:], first[1:]) if not _is_estimate(title, cell)]
    if not columns:
        return bool(FIRST_ROW_NAME.fullmatch(first[0]))
    is_single_output = "." not in columns[0]
    if is_single_output and len(columns) < len(header) - 1:
        return False
    return bool(PREDICT_KINDS.fullmatch(_list_kinds(columns)))


def _has_evaluate_columns(header: Sequence[str]) -> bool:
    """A regression has a column for each target, beside the column that is called `predicted(TARGET)`."""
    titles = [title.removeprefix("'") for title in header[1:]]
    targets = {PREDICTED_TARGET.sub(r"\1", title) for title in titles if PREDICTED_TARGET.search(title)}
    columns = [title for title in titles if title not in targets]
    return bool(EVALUATE_KINDS.fullmatch(_list_kinds(columns)))


def _is_estimate(title: str, cell: str) -> bool:
    is_score = _list_kinds([title]).strip() in ("probability", "p(", "share(", "distance")
    return not is_score and _is_float(cell) and len(cell) >= UNROUNDED_LENGTH


def _is_float(cell: str) -> bool:
    """Whether this is how Python writes a float."""
    try:
        return repr(float(cell)) == cell
    except ValueError:
        return False


def _list_kinds(titles: Iterable[str]) -> str:
    """Return each column's kind, followed by a space."""
    matches = map(COLUMN_KIND.fullmatch, titles)
    return "".join(f"{match[1]}{match[2] or ''} " if match else "? " for match in matches)
