"""CSV files whose text stays text in a spreadsheet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from cnnctl.training.files import writing

FORMULA = re.compile(r"(?![+-]\d+\Z) *[=+\-@\t\r\n]")  # a signed whole number is harmless


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([_as_text(cell) for cell in row] for row in (header, *rows))
    return text.getvalue().encode(errors="surrogateescape")


def _as_text(cell: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In place rather than by renaming, as the path may be a pipe."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(csv_bytes(header, rows))
