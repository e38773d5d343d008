"""Tables with a row for each box, or with a cell that holds all the boxes of an image."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cnnctl.data.layouts.words import mentions
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.boxes import make_box, make_box_source, parse_size
from cnnctl.data.sources.lists import find_split_column
from cnnctl.data.sources.own_splits import keep_if_complete
from cnnctl.data.sources.table import Table
from cnnctl.errors import InputError
from cnnctl.tasks.boxes import GivenBox, GivenBoxes, Role

# Titles are compared in lower case and without spaces, hyphens or underscores.
CORNER_TITLES = ("xmin ymin xmax ymax", "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom")
EXTENT_TITLES = (
    "bboxx bboxy bboxwidth bboxheight", "xmin ymin w h", "x y w h", "x y width height",
    "left top width height",
)  # fmt: skip
CELL_TITLES = ("bbox", "boxes", "objects")  # Such a cell holds JSON, with COCO's left, top, width and height.
CLEAR_TITLES = {"xmin", "bboxx", *CELL_TITLES}  # The others may as well be numbers to predict.
CLASS_WORDS = {"class", "label", "category", "type", "name", "species"}
CLASS_KEYS = ("category", "categories", "label")  # Hugging Face has these beside "bbox".
FLAG_TITLES = {"difficult": Role.difficult, "iscrowd": Role.crowd, "isgroupof": Role.crowd}
ONLY_CLASS = "object"  # This is the class of all boxes if the table names none.


class _BoxColumns(NamedTuple):
    at: list[int]  # These are four columns of numbers, or one of JSON.
    has_extents: bool  # This says whether the last two numbers are a width and a height.


def has_boxes(table: Table, columns: Columns) -> bool:
    """Whether a table is to be read as boxes, given what the job says."""
    if columns.hints.task == "detection":
        return _find_box_columns(table) is not None
    is_unlabelled = bool(columns.labels) and not any(columns.labels.values())
    return is_unlabelled and not CLEAR_TITLES.isdisjoint(_index_titles(table))


def read_box_table(table: Table, images: int, splits: Sequence[str | None], columns: Columns) -> Source:
    """Read a table whose column `images` has absolute paths. A row without a box marks a background."""
    if (found := _find_box_columns(table)) is None:
        options = "; ".join(titles.replace(" ", ", ") for titles in (CORNER_TITLES[0], EXTENT_TITLES[2]))
        raise InputError(f"{table.path}: cannot find four columns of boxes. Name them {options}.")
    paths, labels = table.list_cells(images), _read_labels(table, [images, *found.at], columns)
    if len(found.at) == 1:
        by_row, is_relative = _read_cells(table, found.at[0], labels), False
    else:
        by_row, is_relative = _read_numbers(table, found, labels)
    rows: dict[str, list[int]] = {}
    for row, path in enumerate(paths):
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
    return replace(
        make_box_source(table.path, given, notes=table.notes),
        has_columns=True,
        groups=read_column(columns.group),
        split_column=None if split is None else read_column(table.header[split]),
        given_splits=keep_if_complete(list_by_image(splits, "split")),
    )


def _index_titles(table: Table) -> dict[str, int]:
    return {"".join(filter(str.isalnum, title.casefold())): at for at, title in enumerate(table.header)}


def _find_box_columns(table: Table) -> _BoxColumns | None:
    titles = _index_titles(table)
    for wanted in (*CORNER_TITLES, *EXTENT_TITLES, *CELL_TITLES):
        if titles.keys() >= set(wanted.split()):
            return _BoxColumns([titles[title] for title in wanted.split()], wanted not in CORNER_TITLES)
    return None


def _read_labels(table: Table, used: Sequence[int], columns: Columns) -> list[str]:
    named = [name for names in columns.labels.values() for name in names]
    free = [at for at in range(len(table.header)) if at not in used]
    likely = [
        at
        for at in free
        if mentions(table.header[at], CLASS_WORDS) or table.header[at].lower() == "labelname"
    ]
    plain = [at for at in likely if table.header[at].lower() in ("class", "label", "class_name")]
    found = [*map(table.require_column, named)] or plain or likely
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
    if found.has_extents:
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
    return by_row, bool(np.nanmax(corners, initial=0) <= 1.01)


def _read_cells(table: Table, at: int, labels: list[str]) -> list[list[GivenBox]]:
    """A cell has one box, a list of boxes, or Hugging Face's mapping with lists of boxes and of classes."""
    by_row = []
    for row, cell in enumerate(table.list_cells(at)):
        try:
            content = json.loads(f"[{cell.replace(';', ',')}]" if cell[:1] not in ("[", "{") else cell)
            if isinstance(content, list) and content and isinstance(content[0], dict):
                content = {key: [each[key] for each in content] for key in content[0]}
            extents = np.array(content["bbox"] if isinstance(content, dict) else content, float).reshape(
                -1, 4
            )
            names = [labels[row]] * len(extents)
            if isinstance(content, dict):
                names = next((content[key] for key in CLASS_KEYS if key in content), names)
            corners = np.hstack([extents[:, :2], extents[:, :2] + extents[:, 2:]])
            by_row.append([make_box(str(name), own) for name, own in zip(names, corners, strict=True)])
        except (ValueError, TypeError, KeyError, RecursionError):
            problem = (
                f"expected boxes such as [left, top, width, height], each with a class, not {cell[:40]!r}."
            )
            raise table.make_error(row, problem, at) from None
    return by_row


def _read_sizes(table: Table, found: _BoxColumns) -> list[tuple[int, int] | None]:
    """Return the size that each row states for its image."""
    titles = {title: at for title, at in _index_titles(table).items() if at not in found.at}
    if "imageheight" in titles and "imagewidth" in titles:
        return [
            *map(parse_size, table.list_cells(titles["imageheight"]), table.list_cells(titles["imagewidth"]))
        ]
    return [None] * len(table.lines)  # A plain width and height may be the box's or the image's.
