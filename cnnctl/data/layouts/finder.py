"""Finds the image that a list or an annotation means, when it gives only a file name or an id."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path

from cnnctl.data.layouts.pairing import find_pairing
from cnnctl.data.layouts.tree import Folder, Parts, Tree, find_folder_split
from cnnctl.data.layouts.words import IMAGE_WORDS, MASK_WORDS, mentions
from cnnctl.data.sources import Hints
from cnnctl.data.sources.own_splits import find_split
from cnnctl.data.sources.paths import locate_file, names_an_image
from cnnctl.errors import InputError

PHOTO_WORDS = IMAGE_WORDS | {"jpeg", "jpg", "png", "photo", "photos", "picture", "pictures"}
NUMBER = re.compile(r"0*([0-9]+?)(\.0)?")  # A spreadsheet drops the zeros of 007, and pandas writes 7.0.


class ImageFinder:
    """An index of the images in a tree, or of those near a file that was given by itself."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._splits: dict[Path, str | None] = {}

    @cached_property
    def has_images(self) -> bool:
        return any(names_an_image(name) for folder in self._folders for name in folder.images)

    def find(self, entry: str, listing: Path, is_mask: bool = False) -> str | None:
        """Return the path of the image that the file `listing` calls `entry`, or None if there is none."""
        paths = self.find_all(entry, listing, is_mask)
        if len(paths) > 1:
            raise InputError(
                f"{listing}: {entry!r} may be {paths[0]} or {paths[1]}. Give its path, or remove one of them."
            )
        return paths[0] if paths else None

    def find_all(self, entry: str, listing: Path, is_mask: bool = False) -> list[str]:
        """Return the paths that fit `entry` best, which may be several."""
        folder = os.path.dirname(listing)  # noqa: PTH120 - Path is slow
        if names_an_image(entry) and os.path.isfile(path := locate_file(folder, entry)):  # noqa: PTH113
            return [path]
        *parts, name = unicodedata.normalize("NFC", entry).replace("\\", "/").split("/")
        stem = name.rpartition(".")[0] if names_an_image(name) else name
        found = self._by_stem.get(stem) or self._by_number.get(_simplify_number(stem), [])
        is_sidecar = unicodedata.normalize("NFC", listing.stem) == stem
        if len(found) > 1 and parts:
            found = self._namesakes.get((stem, parts[-1]), found)
        elif len(found) > 1 and is_sidecar:
            found = self._find_parallel(stem, folder) or found
        # If the entry's folder is there, a namesake elsewhere is wrong.
        if parts and parts[-1] in self._folder_names:
            found = [(own, file) for own, file in found if own.name == parts[-1]]
        # A file of labels that is named after its image, such as train_1.txt, is in its folder's split.
        split = self.find_split(listing.with_name("_") if is_sidecar else listing)
        if split == "train" and self._has_non_test_images:  # Test images may have the same numbers.
            found = [(own, file) for own, file in found if own.split != "test"]
        # A file of labels in a split's folder never means an image in another split's folder.
        # Its own name comes first, because COCO's annotations_trainval2017 holds instances_val2017.json.
        if found and split and split == self._find_home_split(folder):
            found = [(own, file) for own, file in found if own.split in (split, None)]
        if len(found) > 1:
            ranks = [_rank(own, file, parts, name, str(listing), split, is_mask) for own, file in found]
            best = max(ranks)
            found = [each for each, rank in zip(found, ranks) if rank == best]
        paths = [own.prefix + file for own, file in found]
        if len(paths) > 1:  # An image and its mask may differ only in their extension.
            return [path for path in paths if (path in self._masks) == is_mask] or paths
        return paths

    def find_split(self, listing: Path) -> str | None:
        """Return the split that a file's name mentions, or else its folders within the data set."""
        if listing not in self._splits:
            root = self._tree.path if self._tree.folders else listing.parent.parent
            folder = listing.parent.relative_to(root).parts
            self._splits[listing] = find_split([listing.stem]) or find_folder_split(folder)
        return self._splits[listing]

    def _find_home_split(self, folder: str) -> str | None:
        """Return the split that a folder of labels is in, provided that this split has images of its own."""
        own = self._by_prefix.get(folder + os.sep)
        return own.split if own and own.split in self._splits_with_images else None

    @cached_property
    def _splits_with_images(self) -> set[str | None]:
        return {folder.split for folder in self._folders if folder.has_images}

    def _find_parallel(self, stem: str, folder: str) -> list[tuple[Folder, str]]:
        """Return the namesakes in a folder of labels, or else in those whose paths differ by one name.

        The frames of videos repeat their names: labels/video1/1.txt belongs to images/video1/1.jpg.
        """
        if (own := self._by_prefix.get(folder + os.sep)) is None:
            return []
        for places in ([own.parts], _list_patterns(own.parts)):
            found = [each for place in places for each in self._namesakes.get((stem, place), ())]
            if found := [(other, file) for other, file in found if _may_hold_photos(other, own.split)]:
                return found
        return []

    @cached_property
    def _by_prefix(self) -> dict[str, Folder]:
        return {folder.prefix: folder for folder in self._tree.folders.values()}

    @cached_property
    def _namesakes(self) -> dict[tuple[str, Hashable], list[tuple[Folder, str]]]:
        """Index the files that share a stem by their folder: by its path, its patterns and its own name."""
        index: dict[tuple[str, Hashable], list[tuple[Folder, str]]] = {}
        places = {own: [own.parts, *_list_patterns(own.parts), *own.parts[-1:]] for own in self._folders}
        for stem, files in self._by_stem.items():
            for folder, name in files if len(files) > 1 else ():
                for place in places[folder]:
                    index.setdefault((stem, place), []).append((folder, name))
        return index

    @cached_property
    def _searched(self) -> Tree:
        if self._tree.folders:
            return self._tree
        # A file may lie in a large folder such as Downloads, so only likely subfolders are searched.
        file, root = self._tree.path, self._tree.path.parent
        if mentions(root.name, MASK_WORDS):
            root = root.parent

        def is_likely(name: str) -> bool:
            return name in file.stem or mentions(name, PHOTO_WORDS | MASK_WORDS) or bool(find_split([name]))

        return Tree(root, is_likely)

    @cached_property
    def _masks(self) -> set[str]:
        return find_pairing(self._searched, Hints()).list_masks()

    @cached_property
    def _folders(self) -> list[Folder]:
        try:
            return self._searched.image_folders
        except OSError:  # The folders near a file may have nothing to do with it.
            return []

    @cached_property
    def _folder_names(self) -> set[str]:
        return {folder.name for folder in self._folders if any(map(names_an_image, folder.images))}

    @cached_property
    def _has_non_test_images(self) -> bool:
        return any(folder.split != "test" for folder in self._folders)

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[Folder, str]]]:
        index: dict[str, list[tuple[Folder, str]]] = {}
        for folder in self._folders:
            for name in folder.images:
                stem = name.rpartition(".")[0] if names_an_image(name) else name
                index.setdefault(unicodedata.normalize("NFC", stem), []).append((folder, name))
        return index

    @cached_property
    def _by_number(self) -> dict[str, list[tuple[Folder, str]]]:
        index: dict[str, list[tuple[Folder, str]]] = {}
        for stem, files in self._by_stem.items():
            if stem.isdigit():
                index.setdefault(_simplify_number(stem), []).extend(files)
        return index


