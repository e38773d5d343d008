"""YOLO's data.yaml, which names the classes and says where the images of each split are."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnctl.data.layouts.legends import OPENED_FILES, parse_config
from cnnctl.data.layouts.tree import Tree
from cnnctl.data.sources.folders import list_images
from cnnctl.data.sources.own_splits import parse_split
from cnnctl.data.sources.paths import names_an_image
from cnnctl.errors import InputError


@dataclass(frozen=True)
class YoloConfig:
    path: Path
    names: Mapping[int, str]
    settings: Mapping[str, Any]

    def list_images(self) -> dict[str, str]:
        """Return the split of each image. One that is listed twice is held out, unless all of them are."""
        splits: dict[str, str] = {}
        for split in ("train", "val", "test"):
            entries = self._list_entries(split)
            places = [self._locate(entry, self.path.parent) for entry in entries]
            if None in places and split != "test":  # Exports name a test split even if they have none.
                raise InputError(
                    f"{self.path}: cannot find its {split} images, {entries[places.index(None)]!r}."
                )
            images = [image for place in filter(None, places) for image in self._list_place(place)]
            if set(images) != {image for image, own in splits.items() if own == "train"}:
                splits |= dict.fromkeys(images, split)
        return splits

    def _list_entries(self, split: str) -> list[str]:
        """CVAT names the keys after a project's subsets, such as Train and Validation."""
        values = [value or [] for key, value in self.settings.items() if parse_split(key) == split]
        return [str(entry) for value in values for entry in (value if isinstance(value, list) else [value])]

    def _list_place(self, place: Path) -> list[str]:
        """A place is a folder, or a text file that lists images."""
        if place.is_dir():
            return list(filter(names_an_image, list_images(str(place))))
        images = []
        for line in filter(None, map(str.strip, place.read_text("utf-8-sig", "replace").splitlines())):
            if (image := self._locate(line, place.parent)) is None:
                raise InputError(f"{place}: cannot find the image {line!r}. Add it, or remove the line.")
            images.append(str(image))
        return images

    def _locate(self, entry: str, folder: Path) -> Path | None:
        """A path is often that of another machine, so its ever shorter endings are tried in `folder` too.

        A path inside `folder` comes before the one that is written, so a copied data set reads its own files.
        """
        parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        root = self.path.parent / str(self.settings.get("path") or "")
        endings = [folder.joinpath(*parts[start:]) for start in range(len(parts))]
        candidates = [*endings[: max(1, len(endings) - 1)], root / entry, folder / entry, *endings[-1:]]
        return next((Path(os.path.normpath(path)) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110


def find_config(tree: Tree) -> YoloConfig | None:
    """Return the tree's outermost file with class names, or else a data.yaml in the two folders above it."""
    paths = sorted(tree.list_paths(".yaml", ".yml"), key=lambda path: (len(path.parts), path.stem != "data"))
    above = [folder / "data.yaml" for folder in tree.path.parents[:2]] if tree.folders else []
    for path in [*paths[:OPENED_FILES], *above]:
        settings, names = parse_config(path)
        if names and "names" in settings:
            return YoloConfig(path, names, settings)
    return None


def locate_labels(image: str) -> Path | None:
    """Return the file of labels that Ultralytics would read for an image, or the one beside it."""
    head, images, tail = image.rpartition(f"{os.sep}images{os.sep}")
    places = [f"{head}{os.sep}labels{os.sep}{tail}", image] if images else [image]
    return next(filter(Path.is_file, (Path(place).with_suffix(".txt") for place in places)), None)
