"""A CSV list of image files and their classes."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cnnctl.data.labels import named_labels
from cnnctl.data.sources.base import Columns, Source
from cnnctl.data.sources.table import Row, read_rows
from cnnctl.errors import InputError
from cnnctl.spec import unknown

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
    ".bmp",
    ".gif",
    ".avif",
    ".ppm",
    ".pgm",
    ".jp2",
)
LABEL_NAMES = ("label", "class", "category", "target")
CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class Listing:
    path: Path
    header: list[str]  # in lower case; empty if the file has none
    rows: list[Row]

    def column(self, name: str | None) -> int | None:
        wanted = (name or "").strip().casefold()
        if wanted and self.header.count(wanted) > 1:
            raise InputError(f"{self.path}: two columns are named {name!r}. Rename one.")
        return self.header.index(wanted) if wanted and wanted in self.header else None

    def values(self, column: int, what: str) -> list[str]:
        for row in self.rows:
            if not row.cell(column):
                raise self.mistake(row, f"the {what} is missing. Fill it in or remove the row.")
            if control := CONTROL.search(row.cells[column]):
                remedy = "Is a quotation mark left open?" if control[0] == "\n" else "Remove it."
                raise self.mistake(row, f"the {what} holds the control character {control[0]!r}. {remedy}")
        return [row.cells[column] for row in self.rows]

    def mistake(self, row: Row, message: str) -> InputError:
        return InputError(f"{self.path}, line {row.line}: {message}")


def read_list(path: Path, columns: Columns) -> Source:
    rows = read_rows(path)
    files = _file_column(path, rows)
    listing = _listing(path, rows, files, [columns.label] if columns.label else LABEL_NAMES)
    group = listing.column(columns.group)
    names = listing.values(_label_column(listing, columns.label, taken={files, group}), "class")
    paths = [_located(path, cell) for cell in listing.values(files, "image's path")]
    _refuse_two_spellings(listing, names)
    _refuse_two_classes(listing, paths, names)
    groups = None if group is None else listing.values(group, "group")
    return Source(str(path), paths, named_labels(names, path), groups, has_columns=True)


def _located(path: Path, cell: str) -> str:
    return os.path.normpath(path.parent / cell.replace("\\", "/"))


def _names_an_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _file_column(path: Path, rows: list[Row]) -> int:
    """The column that names images or, if several do, the one whose files exist."""
    cells = [(at, cell) for row in rows[:200] for at, cell in enumerate(row.cells) if _names_an_image(cell)]
    if not cells:
        raise InputError(
            f"{path}: no column lists image files. Expected a header such as path,label "
            "and rows such as photos/1.jpg,cat."
        )
    found = Counter(at for at, cell in cells if os.path.isfile(_located(path, cell))).most_common(2)  # noqa: PTH113
    if not found:
        raise InputError(
            f"{path}: cannot find the listed images, such as {_located(path, cells[0][1])}. "
            "Give paths that are absolute, or relative to the list's folder."
        )
    if len(found) == 2 and found[0][1] == found[1][1]:
        raise InputError(
            f"{path}: columns {found[0][0] + 1} and {found[1][0] + 1} both list images. Keep one."
        )
    return found[0][0]


def _listing(path: Path, rows: list[Row], files: int, label_names: Sequence[str]) -> Listing:
    """Above the first image there may be titles, and a header, which is known by its label column."""
    first = next(place for place, row in enumerate(rows) if _names_an_image(row.cell(files)))
    wide = [place for place in range(first) if len(rows[place].cells) > 1]
    wanted = {name.casefold() for name in label_names}
    headers = [place for place in wide if wanted & {cell.casefold() for cell in rows[place].cells}] or wide
    if len(headers) > 1:
        lines = " or ".join(str(rows[place].line) for place in headers[:2])
        raise InputError(
            f"{path}: is the header on line {lines}? Remove the rows above it, or set data.label."
        )
    header = [cell.casefold() for cell in rows[headers[0]].cells] if headers else []
    listing = Listing(path, header, rows[headers[0] + 1 if headers else first :])
    width = len(header or listing.rows[0].cells)
    for row in listing.rows:
        if len(row.cells) > width:
            raise listing.mistake(
                row, f"{len(row.cells)} values for {width} columns. Quote a value that holds the delimiter."
            )
    return listing


def _label_column(listing: Listing, name: str | None, taken: set[int | None]) -> int:
    if name is not None:
        if (column := listing.column(name)) is None:
            raise InputError(f"{listing.path}: data.label: {unknown('column', name, listing.header)}")
        return column
    free = [
        at for at, title in enumerate(listing.header or listing.rows[0].cells) if title and at not in taken
    ]
    candidates = [at for at in map(listing.column, LABEL_NAMES) if at is not None and at in free] or free
    if len(candidates) != 1:
        raise InputError(
            f"{listing.path}: cannot tell which column holds the class; the header is {listing.header[:20]}. "
            "Name it 'label' in a header row, or set data.label to its name."
        )
    return candidates[0]


def _refuse_two_spellings(listing: Listing, names: list[str]) -> None:
    """Cat beside cat is a slip that would split a class. Single letters may well differ by case."""
    spellings: dict[str, str] = {}
    for row, name in zip(listing.rows, (unicodedata.normalize("NFC", name) for name in names)):
        if len(name) > 1 and (earlier := spellings.setdefault(_gist(name), name)) != name:
            raise listing.mistake(row, f"the class {name!r} is spelt {earlier!r} above. Use one spelling.")


def _gist(name: str) -> str:
    """Without case, character width, spaces, invisible characters and a final full stop."""
    return re.sub(r"[\s\u00ad\u200b\ufeff]|\.$", "", unicodedata.normalize("NFKC", name)).casefold()


def _refuse_two_classes(listing: Listing, paths: list[str], names: list[str]) -> None:
    classes: dict[str, str] = {}
    for row, path, name in zip(listing.rows, paths, names):
        if (earlier := classes.setdefault(path, name)) != name:
            raise listing.mistake(row, f"{path} is {name!r} here and {earlier!r} above. Give it one class.")
