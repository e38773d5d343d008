"""Opens a file that lists images, finds its column of images, and joins the lists of several splits."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnctl.data.layouts.finder import PHOTO_WORDS, ImageFinder, get_finder
from cnnctl.data.layouts.json_files import read_json
from cnnctl.data.layouts.split_lists import LISTED_IMAGE
from cnnctl.data.layouts.tree import Tree
from cnnctl.data.layouts.words import MASK_WORDS, mentions
from cnnctl.data.sources import Columns
from cnnctl.data.sources.lists import LABEL_NAMES, list_known_titles
from cnnctl.data.sources.paths import names_an_image
from cnnctl.data.sources.sheet import Sheet
from cnnctl.data.sources.table import Table, is_number
from cnnctl.errors import InputError

IMAGE_TITLE_WORDS = PHOTO_WORDS | {"id", "imageid", "file", "filename", "fname", "name", "path", "filepath"}
USUAL_TITLES = ("id", "image", "image_id", "imageid", "image_name", "filename", "file_name")
SAMPLED_ROWS = 100
# Some lists have spaces between a path and its labels, as in Caffe's: photos/1.jpg 7
SPACED_LINE = re.compile(rf"({LISTED_IMAGE.pattern}) +(?P<labels>[^,;\t/\\]+)", re.IGNORECASE)


class ImageColumn(NamedTuple):
    """A table, and its column that names an image in each row."""

    table: Table
    at: int
    is_sheet: bool  # whether `Sheet` can read the file

    @property
    def title(self) -> str:
        return self.table.header[self.at]

    def sample(self) -> list[str]:
        return sample_cells(self.table, self.at)


@dataclass(frozen=True, eq=False)
class JoinedTable(Table):
    """The rows of several files, each of which is named in the messages about its rows."""

    parts: Sequence[Table] = ()

    def describe_row(self, row: int) -> str:
        starts = np.cumsum([0, *(len(part.lines) for part in self.parts)])
        index = int(starts.searchsorted(row, "right")) - 1
        return self.parts[index].describe_row(row - int(starts[index]))


def open_sheet(tree: Tree, path: Path, columns: Columns) -> Sheet:
    return tree.remember(("sheet", path), lambda: Sheet(path, columns.encoding))


def find_image_column(tree: Tree, path: Path, columns: Columns) -> ImageColumn | None:
    """Return None if no column of the file names the tree's images."""
    return tree.remember(("image column", path), lambda: _find_image_column(tree, path, columns))


