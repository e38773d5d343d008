"""Files of labels that are named after their images, one for each, as YOLO, Pascal VOC and LabelMe have."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sized
from pathlib import Path

from cnnctl.data.layouts.finder import get_finder
from cnnctl.data.layouts.tree import Tree, split_by_folder
from cnnctl.data.sources import Hints
from cnnctl.errors import InputError
from cnnctl.units import join_names

SAMPLED_FILES = 20


def find_sidecars(tree: Tree, suffix: str) -> list[str]:
    """Return the paths of the files with this suffix that are named after an image, in any folder."""
    files = tree.find_files(suffix)
    if not files:
        return []
    stems = {_get_stem(name) for folder in tree.image_folders for name in folder.images}
    return [folder.prefix + name for folder, name in files if _get_stem(name) in stems]


def wants_backgrounds(hints: Hints) -> bool:
    """Whether files without any box will do. They cannot train a detector, but show its false alarms."""
    return hints.task == "detection" and hints.is_held_out


def describe_orphans(
    tree: Tree, suffix: str, used: Collection[str], holds_labels: Callable[[Path], bool]
) -> list[str]:
    """Name the files of labels that lie beside those in `used`, but that no image is read with."""
    prefixes = {path[: path.rfind(os.sep) + 1] for path in used}
    paths = (folder.prefix + name for folder, name in tree.find_files(suffix) if folder.prefix in prefixes)
    orphans = [tree.describe(path) for path in paths if path not in used and holds_labels(Path(path))]
    if not orphans:
        return []
    return [
        f"{tree.path}: left out {len(orphans):,} file(s) of labels without an image: {join_names(orphans)}."
    ]


def _get_stem(name: str) -> str:
    """A Mac may spell the accents in a file's name in another Unicode form than in its partner's."""
    return unicodedata.normalize("NFC", os.path.splitext(name)[0])  # noqa: PTH122 - Path is slow


def pair_with_images(tree: Tree, paths: Iterable[Path]) -> dict[str, Path]:
    """Map each labelled image to its file of labels."""
    finder, files = get_finder(tree), dict[str, Path]()
    for path in paths:
        image = finder.find(path.stem, path)
        if image is None:
            raise InputError(f"{path}: its split has no image of that name. Add one, or remove this file.")
        if files.setdefault(image, path) != path:
            raise InputError(f"{files[image]} and {path} label the same image. Remove one set of labels.")
    return files


def find_splits(tree: Tree, paths: Iterable[Path]) -> list[str] | None:
    """Return the split that the folder of each file names, if the folders describe a split."""
    depth = len(tree.path.parts)
    return split_by_folder([path.parts[depth:-1] for path in paths])


def describe_left_out(tree: Tree, kept: Sized, kind: str) -> list[str]:
    others = sum(len(folder.images) for folder in tree.image_folders if folder.has_images) - len(kept)
    return [f"{tree.path}: left out {others:,} image(s) that have no {kind} file."] if others > 0 else []
