"""One listing of a data set's folders, which all layouts examine."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from cnnctl.data.layouts.words import (
    AUGMENTED_WORDS,
    DERIVED_WORDS,
    IMAGE_WORDS,
    MASK_WORDS,
    consists_of,
    mentions,
)
from cnnctl.data.sources.folders import list_folder, may_be_image, walk
from cnnctl.data.sources.own_splits import find_split, keep_if_complete, parse_split
from cnnctl.data.sources.paths import names_an_image

Parts: TypeAlias = tuple[str, ...]  # the names on the way from the tree's root to a folder
Item = TypeVar("Item")
PREDICTED_MASKS = "predicted-masks"  # `predict` writes here when it runs inside a data set.
SHOWN_FOLDERS, SHOWN_LINES = 6, 40  # A drawing shows so many subfolders of each folder, and lines in all.


@dataclass(frozen=True, eq=False)
class Folder:
    parts: Parts
    prefix: str  # its path, ending in a separator
    images: list[str]  # the sorted names of the files that may be images
    others: list[str]

    @property
    def name(self) -> str:
        """Its path from the tree's root, for messages."""
        return "/".join(self.parts) or "the top folder"

    @cached_property
    def split(self) -> str | None:
        return find_folder_split(self.parts)

    @cached_property
    def is_named_for_masks(self) -> bool:
        return mentions(self.name, MASK_WORDS)

    @cached_property
    def is_derived(self) -> bool:
        """Whether its name says that it holds previews, predictions or augmented copies."""
        return mentions("/".join(self.parts[-1:]), DERIVED_WORDS | AUGMENTED_WORDS)

    @cached_property
    def has_images(self) -> bool:
        """Whether any name is like an image's. A folder of logs or models has none."""
        return any(names_an_image(name) or "." not in name for name in self.images)

    @property
    def paths(self) -> list[str]:
        return [self.prefix + name for name in self.images]


class Tree:
    """A file, or a folder with everything below it. Nothing is listed until a layout asks for it."""

    def __init__(self, path: Path, enters: Callable[[str], bool] = lambda name: True) -> None:
        """Only the subfolders of `path` whose names `enters` accepts are listed."""
        self.path, self._enters = path, enters
        self._findings: dict[Hashable, Any] = {}

    def remember(self, key: Hashable, compute: Callable[[], Item]) -> Item:
        """Compute a finding about this tree once, however many layouts ask for it."""
        if key not in self._findings:
            self._findings[key] = compute()
        finding: Item = self._findings[key]
        return finding

    @cached_property
    def folders(self) -> dict[Parts, Folder]:
        """All folders, depth first and sorted by name. A file has none."""
        if not self.path.is_dir():
            return {}
        root = os.path.join(self.path, "")  # noqa: PTH118 - Path drops the final separator
        files, subfolders = list_folder(root)
        folders: dict[Parts, Folder] = {(): _make_folder((), root, files)}
        for top in filter(self._enters, subfolders):
            for path, names in walk(root + top) if top != PREDICTED_MASKS else ():
                parts = tuple(path[len(root) :].split(os.sep))  # noqa: PTH206 - Path is slow
                folders[parts] = _make_folder(parts, path + os.sep, names)
        return folders

    @cached_property
    def image_folders(self) -> list[Folder]:
        return [folder for folder in self.folders.values() if folder.images]

    def find_files(self, *suffixes: str) -> list[tuple[Folder, str]]:
        """Return the folder and the name of each file that is no image and has one of these endings."""
        return [
            (folder, name)
            for folder in self.folders.values()
            for name in folder.others
            if name.lower().endswith(suffixes)
        ]

    def list_paths(self, *suffixes: str) -> list[Path]:
        """Return the paths of those files or, if the tree is just one such file, its own path."""
        if not self.folders:
            return [self.path] if self.path.name.lower().endswith(suffixes) else []
        return [Path(folder.prefix + name) for folder, name in self.find_files(*suffixes)]

    def describe(self, path: Path | str) -> str:
        """Return a file's path within the tree, for a message."""
        return Path(path).relative_to(self.path).as_posix() if self.folders else Path(path).name

    def draw(self) -> str:
        """Return an outline of the folders and the kinds of file in each, for an error message."""
        children: dict[Parts, list[Folder]] = {}
        for folder in self.folders.values():
            if folder.parts:
                children.setdefault(folder.parts[:-1], []).append(folder)

        def draw_folder(folder: Folder) -> Iterator[str]:
            indent, name = "  " * (len(folder.parts) + 1), (self.path.name, *folder.parts)[-1]
            yield f"{indent}{name}/  {_describe_files(folder)}".rstrip()
            below = children.get(folder.parts, [])
            for child in below[:SHOWN_FOLDERS]:
                yield from draw_folder(child)
            if len(below) > SHOWN_FOLDERS:
                yield f"{indent}  and {len(below) - SHOWN_FOLDERS:,} more folders"

        lines = [line for line, _ in zip(draw_folder(self.folders[()]), range(SHOWN_LINES + 1))]
        return "\n".join(lines[:SHOWN_LINES] + ["  ..."] * (len(lines) > SHOWN_LINES))


def find_folder_split(parts: Parts) -> str | None:
    """A name that only mentions a split, such as test_tube, yields to one such as train or val_masks."""
    return _find_plain_split(parts) or find_split(parts)


def _find_plain_split(parts: Parts) -> str | None:
    plain = [part for part in parts if parse_split(part) or consists_of(part, IMAGE_WORDS | MASK_WORDS)]
    return find_split(plain)


def split_by_folder(folders: Sequence[Parts]) -> list[str] | None:
    """Return the split of each sample, given its folder. Return None if the folders describe no split.

    If no folder is named for training, the samples outside folders such as val and test train. They must be
    the majority, because `valid` may also be a kind of sample beside `invalid`.
    """
    splits = {parts: find_folder_split(parts) for parts in set(folders)}
    if "train" not in splits.values():
        splits = {parts: _find_plain_split(parts) or "train" for parts in splits}
        if 2 * sum(splits[parts] == "train" for parts in folders) <= len(folders):
            return None
    return keep_if_complete([splits[parts] for parts in folders])


def take_evenly(items: Sequence[Item], count: int) -> Sequence[Item]:
    """Return at most `count` evenly spaced items."""
    return items[:: max(1, -(-len(items) // count))]


def _make_folder(parts: Parts, prefix: str, names: list[str]) -> Folder:
    images, others = list[str](), list[str]()
    for name in names:
        (images if may_be_image(name) else others).append(name)
    return Folder(parts, prefix, images, others)


def _describe_files(folder: Folder) -> str:
    names = folder.images + folder.others
    if len(names) <= 3:
        return ", ".join(names)
    counts = Counter(os.path.splitext(name)[1].lower() or "other" for name in names)  # noqa: PTH122
    kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(4))
    return f"{kinds} files, such as {names[0]}"