def sample_cells(table: Table, at: int) -> list[str]:
    """Return evenly spaced cells of a column."""
    rows = np.arange(0, len(table.lines), len(table.lines) // SAMPLED_ROWS + 1)
    return table.columns[at].take(rows).to_list()


def make_table(path: Path, cells: Mapping[str, Sequence[str]], lines: Sequence[int], is_text: bool) -> Table:
    """Return a table of these columns. Messages count the lines of a text file, and the rows of another."""
    from cnnctl.data.tables.column import Column  # This imports pyarrow.

    columns = [Column.from_texts(texts) for texts in cells.values()]
    return Table(path, list(cells), columns, np.array(lines), "," if is_text else "")


def format_json_cell(value: object) -> str:
    """Return a value of JSON or Parquet as a CSV file would hold it. A list of classes gets semicolons."""
    if isinstance(value, list) and all(isinstance(item, str | int) for item in value):
        return ";".join(map(str, value))
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def locate_images(column: ImageColumn, finder: ImageFinder) -> Table:
    """Return the table with absolute paths in its column of images, and in any other column of files."""
    from cnnctl.data.tables.column import Column

    table, located = column.table, list(column.table.columns)
    for at, title in enumerate(table.header):
        if at != column.at and not all(map(names_an_image, sample_cells(table, at))):
            continue
        cells, is_mask = table.list_cells(at), at != column.at and mentions(title, MASK_WORDS)
        found = {cell: finder.find(cell, table.path, is_mask) for cell in dict.fromkeys(cells)}
        missing = [cell for cell, path in found.items() if path is None]
        if missing and at == column.at:
            problem = f"cannot find the image {missing[0]!r}" if missing[0] else "the image is missing"
            others = f", nor {len(missing) - 1:,} other(s)" if len(missing) > 1 else ""
            raise table.make_error(cells.index(missing[0]), f"{problem}{others}. Add it, or remove the row.")
        located[at] = Column.from_texts([found[cell] or cell for cell in cells])
    return replace(table, columns=located)


def has_labels(table: Table, training: Table) -> bool:
    """Whether a list fills in the columns that the training list does. A Kaggle test list does not."""
    for at, title in enumerate(training.header):
        own = table.find(title)
        if title and any(sample_cells(training, at)) and (own is None or not any(table.list_cells(own))):
            return False
    return True


def join_tables(tables: Sequence[Table], origin: Path) -> Table:
    """Return the rows of all tables under the first one's header. Columns are matched by title."""
    from cnnctl.data.tables.column import Column

    first = tables[0]
    if len(tables) == 1:
        return first
    columns = []
    for at, title in enumerate(first.header):
        cells: list[str] = []
        for table in tables:
            own = at if table.header == first.header else table.find(title)
            cells += [""] * len(table.lines) if own is None else table.list_cells(own)
        columns.append(Column.from_texts(cells))
    lines = np.concatenate([table.lines for table in tables])
    notes = [note for table in tables for note in table.notes]
    return JoinedTable(origin, first.header, columns, lines, first.delimiter, notes, tables)


def _find_image_column(tree: Tree, path: Path, columns: Columns) -> ImageColumn | None:
    finder = get_finder(tree)
    other = _read_other_format(tree, path, columns)
    table = other or _read_sheet(open_sheet(tree, path, columns), columns, finder)
    if table is None or not len(table.lines):
        return None
    labels = {table.find(name) for names in columns.labels.values() for name in names}
    named = {table.find(names[0]) for names in columns.inputs.values() if len(names) == 1}
    ranks = {}
    for at, title in enumerate(table.header):
        if at in labels or (any(columns.inputs.values()) and at not in named):
            continue
        is_titled = mentions(title, IMAGE_TITLE_WORDS) and not mentions(title, MASK_WORDS)
        cells = [cell for cell in sample_cells(table, at) if cell]
        # Any column of small numbers would match files such as 1.jpg, so it needs a fitting title.
        if not cells or (all(map(is_number, cells)) and not is_titled and title != "1"):
            continue
        found = [cell for cell in cells if finder.find_all(cell, path)]
        if 2 * len(found) > len(cells):
            is_target = title.casefold() in LABEL_NAMES or mentions(title, MASK_WORDS)
            ranks[at] = (
                not is_target,
                len(set(found)),
                names_an_image(found[0]),
                mentions(title, PHOTO_WORDS),
            )
    best = [at for at, rank in ranks.items() if rank == max(ranks.values())]
    meanings = {tuple(finder.find(cell, path) for cell in sample_cells(table, at)) for at in best}
    if len(meanings) > 1:
        titles = " and ".join(repr(table.header[at]) for at in best[:2])
        raise InputError(
            f"{path}: {titles} both name images. Choose one with data.features (in init, --feature)."
        )
    return ImageColumn(table, best[0], other is None) if best else None


def _read_other_format(tree: Tree, path: Path, columns: Columns) -> Table | None:
    """Read JSON Lines, or a text file with spaces between the columns."""
    if path.suffix.lower() == ".jsonl":
        return _read_json_lines(path)
    sheet = open_sheet(tree, path, columns)
    if (
        path.suffix.lower() in (".txt", ".csv")
        and sheet.head
        and all(len(row.cells) == 1 and SPACED_LINE.fullmatch(row.cells[0]) for row in sheet.head)
    ):
        return _read_spaced_lines(path, columns.encoding)
    return None


def _read_sheet(sheet: Sheet, columns: Columns, finder: ImageFinder) -> Table | None:
    """Return None without reading all rows, if the first ones name no image."""
    cells = [(at, cell) for row in sheet.head for at, cell in enumerate(row.cells)]
    if not any(finder.find_all(cell, sheet.path) for _, cell in cells):
        return None
    files = Counter(at for at, cell in cells if names_an_image(cell))
    return sheet.read_table(files, [*list_known_titles(columns), *USUAL_TITLES])


def _read_json_lines(path: Path) -> Table:
    rows = read_json(path, one_per_line=True)
    for number, row in rows:
        if not isinstance(row, dict):
            raise InputError(f'{path}, line {number}: expected an object such as {{"file_name": "1.jpg"}}.')
    titles = dict.fromkeys(title for _, row in rows for title in row)
    cells = {title: [format_json_cell(row.get(title)) for _, row in rows] for title in titles}
    return make_table(path, cells, [number for number, _ in rows], is_text=True)


def _read_spaced_lines(path: Path, encoding: str) -> Table:
    """With no header, the columns are called 1, 2 and so on, as in a CSV file."""
    rows: dict[int, list[str]] = {}
    for number, line in enumerate(path.read_text(encoding).removeprefix("\ufeff").split("\n"), 1):
        if not line.strip():
            continue
        match = SPACED_LINE.fullmatch(line.strip())
        rows[number] = [match[1], *match["labels"].split()] if match else []
        if not match or len(rows[number]) != len(next(iter(rows.values()))):
            raise InputError(f"{path}, line {number}: expected a path and its labels, as on the first line.")
    cells = {str(at + 1): column for at, column in enumerate(zip(*rows.values()))}
    return make_table(path, cells, list(rows), is_text=True)
