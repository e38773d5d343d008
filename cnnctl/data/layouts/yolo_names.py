"""Finds the names of YOLO's numbered classes, in data.yaml or in lists such as classes.txt."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from cnnctl.data.layouts.legends import LARGEST_FILE
from cnnctl.data.layouts.tree import Tree
from cnnctl.data.layouts.yolo_config import YoloConfig
from cnnctl.errors import InputError
from cnnctl.tasks.boxes import IGNORED_LABEL

# This matches LabelImg's and Label Studio's classes.txt, CVAT's obj.names and Roboflow's _darknet.labels.
LIST_NAME = re.compile(
    r"(.*classes|class[-_ ]?(names|list)|labels|names)\.txt|.*\.(names|labels)", re.IGNORECASE
)
NUMBERED_NAME = re.compile(r"([0-9]+)[\s,;:]+(.+)")


class NameList(NamedTuple):
    path: Path
    names: Mapping[int, str]


class ClassNames:
    """A data.yaml names the classes of all files. Otherwise each file takes the list that is nearest to it.

    LabelImg writes a list into each folder that it labels, and those lists may differ in order.
    """

    def __init__(self, tree: Tree, config: YoloConfig | None) -> None:
        lists = [NameList(config.path, config.names)] if config else _find_lists(tree)
        lists.sort(key=lambda own: -len(own.path.parts))
        # Each folder that has lists in or below it gets the outermost of them.
        self._below = {folder: own for own in lists for folder in own.path.parents}
        self._outermost = lists[-1] if lists else None
        self._by_folder: dict[str, NameList] = {}

    def list_all(self) -> list[str]:
        """Return the names in order, from the lists that have served a file. They may repeat."""
        return [own.names[number] for own in self._by_folder.values() for number in sorted(own.names)]

    def look_up(self, file: str, numbers: Collection[int]) -> Mapping[int, str]:
        """Return the names of these numbers in a file of labels. Without a list, a number is its own name."""
        if self._outermost is None:
            return {number: str(number) for number in numbers}
        if (folder := os.path.dirname(file)) not in self._by_folder:  # noqa: PTH120 - Path is slow
            self._by_folder[folder] = next(
                filter(None, map(self._below.get, Path(file).parents)), self._outermost
            )
        path, names = self._by_folder[folder]
        if strays := {*numbers} - names.keys():
            raise InputError(
                f"{file}: has the class {min(strays)}, but {path} names only {min(names)} to {max(names)}. "
                "Classes count from 0. Correct one or the other."
            )
        return names


def _find_lists(tree: Tree) -> list[NameList]:
    files = tree.find_files(".txt", ".names", ".labels")
    paths = [Path(folder.prefix + name) for folder, name in files if LIST_NAME.fullmatch(name)]
    return [NameList(path, names) for path in paths if (names := _read_list(path))]


def _read_list(path: Path) -> dict[int, str]:
    """Each line is a name. A number before it is part of the name, unless the lines count up from 0."""
    if not path.is_file() or path.stat().st_size > LARGEST_FILE:
        return {}
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise InputError(f"{path}: not text in UTF-8. Save it in that encoding.") from None
    lines = [line for line in lines if line != IGNORED_LABEL]  # LabelMe's lists give it the number -1.
    matches = map(NUMBERED_NAME.fullmatch, lines)
    names = [match[2] for number, match in enumerate(matches) if match and match[1] == str(number)]
    return dict(enumerate(names if len(names) == len(lines) else lines))
