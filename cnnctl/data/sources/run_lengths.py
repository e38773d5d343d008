"""Masks that a column holds as run lengths, as in Kaggle's competitions.

A cell such as `18 5 34 5` has pairs of a first pixel and a length. Pixels are numbered from 1, usually down
each column but in some sets along each row. Nothing in the file says which, so a few images decide.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cnnctl.data.samples import Array
from cnnctl.data.sources.base import Columns, Source, make_source
from cnnctl.data.sources.drawn_masks import DrawnMasks, number_classes, read_image_size
from cnnctl.data.sources.own_splits import split_words
from cnnctl.data.sources.table import Table
from cnnctl.errors import InputError
from cnnctl.tasks.mask_values import FOREGROUND

TITLE_WORDS = {"rle", "encoded", "encodedpixels", "encoding", "mask", "masks", "segmentation", "annotation"}
CLASS_WORDS = {"class", "classid", "label", "category", "type"}
RUNS = re.compile(r"[0-9]+\s+[0-9]+(\s+[0-9]+\s+[0-9]+)*")
EMPTY_CELLS = ("", "-1", "-", "nan", "NaN", "NA")
SAMPLED_IMAGES = 12
ImageRuns = list[tuple[int, str]]  # the value and the run lengths of each object in an image


def find_run_length_column(table: Table, columns: Columns) -> int | None:
    named = [name for names in columns.labels.values() for name in names]
    if len(columns.labels) != 1 or len(named) > 1:
        return None
    for at, title in enumerate(table.header):
        is_titled = not TITLE_WORDS.isdisjoint(split_words(title))
        if (at == table.find(named[0])) if named else is_titled:
            column = table.columns[at]
            filled = column.take(np.flatnonzero(~column.is_in(EMPTY_CELLS))[:20])
            # Without a title that says so, cells such as `3 17` are more likely lists of classes.
            is_expected = columns.hints.task == "segmentation" or is_titled
            if is_expected and len(filled) and 2 * filled.match(RUNS).sum() > len(filled):
                return at
    return None


def read_run_lengths(
    table: Table, image_column: int, column: int, files: Sequence[str], columns: Columns
) -> tuple[Source, list[int]]:
    """Return a sample for each image, which may have several rows, and the first row of each."""
    classes = _find_class_column(table, {image_column, column})
    names = [FOREGROUND] * len(table.lines)
    if classes is not None:  # pandas writes 3.0 for 3 if the column has gaps.
        names = [name.removesuffix(".0") for name in table.list_cells(classes)]
    cells = ["" if cell in EMPTY_CELLS else cell for cell in table.list_cells(column)]
    used = {name for name, cell in zip(names, cells) if cell}
    if classes is not None and "" in used:
        row = next(row for row, cell in enumerate(cells) if cell and not names[row])
        raise table.make_error(row, "the class is missing. Fill it in or remove the row.", classes)
    legend, values = number_classes(sorted(used), table.path)

    objects, first_rows = dict[str, ImageRuns](), dict[str, int]()
    for row, (path, name, cell) in enumerate(zip(table.list_cells(image_column), names, cells)):
        first_rows.setdefault(path, row)
        objects.setdefault(path, []).extend([(values[name], cell)] if cell else [])
    paths, rows = list(objects), list(first_rows.values())
    order = columns.hints.run_order or _infer_order(objects)

    def draw(row: int) -> Array:
        return draw_runs(objects[paths[row]], read_image_size(paths[row]), order)

    masks = DrawnMasks(str(table.path), paths, legend, files, draw, order)
    group = table.find(columns.group)
    groups = None if group is None else np.array(table.read_texts(group, "group"), object)[rows].tolist()
    source = make_source(table.path, paths, masks, table.notes)
    return replace(source, groups=groups, has_columns=True, settings={"run_order": order}), rows


def _find_class_column(table: Table, taken: set[int]) -> int | None:
    words = [set(split_words(title)) for title in table.header]
    found = [at for at, own in enumerate(words) if at not in taken and own & CLASS_WORDS]
    if len(found) > 1:
        titles = " and ".join(repr(table.header[at]) for at in found[:2])
        raise InputError(f"{table.path}: {titles} may both hold the class. Remove or rename one.")
    return found[0] if found else None


def draw_runs(objects: ImageRuns, size: tuple[int, int], order: str) -> Array:
    """Return the (H, W) values of a mask. Raise ValueError for runs that do not fit it."""
    flat = np.zeros(size[0] * size[1], np.uint8)
    for value, cell in objects:
        numbers = np.array(cell.split(), np.int64)
        if len(numbers) % 2 or (numbers < 0).any():
            raise ValueError("run lengths must be pairs of a first pixel and a length")
        for start, length in numbers.reshape(-1, 2).tolist():
            if start + length - 1 > len(flat):
                raise ValueError(
                    f"a run ends at pixel {start + length - 1:,}, and the image has {len(flat):,}"
                )
            flat[max(start - 1, 0) : max(start + length - 1, 0)] = value
    return np.ascontiguousarray(flat.reshape(size, order="F" if order == "columns" else "C"))


def _infer_order(objects: Mapping[str, ImageRuns]) -> str:
    """Return "rows" if that clearly gives the better masks, and otherwise the usual "columns".

    In the wrong order, the objects in an oblong image fall apart into stripes, which have long outlines.
    In a square image they are only transposed, and then their outlines miss the image's edges.
    """
    from cnnctl.data.decoder import Unreadable, read_picture  # This imports Pillow.

    lengths, contrasts = {"columns": 1, "rows": 1}, {"columns": 0.0, "rows": 0.0}
    paths = [path for path, own in objects.items() if own]
    for path in paths[:: len(paths) // SAMPLED_IMAGES + 1]:
        with contextlib.suppress(Unreadable, ValueError, OverflowError):  # These are reported later.
            pixels = np.asarray(read_picture(path, pages=True, size=None).pixels)
            image = np.atleast_3d(pixels).mean(axis=2, dtype=np.float32)
            for order in lengths:
                mask = draw_runs(objects[path], image.shape, order)
                for axis in (0, 1):
                    outline = np.diff(mask, axis=axis) != 0
                    lengths[order] += int(outline.sum())
                    contrasts[order] += float(abs(np.diff(image, axis=axis))[outline].sum())
    if max(lengths.values()) > 1.3 * min(lengths.values()):
        return min(lengths, key=lengths.__getitem__)
    by_rows, by_columns = (contrasts[order] / lengths[order] for order in ("rows", "columns"))
    return "rows" if by_rows > 1.25 * by_columns else "columns"
