"""Tables with a row for each box, or with a cell that holds all the boxes of an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from cnnctl.data.layouts.box_cells import LABEL_STUDIO_KEY, read_box_cells
from cnnctl.data.layouts.list_files import sample_cells
from cnnctl.data.layouts.words import mentions
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.boxes import make_box, make_box_source, parse_size
from cnnctl.data.sources.lists import find_split_column
from cnnctl.data.sources.own_splits import keep_if_complete
from cnnctl.data.sources.table import Table, is_number
from cnnctl.errors import InputError
from cnnctl.tasks.box_checks import LARGEST_SHARE
from cnnctl.tasks.boxes import GivenBox, GivenBoxes, Role

Form = Literal["corners", "extents", "centres", "cells", "label studio"]
# Titles are compared in lower case and without spaces, hyphens or underscores.
TITLES: dict[Form, tuple[str, ...]] = {
    "corners": ("xmin ymin xmax ymax", "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom"),
    "centres": (
        "xcenter ycenter width height", "xcenter ycenter w h", "centerx centery width height", "cx cy w h",
    ),
    "extents": (
        "bboxx bboxy bboxwidth bboxheight", "xmin ymin w h", "x y w h", "xmin ymin width height",
        "x y width height", "left top width height", "left top w h",
    ),
    "cells": ("bbox", "boxes", "objects"),  # Such a cell holds JSON, with COCO's left, top, width and height.
}  # fmt: skip
CLEAR_TITLES = {"xmin", "bboxx", *TITLES["cells"]}
RETINANET_HEADER = list("123456")  # Its files have no header: a path, four corners and a class.
CLASS_WORDS = {"class", "classes", "label", "labels", "labelname", "category", "type", "name", "species"}
FLAG_TITLES = {"difficult": Role.difficult, "iscrowd": Role.crowd, "isgroupof": Role.crowd}
ONLY_CLASS = "object"  # This is the class of all boxes if the table names none.


class _BoxColumns(NamedTuple):
    at: list[int]  # These are four columns of numbers, or one of JSON.
    form: Form


def has_boxes(table: Table, columns: Columns) -> bool:
    """Whether a table is to be read as boxes, given what the job says."""
    hints = columns.hints
    if hints.task == "detection":
        return _find_box_columns(table) is not None
    if not columns.labels or any(columns.labels.values()):
        return False
    if not CLEAR_TITLES.isdisjoint(_index_titles(table)):
        return True
    # Other titles may as well be those of numbers to predict, so only `init` takes them, beside a class.
    found = _find_box_columns(table) if hints.is_guess and not hints.task else None
    return found is not None and (found.form == "label studio" or bool(_find_class_columns(table, found.at)))


def read_box_table(table: Table, images: int, splits: Sequence[str | None], columns: Columns) -> Source:
    """Read a table whose column `images` has absolute paths. A row without a box marks a background."""
    if (found := _find_box_columns(table)) is None:
        raise InputError(
            f"{table.path}: cannot find four columns of boxes. Name them xmin, ymin, xmax and ymax."
        )
    paths, labels = table.list_cells(images), _read_labels(table, [images, *found.at], columns)
    if len(found.at) == 1:
        by_row, is_relative = read_box_cells(table, found.at[0], labels), found.form == "label studio"
    else:
        by_row, is_relative = _read_numbers(table, found, labels)
    rows: dict[str, list[int]] = {}
    for row, path in enumerate(paths):
        if path in rows and found.form == "label studio":
            raise table.make_error(
                row, "this image is annotated in an earlier row too. Keep one of the rows."
            )
        rows.setdefault(path, []).append(row)

    def list_by_image(cells: Sequence[str | None], what: str) -> list[str | None]:
        for own in rows.values():
            if strays := [row for row in own if cells[row] != cells[own[0]]]:
                raise table.make_error(strays[0], f"this image has another {what} in an earlier row.")
        return [cells[own[0]] for own in rows.values()]

    def read_column(name: str | None) -> list[str] | None:
        at = table.find(name)
        return None if at is None else [*map(str, list_by_image(table.read_texts(at, str(name)), str(name)))]

    sizes, split, given = _read_sizes(table, found), find_split_column(table, ()), {}
    for path, own in rows.items():
        boxes = [box for row in own for box in by_row[row]]
        given[path] = GivenBoxes(table.describe_row(own[0]), boxes, sizes[own[0]], is_relative)
    notes = [*table.notes]
    if {box.label for boxes in by_row for box in boxes} == {ONLY_CLASS}:
        notes.append(
            f"{table.path}: all boxes have the class {ONLY_CLASS!r}. If a column holds others, name it "
            "in data.label (in init, --label)."
        )
    return replace(
        make_box_source(table.path, given, notes=notes),
        has_columns=True,
        groups=read_column(columns.group),
        split_column=None if split is None else read_column(table.header[split]),
        given_splits=keep_if_complete(list_by_image(splits, "split")),
    )


def _index_titles(table: Table) -> dict[str, int]:
    return {"".join(filter(str.isalnum, title.casefold())): at for at, title in enumerate(table.header)}


def _find_box_columns(table: Table) -> _BoxColumns | None:
    titles = _index_titles(table)
    for form, options in TITLES.items():
        for wanted in map(str.split, options):
            if titles.keys() >= set(wanted):
                return _BoxColumns([titles[title] for title in wanted], form)
    samples = [sample_cells(table, at) for at in range(len(table.header))]
    if table.header == RETINANET_HEADER:
        has_words = [any(cell and not is_number(cell) for cell in cells) for cells in samples]
        return _BoxColumns([1, 2, 3, 4], "corners") if has_words[1:] == [False] * 4 + [True] else None
    studio = [at for at, cells in enumerate(samples) if any(LABEL_STUDIO_KEY in cell for cell in cells)]
    return _BoxColumns(studio, "label studio") if len(studio) == 1 else None


def _find_class_columns(table: Table, used: Sequence[int]) -> list[int]:
    """Return the columns whose titles best suggest a class."""
    if table.header == RETINANET_HEADER:
        return [5]
    titles = {at: title for at, title in enumerate(table.header) if at not in used}
    likely = [at for at, title in titles.items() if mentions(title, CLASS_WORDS)]
    return [at for at in likely if titles[at].lower() in ("class", "label", "class_name")] or likely


def _read_labels(table: Table, used: Sequence[int], columns: Columns) -> list[str]:
    named = [name for names in columns.labels.values() for name in names]
    found = [*map(table.require_column, named)] or _find_class_columns(table, used)
    if len(found) > 1:
        titles = " or ".join(repr(table.header[at]) for at in found)
        raise InputError(
            f"{table.path}: is the class in {titles}? Name one in data.label (in init, --label)."
        )
    return table.list_cells(found[0]) if found else [ONLY_CLASS] * len(table.lines)


def _read_numbers(table: Table, found: _BoxColumns, labels: list[str]) -> tuple[list[list[GivenBox]], bool]:
    """Return each row's box, if it has one, and whether all coordinates are shares of the image."""
    table.check_numbers(found.at, gaps=True)
    corners = np.column_stack([table.columns[at].numbers for at in found.at])
    is_blank = np.isnan(corners).all(axis=1)
    is_relative = bool(np.nanmax(corners, initial=0) <= LARGEST_SHARE)
    if is_relative and not is_blank.all() and table.header[found.at[0]].strip().lower() == "x":
        raise InputError(
            f"{table.path}: x and y are shares of the image. Are they a box's centre or its corner? Rename "
            "them to x_center and y_center, or to left and top."
        )
    if found.form == "centres":
        corners[:, :2] -= corners[:, 2:] / 2
    if found.form != "corners":
        corners[:, 2:] += corners[:, :2]
    roles, titles = np.zeros(len(corners), np.uint8), _index_titles(table)
    for title, role in FLAG_TITLES.items():
        if title in titles:
            roles[[cell.lower() in ("1", "1.0", "true") for cell in table.list_cells(titles[title])]] = role
    by_row: list[list[GivenBox]] = []
    for row, own in enumerate(corners.tolist()):
        try:
            by_row.append([] if is_blank[row] else [make_box(labels[row], own, Role(roles[row]))])
        except ValueError as error:
            raise table.make_error(row, f"{error}. Fill it in or remove the row.") from None
    return by_row, is_relative


def _read_sizes(table: Table, found: _BoxColumns) -> list[tuple[int, int] | None]:
    """Return the size that each row states for its image."""
    titles = {title: at for title, at in _index_titles(table).items() if at not in found.at}
    if "imageheight" in titles and "imagewidth" in titles:
        return [
            *map(parse_size, table.list_cells(titles["imageheight"]), table.list_cells(titles["imagewidth"]))
        ]
    return [None] * len(table.lines)  # A plain width and height may be the box's or the image's.
