"""A folder of images for each class, perhaps inside a folder for each split."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from cnnctl.data.layouts.base import Confidence, DataLayout, describe_unlabelled
from cnnctl.data.layouts.pairing import find_pairing, measure_flatness
from cnnctl.data.layouts.tree import Folder, Parts, Tree, take_evenly
from cnnctl.data.layouts.words import (
    CONTAINER_WORDS,
    DERIVED_WORDS,
    IMAGE_WORDS,
    MASK_WORDS,
    consists_of,
    mentions,
)
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.base import make_source
from cnnctl.data.sources.own_splits import keep_if_complete, names_a_split, parse_split, separate_split
from cnnctl.errors import InputError
from cnnctl.tasks.annotations import require_known
from cnnctl.tasks.labels import label_by_name, normalise_name
from cnnctl.units import join_names


class Level(NamedTuple):
    """A folder, and the folders of images that are at or below each of its subfolders."""

    parts: Parts
    children: dict[str, list[Folder]]

    def enter(self, name: str) -> Level:
        return _make_level((*self.parts, name), self.children[name])


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassFolders(DataLayout):
    name: ClassVar = "class_folders"
    levels: Sequence[tuple[str | None, Level]]  # the folders that hold the classes, each with its split
    masks: Collection[str] = ()  # the paths of masks that lie among the images

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        hints = columns.hints
        top = _skip_wrappers(_make_level((), tree.image_folders), hints.classes)
        levels = _find_splits(top) or [(None, top)]
        classes = levels[0][1].children
        is_chosen = hints.layout == cls.name or hints.masks_are_images
        if not classes or (names_a_split(classes) and not is_chosen):
            return None
        masks = set() if hints.masks_are_images else find_pairing(tree, hints).list_masks()
        if masks and any(masks.issuperset(_list_paths(folders)) for folders in classes.values()):
            if not is_chosen:
                return None
            masks = set()  # The user says that these are classes, however much one of them looks like masks.
        place = "".join(f"{part}/" for part in levels[0][1].parts) or "it"
        reason = f"{place} has a folder of images for each of {join_names([*classes])}"
        confidence = _judge_names(classes)
        split_paths = {split: tree.path.joinpath(*level.parts) for split, level in levels if split}
        return cls(
            tree=tree,
            reason=reason,
            targets="labels",
            confidence=confidence,
            is_default=len(classes) > 1 and not levels[0][1].parts and not _has_image_folder(classes),
            split_paths=split_paths if len(split_paths) == len(levels) else {},
            levels=levels,
            masks=masks,
        )

    def read(self, columns: Columns) -> Source:
        paths, names, splits = list[str](), list[str](), list[str | None]()
        for split, level in self.levels:
            for name, folders in level.children.items():
                own = [path for path in _list_paths(folders) if path not in self.masks]
                paths += own
                names += [name] * len(own)
                splits += [split] * len(own)
        if not paths:
            raise InputError(f"{self.tree.path}: found no images in class folders.")
        trained = {
            normalise_name(name)
            for split, level in self.levels
            if split == "train"
            for name in level.children
        }
        for split, level in self.levels:
            if split:
                origin = str(self.tree.path.joinpath(*level.parts))
                require_known(map(normalise_name, level.children), trained, origin)
        source = make_source(self.tree.path, paths, label_by_name(names, self.tree.path), self._list_notes())
        return replace(source, given_splits=keep_if_complete(splits))

    def _list_notes(self) -> list[str]:
        root, notes = self.tree.path, []
        levels = {level.parts: level for _, level in self.levels}
        for parts in self.tree.folders:
            if parts and parts[:-1] in levels and parts[-1] not in levels[parts[:-1]].children:
                notes.append(f"{root.joinpath(*parts)} has no images, so it is left out.")
        for parts in levels:
            if loose := self.tree.folders[parts].images:
                place = root.joinpath(*parts)
                notes.append(
                    f"{place}: left out {len(loose):,} file(s) in no class folder, such as {loose[0]}."
                )
        used = {folder for level in levels.values() for own in level.children.values() for folder in own}
        unused = [f for f in self.tree.image_folders if f not in used and f.parts not in levels]
        if self.masks:
            notes.append(f"{root}: left out {len(self.masks):,} mask(s) that lie among the images.")
        return notes + describe_unlabelled(self.tree, unused)


def _make_level(parts: Parts, folders: Sequence[Folder]) -> Level:
    children: dict[str, list[Folder]] = {}
    for folder in folders:
        if len(folder.parts) > len(parts):
            children.setdefault(folder.parts[len(parts)], []).append(folder)
    return Level(parts, children)


def _list_paths(folders: Sequence[Folder]) -> list[str]:
    return [path for folder in folders for path in folder.paths]


def _skip_wrappers(level: Level, classes: Collection[str]) -> Level:
    """Go down through folders that hold all the images, as unpacking an archive makes them."""
    while True:
        names = [name for name, folders in level.children.items() if any(f.has_images for f in folders)]
        if len(names) != 1 or normalise_name(names[0]) in classes or not level.enter(names[0]).children:
            return level
        level = level.enter(names[0])


def _find_splits(top: Level) -> list[tuple[str | None, Level]]:
    """Return the labelled splits, training first, if the subfolders are splits and not classes.

    Trains are a class in some data sets, but then their folder holds images and not class folders.
    """
    splits = {name: separate_split(name)[0] for name in top.children}
    is_mostly_splits = 2 * sum(map(bool, splits.values())) > len(splits)
    if not is_mostly_splits or not {"train"} < set(splits.values()) - {None}:
        splits = {name: parse_split(name) for name in top.children}
    training = [_skip_wrappers(top.enter(name), ()) for name, split in splits.items() if split == "train"]
    training = [level for level in training if len(level.children) > 1]
    if not training:
        return []
    classes = {normalise_name(name) for level in training for name in level.children}
    levels: list[tuple[str | None, Level]] = [("train", level) for level in training]
    for name, split in splits.items():
        if split in ("val", "test"):
            level = _skip_wrappers(top.enter(name), classes)
            # Unlabelled images are often put in one folder such as `unknown`, for PyTorch's sake.
            if len(level.children) > 1 or not classes.isdisjoint(map(normalise_name, level.children)):
                levels.append((split, level))
    return levels


def _judge_names(classes: dict[str, list[Folder]]) -> Confidence:
    if len(classes) < 2 or names_a_split(classes) or _are_named_as_splits(classes):
        return Confidence.doubtful
    for name, folders in classes.items():
        if consists_of(name, (IMAGE_WORDS | DERIVED_WORDS | CONTAINER_WORDS) - {"frame", "frames"}):
            return Confidence.doubtful
        # In a set of faces, `mask` is a real class.
        sample = take_evenly(folders[0].paths, 3) if consists_of(name, MASK_WORDS) else []
        if sample and all(measure_flatness(path)[1] > 0.7 for path in sample):
            return Confidence.doubtful
    # Folders such as patient1 and patient2 may be classes, but any labels beside them are more likely.
    is_numbered = len({re.sub(r"\d+", "", name) for name in classes}) == 1
    are_containers = all(mentions(name, CONTAINER_WORDS) for name in classes)  # as in raw_data and voc_data
    return Confidence.fair if is_numbered or are_containers else Confidence.good


def _has_image_folder(names: Collection[str]) -> bool:
    return any(consists_of(name, IMAGE_WORDS) for name in names)


def _are_named_as_splits(names: Collection[str]) -> bool:
    splits = [separate_split(name)[0] for name in names]
    return 2 * sum(map(bool, splits)) > len(splits) and len(set(splits) - {None}) > 1
