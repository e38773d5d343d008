"""The interface of a layout, which is one way to arrange samples and their targets in files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import ClassVar, Literal, Self

from cnnctl.data.layouts.finder import get_finder
from cnnctl.data.layouts.tree import Folder, Tree
from cnnctl.data.sources import Columns, Source
from cnnctl.errors import InputError
from cnnctl.units import join_names

Targets = Literal["labels", "masks", "boxes"]  # Labels are classes or numbers for a whole image.


class Confidence(IntEnum):
    doubtful = 0  # `init` takes the layout only if the user names it.
    fair = 1  # It is taken if no other layout fits better.
    good = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class DataLayout(ABC):
    """An instance is what `detect` found in one tree."""

    name: ClassVar[str]  # as data.layout gives it
    has_columns: ClassVar[bool] = False  # whether data.label and data.inputs apply

    tree: Tree
    reason: str  # the evidence, as a phrase for the user
    targets: Targets | None = None  # None if the task decides, as it does for a column
    confidence: Confidence = Confidence.good
    # Whether a job that names no layout takes this one although others fit too. Version 0.2.0 read some
    # folders without looking at anything else in them, and its jobs must keep their samples.
    is_default: bool = False
    # The path of each split, if a job can name them one by one.
    split_paths: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    @abstractmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        """Return None if the tree does not have this layout. It should open only a few files.

        It may raise `InputError` for a file that it cannot read. That is shown if no other layout fits.
        """

    @abstractmethod
    def read(self, columns: Columns) -> Source:
        """Return all samples. Their images are not decoded yet."""


def assign_splits(tree: Tree, paths: Sequence[Path]) -> dict[Path, str | None]:
    """Return the split of each file of labels, training first, by the names of the file and its folders.

    A file that names no split is for training, unless another one is. Then it is left out, as it probably
    lists the same samples again.
    """
    splits = {path: get_finder(tree).find_split(path) for path in paths}
    if "train" in splits.values():
        splits = {path: split for path, split in splits.items() if split}
    elif any(splits.values()):
        splits = {path: split or "train" for path, split in splits.items()}
    return dict(sorted(splits.items(), key=lambda item: item[1] != "train"))


def refuse_rival_files(tree: Tree, splits: Mapping[Path, str | None]) -> None:
    """Refuse two files of labels for the same split in one folder, as they are probably two versions."""
    by_place: dict[tuple[str | None, Path], list[str]] = {}
    for path, split in splits.items():
        by_place.setdefault((split, path.parent), []).append(tree.describe(path))
    if len(rivals := max(by_place.values(), key=len)) > 1:
        raise InputError(
            f"{tree.path}: {join_names(rivals)} each label its images.\n{tree.draw()}\n"
            "Name the file to use in place of the folder."
        )


def describe_unused_files(tree: Tree, paths: Sequence[Path], used: Collection[Path]) -> list[str]:
    unused = [tree.describe(path) for path in paths if path not in used]
    return [f"{tree.path}: the samples in {join_names(unused)} are not used."] if unused else []


def describe_unlabelled(tree: Tree, folders: Sequence[Folder], targets: str = "labels") -> list[str]:
    """Return notes on the folders of images that a layout leaves out."""
    notes, folders = [], [folder for folder in folders if folder.has_images]
    if tests := [folder.name for folder in folders if folder.split == "test"]:
        notes.append(f"{tree.path}: {join_names(tests)} has no {targets}, so it is left for predict.")
    if others := [folder.name for folder in folders if folder.split != "test"]:
        notes.append(f"{tree.path}: the images in {join_names(others)} are not used.")
    return notes
