"""Text files such as train.txt and val.txt that list the images of each split, as Pascal VOC has them."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from cnnctl.data.layouts.tree import Folder, Tree
from cnnctl.data.sources import Source
from cnnctl.data.sources.own_splits import parse_split
from cnnctl.data.sources.paths import SUFFIXES, names_an_image

# A line may go on after the image, with its class or its mask.
LISTED_IMAGE = re.compile(rf".*?({'|'.join(map(re.escape, SUFFIXES))})(?=[\s,;]|$)", re.IGNORECASE)


def find_split_lists(tree: Tree, targets: str | None = None) -> list[dict[Path, str]]:
    """Return the split of each list, for each folder that has lists for training and for another split."""
    by_folder: dict[Folder, dict[Path, str]] = {}
    for folder, name in tree.find_files(".txt"):
        stem = name[: -len(".txt")].lower().replace("list", "")
        if stem[:1] in "tvde" and (split := parse_split(stem)):
            by_folder.setdefault(folder, {})[Path(folder.prefix + name)] = split
    # VOC has lists for each of its challenges. Those of the boxes are in ImageSets/Main.
    challenge = "Main" if targets == "boxes" else "Segmentation"
    folders = sorted(by_folder, key=lambda folder: folder.parts[-1:] != (challenge,))
    found = [_keep_first_fold(by_folder[folder]) for folder in folders]
    return [lists for lists in found if {"train"} < set(lists.values())]


def apply_split_lists(source: Source, tree: Tree, targets: str | None) -> Source:
    """Give the samples the split that the tree's lists describe, unless they have one already."""
    candidates = find_split_lists(tree, targets)
    if not candidates or not isinstance(source.images, list) or source.splits is not None:
        return source
    index = _index_rows(source.images)
    for lists in candidates:
        splits = ["unused"] * len(source.images)
        # Training comes first, so an image in both trainval.txt and val.txt ends up in validation.
        for path in sorted(lists, key=lambda path: ("train", "val", "test").index(lists[path])):
            for line in path.read_text("utf-8-sig", "replace").splitlines():
                if (row := _find_row(line, index)) is not None:
                    splits[row] = lists[path]
        if {"train"} < set(splits) - {"unused"}:
            names = ", ".join(str(path.relative_to(tree.path)) for path in lists)
            note = f"{tree.path}: the split is that of {names}."
            return replace(source, given_splits=splits, notes=[*source.notes, note])
    return source


def _keep_first_fold(lists: dict[Path, str]) -> dict[Path, str]:
    """Of numbered folds, such as train1.txt and train2.txt, keep the first."""
    folds = {path: re.sub(r"\D", "", path.stem) for path in lists}
    first = min(folds.values(), key=lambda fold: (len(fold), fold))
    return {path: split for path, split in lists.items() if folds[path] == first}


def _index_rows(paths: list[str]) -> dict[str, int | None]:
    """Index the images by their stem, alone and with their folder. A key that several share gives None."""
    index: dict[str, int | None] = {}
    for row, path in enumerate(paths):
        *_, folder, stem = os.path.splitext(path)[0].rsplit(os.sep, 2)  # noqa: PTH122 - Path is slow
        for key in (stem, f"{folder}/{stem}"):
            index[key] = None if key in index else row
    return index


def _find_row(line: str, index: dict[str, int | None]) -> int | None:
    line = line.strip().replace("\\", "/")
    listed = LISTED_IMAGE.match(line)
    for entry in [listed[0]] if listed else [line, *line.split()[:1]]:
        parts = (entry.rpartition(".")[0] if names_an_image(entry) else entry).split("/")
        for key in ("/".join(parts[-2:]), parts[-1]):
            if index.get(key) is not None:
                return index[key]
    return None
