"""Reads a table that has a row for each sample, and chooses the columns that the job leaves open."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from cnnctl.data.sources.base import Columns, Images, Source
from cnnctl.data.sources.cells import Cells
from cnnctl.data.sources.own_splits import SPLIT_COLUMNS, names_a_split
from cnnctl.data.sources.paths import locate_file, names_an_image
from cnnctl.data.sources.sheet import HEAD, Sheet
from cnnctl.data.sources.table import Lines, Table, is_number
from cnnctl.data.tables.features import Features, infer_features, read_features
from cnnctl.data.tables.leaks import is_an_id
from cnnctl.errors import InputError

LABEL_NAMES = ("label", "class", "category", "target", "labels", "tags", "mask")


def read_list(sheet: Sheet, columns: Columns) -> Source:
    files = _find_file_columns(sheet, required=not any(columns.inputs.values()))
    return read_table(sheet.read_table(files, list_known_titles(columns)), files, columns)


def list_known_titles(columns: Columns) -> Sequence[str]:
    """Return titles by which the header can be told from the other rows."""
    named = [name for names in (*columns.labels.values(), *columns.inputs.values()) for name in names]
    return [name for name in named if not is_number(name)] or LABEL_NAMES


def read_table(table: Table, files: Counter[int], columns: Columns) -> Source:
    """`files` has the columns that list images, each with the number of its images that were found."""
    path = table.path
    group = table.find(columns.group)
    inputs = {name: [*map(table.require_column, names)] for name, names in columns.inputs.items()}
    labels = {name: [*map(table.require_column, names)] for name, names in columns.labels.items()}
    split = find_split_column(table, {at for own in (*inputs.values(), *labels.values()) for at in own})
    _choose_open_columns(table, inputs, labels, files, {group, split})

    tables = {
        name: _read_features(table, own, name, columns)
        for name, own in inputs.items()
        if len(own) > 1 or own[0] not in files
    }
    values: dict[str, Images] = {
        name: tables[name].values if name in tables else table.read_paths(own[0], "image")
        for name, own in inputs.items()
    }
    first = next(iter(values.values()))
    images = first if isinstance(first, list) and len(values) == 1 else None
    return Source(
        str(path),
        values,
        {name: Cells(str(path), table, own, images) for name, own in labels.items()},
        None if group is None else table.read_texts(group, "group"),
        has_columns=True,
        notes=[
            *table.notes,
            *(note for features in tables.values() for note in _describe_suspects(path, features)),
        ],
        tables=tables,
        lines=None if images else Lines(path.name, table.lines),
        split_column=None if split is None else table.list_cells(split),
    )


def find_split_column(table: Table, taken: Collection[int]) -> int | None:
    for at, title in enumerate(table.header):
        if title.casefold() in SPLIT_COLUMNS and at not in taken and names_a_split({*table.list_cells(at)}):
            return at
    return None


def _read_features(table: Table, own: list[int], name: str, columns: Columns) -> Features:
    if name in columns.encoders:
        return read_features(table, own, columns.encoders[name])
    categories = {*map(table.require_column, columns.categories)}
    return infer_features(table, own, categories, is_chosen=bool(columns.inputs[name]))


def _find_file_columns(sheet: Sheet, required: bool) -> Counter[int]:
    """Count the existing image files that each column names in the first rows."""
    folder = str(sheet.path.parent)
    cells = [(at, cell) for row in sheet.head for at, cell in enumerate(row.cells) if names_an_image(cell)]
    found = Counter(at for at, cell in cells if os.path.isfile(locate_file(folder, cell)))  # noqa: PTH113
    if cells and required and not found:
        example, above = cells[0][1], sheet.path.absolute().parent.parent
        remedy = "Give paths that are absolute, or relative to the list's folder."
        if Path(locate_file(str(above / "images"), example)).is_file():
            remedy += f" If it means those in {above / 'images'}, give the folder {above} instead."
        raise InputError(
            f"{sheet.path}: cannot find the listed images, such as {locate_file(folder, example)}. {remedy}"
        )
    return found


def _choose_open_columns(
    table: Table,
    inputs: dict[str, list[int]],
    labels: dict[str, list[int]],
    files: Counter[int],
    taken: set[int | None],
) -> None:
    """Choose the columns that the job has left open."""
    targets = {at for own in labels.values() for at in own}
    if both := targets & {at for own in inputs.values() for at in own}:
        at = min(both)
        raise InputError(f"{table.path}: {table.header[at]!r} is both an input and a target. Keep it as one.")
    for own in inputs.values():
        if not own and files.keys() - targets:
            own.append(_choose_image_column(table, files, targets | {*map(table.find, LABEL_NAMES)}))
    taken |= targets | {at for own in inputs.values() for at in own}
    for own in [own for own in labels.values() if not own]:
        own.append(_choose_label_column(table, _list_free_columns(table, taken), among_images=bool(files)))
        taken.add(own[0])
    for own in [own for own in inputs.values() if not own]:
        own += [table.require_column(table.header[at]) for at in _list_free_columns(table, taken)]
        if not own:
            raise InputError(f"{table.path}: has no column to learn from, beside its targets.")


def _list_free_columns(table: Table, taken: set[int | None]) -> list[int]:
    """A column with no title is left out. It is the row number that pandas and R write."""
    return [at for at, title in enumerate(table.header) if title and at not in taken]


def _choose_image_column(table: Table, files: Counter[int], targets: set[int | None]) -> int:
    found = [pair for pair in files.most_common() if pair[0] not in targets] or files.most_common()
    if len(found) > 1 and found[0][1] == found[1][1]:
        raise InputError(
            f"{table.path}: columns {found[0][0] + 1} and {found[1][0] + 1} both list images. Keep one, "
            "name the masks' column in data.label, or name both in data.inputs."
        )
    return found[0][0]


def _choose_label_column(table: Table, free: list[int], among_images: bool) -> int:
    # Beside a label or a class, y is a coordinate. Beside a category, it may well be the target.
    plain = among_images or any(table.find(name) in free for name in ("label", "class", "target"))
    names = LABEL_NAMES if plain else (*LABEL_NAMES, "y")
    titled = [at for at in map(table.find, names) if at is not None and at in free]
    candidates = titled or (free if among_images else _list_word_columns(table, free) or free)
    if len(candidates) != 1:
        remedy = "Rename the others" if titled else "Name it 'label' in a header row"
        raise InputError(
            f"{table.path}: cannot tell which column holds the class or target; the header is "
            f"{table.header[:20]}. {remedy}, or set data.label (in init, --label) to its name."
        )
    return candidates[0]


def _list_word_columns(table: Table, columns: list[int]) -> list[int]:
    """Return those of the columns that have no number in their first rows."""
    head = np.arange(min(HEAD, len(table.lines)))
    return [at for at in columns if np.isnan(table.columns[at].take(head).numbers).all()]


def _describe_suspects(path: Path, features: Features) -> Iterator[str]:
    for title, reason in features.left_out.items():
        yield f"{path}: the column {title!r} is left out, because it {reason}."
    for title, column in zip(features.names, features.values[:, 0, 0].T):
        if is_an_id(title, column):
            yield (
                f"{path}: the column {title!r} looks like an id, which says nothing about new rows and may "
                "give the answer away in these. Leave it out with data.features."
            )
