"""Files with a row for each sample: tables of features, and lists of images with their labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from cnnctl.data.layouts.base import (
    Confidence,
    DataLayout,
    Targets,
    assign_splits,
    describe_unlabelled,
    describe_unused_files,
    refuse_rival_files,
)
from cnnctl.data.layouts.box_lists import has_boxes, read_box_table
from cnnctl.data.layouts.finder import get_finder
from cnnctl.data.layouts.list_files import (
    ImageColumn,
    find_image_column,
    has_labels,
    join_tables,
    locate_images,
    open_sheet,
    sample_cells,
)
from cnnctl.data.layouts.pairing import find_pairing
from cnnctl.data.layouts.tree import Tree
from cnnctl.data.layouts.words import MASK_WORDS, mentions
from cnnctl.data.sources import TABLE_SUFFIXES, Columns, Source
from cnnctl.data.sources.archives import ARCHIVE_SUFFIXES
from cnnctl.data.sources.cells import Cells
from cnnctl.data.sources.lists import LABEL_NAMES, read_list, read_table
from cnnctl.data.sources.one_hot import ClassColumns, find_class_columns
from cnnctl.data.sources.own_splits import keep_if_complete, parse_split
from cnnctl.data.sources.paths import locate_file, names_an_image
from cnnctl.data.sources.run_lengths import find_run_length_column, read_run_lengths
from cnnctl.data.sources.table import Table, is_number
from cnnctl.errors import InputError
from cnnctl.tasks.detection import BOX_COLUMNS

LIST_SUFFIXES = (*TABLE_SUFFIXES, ".jsonl")
OPENED_FILES = 30  # With more files than this, only those with the usual names are opened.
USUAL_STEMS = ("metadata", "_classes", "labels", "train", "val", "valid", "test")
RESULT_TITLES = {"probability", "prediction", "false_alarms"}  # `predict` and `evaluate` write these columns.
MASK_TITLE_WORDS = MASK_WORDS - {"label", "labels"}


@dataclass(frozen=True, eq=False, kw_only=True)
class TableFile(DataLayout):
    """One file whose rows hold features, or the paths of images."""

    name: ClassVar = "table"
    has_columns: ClassVar = True
    file: Path
    siblings: Sequence[Path] = ()  # all tables in the folder, if a folder was given

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        paths = tree.list_paths(*TABLE_SUFFIXES)
        if not tree.folders:
            return cls(tree=tree, reason="it has a row for each sample", file=tree.path) if paths else None
        # A folder or an archive without images may hold one table, or Kaggle's train.csv and test.csv.
        finder, tables = get_finder(tree), [path for path in paths if path.suffix.lower() != ".txt"]
        splits = {path: finder.find_split(path) for path in tables}
        paths = tables
        if len(paths) > 1 and not columns.hints.is_held_out:
            paths = [path for path in paths if splits[path] == "train"]
        if len(paths) != 1 or finder.has_images:
            return None
        split_paths = {"train": paths[0]}
        validation = [path for path in tables if splits[path] == "val" and path not in paths]
        if len(validation) == 1:
            split_paths["val"] = validation[0]
        return cls(
            tree=tree,
            reason=f"{tree.describe(paths[0])} has a row for each sample",
            confidence=Confidence.fair,
            split_paths=split_paths,
            file=paths[0],
            siblings=tables,
        )

    def read(self, columns: Columns) -> Source:
        source = read_list(open_sheet(self.tree, self.file, columns), columns)
        # `init` names each split's file in the job. An archive's files have no path that it could name.
        is_named = columns.hints.is_guess and not self.tree.path.name.lower().endswith(ARCHIVE_SUFFIXES)
        used = [*self.split_paths.values()] if is_named else [self.file]
        return replace(source, notes=[*source.notes, *describe_unused_files(self.tree, self.siblings, used)])


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageList(DataLayout):
    """Lists that name their images by file name or id, as those of Kaggle, Roboflow and Hugging Face do."""

    name: ClassVar = "image_list"
    has_columns: ClassVar = True
    lists: Mapping[Path, ImageColumn]

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        lists = _find_lists(tree, columns)
        if not lists:
            return None
        path = min(lists, key=lambda path: get_finder(tree).find_split(path) != "train")
        column = lists[path]
        if not tree.folders and columns.hints.layout != cls.name and _is_plain_table(column, columns):
            return None
        reason = f"the column {column.title!r} of {tree.describe(path)} names its images"
        # Only a second column of files can hold masks.
        others = (sample_cells(column.table, at) for at in range(len(column.table.header)) if at != column.at)
        targets: Targets | None = None if any(any(map(names_an_image, own)) for own in others) else "labels"
        if (at := find_run_length_column(column.table, columns)) is not None:
            targets, reason = "masks", f"{reason}, and {column.table.header[at]!r} has run lengths"
        elif has_boxes(column.table, columns):
            targets, reason = "boxes", f"{reason}, and other columns have boxes"
        # A list that only repeats what the folders show gives way to their layout.
        lists_masks = targets == "masks" or any(
            mentions(title, MASK_TITLE_WORDS) for title in column.table.header
        )
        repeats_masks = lists_masks and bool(find_pairing(tree, columns.hints).links)
        is_secondary = targets == "boxes" or repeats_masks or _repeats_folders(column, tree)
        confidence = Confidence.fair if is_secondary else Confidence.good
        return cls(tree=tree, reason=reason, targets=targets, confidence=confidence, lists=lists)

    @property
    def has_split(self) -> bool:
        """Whether there is a list for training and one for another split."""
        return {"train"} < set(map(get_finder(self.tree).find_split, self.lists)) - {None}

    def read(self, columns: Columns) -> Source:
        splits = assign_splits(self.tree, list(self.lists))
        refuse_rival_files(self.tree, splits)
        tables = {path: locate_images(self.lists[path], get_finder(self.tree)) for path in splits}
        source = read_lists(self.tree, tables, splits, self.lists[next(iter(splits))].at, columns)
        if isinstance(source.images, list) and self.tree.folders:
            return replace(source, notes=[*source.notes, *_describe_unlisted(self.tree, source.images)])
        return source


def read_lists(
    tree: Tree, tables: Mapping[Path, Table], splits: Mapping[Path, str | None], images: int, columns: Columns
) -> Source:
    """Read tables as one source. The first is for training, and its column `images` has absolute paths."""
    first, *others = tables
    kept, notes = [first], []
    for path in others:
        if has_labels(tables[path], tables[first]):
            kept.append(path)
        elif splits[path] == "test":
            notes.append(f"{path} has no labels, so its images are left for predict.")
        else:
            raise InputError(
                f"{path}: needs the same columns as {first}, which are {tables[first].header[:20]}."
            )
    table = join_tables([tables[path] for path in kept], tree.path)
    row_splits = [splits[path] for path in kept for _ in range(len(tables[path].lines))]
    if (at := find_run_length_column(table, columns)) is not None:
        source, rows = read_run_lengths(table, images, at, [*map(str, kept)], columns)
        row_splits = [row_splits[row] for row in rows]
    elif has_boxes(table, columns):
        source = read_box_table(table, images, row_splits, columns)
        return replace(source, notes=[*source.notes, *notes])
    else:
        source = _read_labels(table, images, columns)
    return replace(source, notes=[*source.notes, *notes], given_splits=keep_if_complete(row_splits))


def _read_labels(table: Table, images: int, columns: Columns) -> Source:
    files = Counter(
        at for at in range(len(table.header)) if all(map(names_an_image, sample_cells(table, at)))
    )
    files[images] = 2  # The higher count makes this column the input.
    if len(columns.labels) == 1 and not any(columns.labels.values()):
        masks = tuple(
            table.header[at] for at in files if at != images and mentions(table.header[at], MASK_WORDS)
        )
        wants_masks = len(masks) == 1 and columns.hints.task in (None, "segmentation")
        titles = masks if wants_masks else find_class_columns(table, images, columns)
        columns = replace(columns, labels=dict.fromkeys(columns.labels, titles))
    source = read_table(table, files, columns)
    annotations = {
        name: ClassColumns(own) if isinstance(own, Cells) and len(own.columns) > 1 else own
        for name, own in source.annotations.items()
    }
    return replace(source, annotations=annotations)


def _find_lists(tree: Tree, columns: Columns) -> dict[Path, ImageColumn]:
    paths = tree.list_paths(*LIST_SUFFIXES)
    wants_only_features = all(len(names) > 1 for names in columns.inputs.values())
    if not paths or wants_only_features or not get_finder(tree).has_images:
        return {}
    if not tree.folders:
        column = find_image_column(tree, tree.path, columns)
        return {tree.path: column} if column else {}
    paths = [path for path in paths if "submission" not in path.name.lower()]
    if len(paths) > OPENED_FILES:
        paths = [path for path in paths if path.stem.lower() in USUAL_STEMS]
    found, problems = dict[Path, ImageColumn](), dict[Path, InputError | None]()
    for path in paths:
        try:
            column = find_image_column(tree, path, columns)
        except InputError as error:
            problems[path] = error
            continue
        if column is None:
            problems[path] = None
        elif len(column.table.header) > 1 and not _is_result(column.table):
            found[path] = column
    _refuse_broken_lists(tree, problems, found.keys())
    return _prefer_labelled(tree, found, columns)


def _refuse_broken_lists(
    tree: Tree, problems: Mapping[Path, InputError | None], found: Collection[Path]
) -> None:
    """A split must not go missing because its list is broken. None stands for a list that names no image."""
    names = {path.name for path in found}
    for path, error in problems.items():
        if path.suffix.lower() == ".txt":  # It may be a README, or a list of ids alone.
            continue
        is_a_split = bool(parse_split(path.stem)) or path.name in names
        is_needed = is_a_split and get_finder(tree).find_split(path) != "test"
        if error and (is_needed or not found):
            raise error
        if is_needed and found:
            raise InputError(f"{path}: cannot find the images that it lists. Add them, or remove this file.")


def _prefer_labelled(tree: Tree, lists: dict[Path, ImageColumn], columns: Columns) -> dict[Path, ImageColumn]:
    """Where a split has a list with a column of labels, leave out its others, which hold further facts."""
    titles = {name.casefold() for names in columns.labels.values() for name in names} or {*LABEL_NAMES}
    labelled = {
        path: column
        for path, column in lists.items()
        if any(title.casefold() in titles or mentions(title, titles) for title in column.table.header)
        or find_run_length_column(column.table, columns) is not None
    }
    split_of = {path: (get_finder(tree).find_split(path) or "train", path.parent) for path in lists}
    served = {split_of[path] for path in labelled}
    return {
        path: column for path, column in lists.items() if path in labelled or split_of[path] not in served
    }


def _is_plain_table(column: ImageColumn, columns: Columns) -> bool:
    """Whether to leave this file to the layout `table`, which reads every list that version 0.2.0 did."""
    table, cells, hints = column.table, column.sample(), columns.hints
    if not column.is_sheet or find_run_length_column(table, columns) is not None:
        return False
    if (hints.task == "detection" or (hints.is_guess and not hints.task)) and has_boxes(table, columns):
        return False
    paths = [Path(locate_file(str(table.path.parent), cell)) for cell in cells if names_an_image(cell)]
    if any(path.is_file() for path in paths):
        return not _is_one_hot(column, columns)
    if not all(is_number(cell) for cell in cells if cell):
        return False
    # Numbers may be a feature, or the ids of rows whose other columns are the features.
    wants_images = hints.is_guess or hints.is_held_out or len(table.header) == 2
    return any(columns.inputs.values()) or not wants_images


def _is_one_hot(column: ImageColumn, columns: Columns) -> bool:
    if not any(columns.labels.values()):
        return bool(find_class_columns(column.table, column.at, columns))
    return columns.hints.task in (None, "classification") and any(
        len(own) > 1 for own in columns.labels.values()
    )


def _is_result(table: Table) -> bool:
    return not RESULT_TITLES.isdisjoint(table.header) or table.header == ["path", *BOX_COLUMNS]


def _repeats_folders(column: ImageColumn, tree: Tree) -> bool:
    """Whether a column says no more than the folders of the images, which are then class folders."""
    table, finder = column.table, get_finder(tree)
    folders = [Path(finder.find(cell, table.path) or "").parent.name for cell in column.sample()]
    for at in range(len(table.header)):
        cells = sample_cells(table, at)
        if at != column.at and 1 < len({*folders}) == len({*cells}) == len({*zip(folders, cells)}):
            return True
    return False


def _describe_unlisted(tree: Tree, listed: Sequence[str]) -> list[str]:
    known, unlisted, count = set(listed), [], 0
    for folder in tree.image_folders:
        missing = sum(path not in known for path in folder.paths)
        if missing == len(folder.images) and not folder.is_named_for_masks:
            unlisted.append(folder)
        elif missing < len(folder.images):
            count += missing
    notes = [f"{tree.path}: left out {count:,} image(s) that no list names."] if count else []
    return notes + describe_unlabelled(tree, unlisted)
