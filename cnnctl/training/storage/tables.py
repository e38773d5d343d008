"""CSV files whose text stays text in a spreadsheet."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from cnnctl.training.storage.files import write_output

FORMULA = re.compile(r"(?![+-]\d+\Z) *[=+\-@\t\r\n]")  # a signed whole number is harmless


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_defused, itertools.chain([header], rows)))
    return text.getvalue().encode(errors="surrogateescape")


def _defused(row: Sequence[object]) -> list[object]:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    return [f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell for cell in row]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_output(path, csv_bytes(header, rows))