def _list_patterns(parts: Parts) -> list[Parts]:
    """Return the path with each of its names left blank in turn."""
    return [(*parts[:at], "", *parts[at + 1 :]) for at in range(len(parts))]


def _may_hold_photos(folder: Folder, split: str | None) -> bool:
    return folder.split == split and not folder.is_named_for_masks and not folder.is_derived


def _simplify_number(text: str) -> str:
    match = NUMBER.fullmatch(text)
    return match[1] if match else text


def _rank(
    folder: Folder, file: str, parts: list[str], name: str, listing: str, split: str | None, is_mask: bool
) -> tuple[int, ...]:
    """Rank a file among those with the same stem.

    `parts` and `name` are what the entry gives of its path. `split` is that of the list.
    """
    # A list such as "Labels of set 1.csv" may name its folder.
    is_named_by_list = bool(folder.parts) and folder.parts[-1] in listing.rpartition(os.sep)[2]
    return (
        sum(own == given for own, given in zip(reversed(folder.parts), reversed(parts))),
        folder.is_named_for_masks == is_mask,
        not folder.is_derived,
        folder.split == split if split else folder.split != "test",
        listing.startswith(folder.prefix) and os.sep not in listing[len(folder.prefix) :],
        is_named_by_list,
        file == name,
    )


def get_finder(tree: Tree) -> ImageFinder:
    return tree.remember("finder", lambda: ImageFinder(tree))
