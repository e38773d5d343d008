"""YOLO's text files, one for each image. A line has a class and then a box or a polygon, scaled to 0..1."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from cnnctl.data.layouts.base import Confidence, DataLayout, Targets
from cnnctl.data.layouts.sidecars import (
    SAMPLED_FILES,
    describe_left_out,
    describe_orphans,
    find_sidecars,
    find_splits,
    pair_with_images,
    wants_backgrounds,
)
from cnnctl.data.layouts.tree import Tree, take_evenly
from cnnctl.data.layouts.yolo_config import YoloConfig, find_config, locate_labels
from cnnctl.data.layouts.yolo_names import ClassNames
from cnnctl.data.limits import MAX_LIST_BYTES
from cnnctl.data.samples import Array
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.base import make_source
from cnnctl.data.sources.boxes import make_box, make_box_source
from cnnctl.data.sources.coco_masks import CocoImage, draw_objects
from cnnctl.data.sources.drawn_masks import DrawnMasks, number_classes, read_image_size
from cnnctl.data.sources.own_splits import keep_if_complete, parse_split
from cnnctl.data.sources.paths import names_an_image
from cnnctl.errors import InputError
from cnnctl.tasks.boxes import GivenBoxes, enclose_points
from cnnctl.units import format_bytes

LINE = re.compile(r"[0-9]{1,9}(\.0+)?(\s+[-+.0-9eE]+){4,}")
BOX_NUMBERS = 4
Row = tuple[int, list[float]]  # This is a class's number and the corners of a box.
Labelled = tuple[dict[str, Path | None], list[str] | None]  # Each image has a file, or none, and a split.


@dataclass(frozen=True, eq=False, kw_only=True)
class Yolo(DataLayout):
    name: ClassVar = "yolo"
    paths: Sequence[Path]

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        if not tree.folders:
            config = find_config(tree)
            if config is None or "train" not in map(parse_split, config.settings):
                return None
            targets: Targets = "masks" if columns.hints.task == "segmentation" else "boxes"
            return cls(tree=tree, reason="it is YOLO's data.yaml", targets=targets, paths=())
        paths = [Path(path) for path in find_sidecars(tree, ".txt")]
        filled = [path for path in paths if path.is_file() and path.stat().st_size]  # These have objects.
        sample = {path: _read_lines(path) for path in take_evenly(filled, SAMPLED_FILES)}
        sample = {path: lines for path, lines in sample.items() if lines and LINE.fullmatch(lines[0])}
        if paths and not filled and wants_backgrounds(columns.hints):
            reason = "its images have empty YOLO files"
            return cls(tree=tree, reason=reason, targets="boxes", confidence=Confidence.fair, paths=paths)
        if not sample:
            return None
        counts = [len(line.split()) - 1 for lines in sample.values() for line in lines]
        # Rotated boxes and keypoints have more numbers than a box too, but the same count on every line.
        is_varied = len(set(counts)) > 1 or columns.hints.task == "segmentation"
        has_polygons = is_varied and 2 * sum(count > 5 and count % 2 == 0 for count in counts) > len(counts)
        has_polygons = has_polygons and columns.hints.task != "detection"
        example = tree.describe(next(iter(sample)))
        return cls(
            tree=tree,
            reason=f"its images have YOLO {'polygons' if has_polygons else 'boxes'}, such as {example}",
            targets="masks" if has_polygons else "boxes",
            confidence=Confidence.fair,
            paths=paths,
        )

    def read(self, columns: Columns) -> Source:
        config = find_config(self.tree)
        files, splits = self._follow_config(config) or self._follow_folders()
        origin = str(self.tree.path if self.tree.folders else self.tree.path.parent)
        names = ClassNames(self.tree, config)
        if self.targets == "boxes":
            source = _read_boxes(origin, files, names, config)
        else:
            if splits:
                splits = keep_if_complete([split for split, path in zip(splits, files.values()) if path])
            labelled = {image: path for image, path in files.items() if path}
            source = _read_masks(origin, labelled, names)
        notes = describe_left_out(self.tree, source.images, "label")
        notes += describe_orphans(self.tree, ".txt", {*map(str, [*self.paths, *files.values()])}, _has_labels)
        return replace(source, notes=[*notes, *source.notes], given_splits=splits)

    def _follow_config(self, config: YoloConfig | None) -> Labelled | None:
        """Take the images that data.yaml lists. If its paths are stale, the folders decide instead."""
        if config is None or not config.path.is_relative_to(self.tree.path):
            return None
        try:
            splits = config.list_images()
            files = {image: locate_labels(image) for image in splits}
            labelled = {splits[image] for image, path in files.items() if path}
            if not labelled >= {*splits.values(), "train"} - {"test"}:
                raise InputError(f"{config.path}: a split has no labels in labels/, beside images/.")
            files = {image: path for image, path in files.items() if splits[image] in labelled}
            return files, keep_if_complete([splits[image] for image in files])
        except InputError:
            if not self.tree.folders:  # The file was named by itself, so there are no folders to follow.
                raise
            return None

    def _follow_folders(self) -> Labelled:
        """An image without a file is a background, unless no image in its folder has one."""
        found = pair_with_images(self.tree, self.paths)
        folders = [folder for folder in self.tree.image_folders if not found.keys().isdisjoint(folder.paths)]
        images = [
            path for folder in folders for path in folder.paths if path in found or names_an_image(path)
        ]
        splits = find_splits(self.tree, (found.get(image) or Path(image) for image in images))
        return {image: found.get(image) for image in images}, splits


def _read_boxes(
    origin: str, files: Mapping[str, Path | None], names: ClassNames, config: YoloConfig | None
) -> Source:
    images, notes = {}, []
    for image, path in files.items():
        rows = _read_rows(path, config) if path else []
        own = names.look_up(str(path), [number for number, _ in rows]) if path else {}
        boxes = [make_box(own[number] or str(number), corners) for number, corners in rows]
        images[image] = GivenBoxes(str(path or image), boxes, is_relative=True)
    if count := sum(path is None for path in files.values()):
        notes.append(f"{origin}: {count:,} image(s) have no label file. As in YOLO, they are backgrounds.")
    listed = names.list_all()
    classes = listed or sorted({box.label for given in images.values() for box in given.boxes}, key=int)
    return make_box_source(origin, images, classes, notes, not listed)


def _read_masks(origin: str, files: Mapping[str, Path], names: ClassNames) -> Source:
    images, paths, names_by_row = list(files), list(files.values()), list[Mapping[int, str]]()
    if not any(len(line.split()) > 1 + BOX_NUMBERS for path in paths for line in _read_lines(path)):
        raise InputError(f"{origin}: its labels have no polygons to make masks of. Set task: detection.")
    for path in paths:
        numbers = _read_classes(path)
        own = names.look_up(str(path), numbers)
        names_by_row.append({number: own[number] or str(number) for number in numbers})
    used = sorted({pair for own in names_by_row for pair in own.items()})
    legend, values = number_classes((name for _, name in used), origin)

    def draw(row: int) -> Array:
        return _draw(images[row], paths[row], names_by_row[row], values)

    masks = DrawnMasks(origin, images, legend, [*map(str, paths)], draw, variant=ascii(names.list_all()))
    return make_source(origin, images, masks)


def _has_labels(path: Path) -> bool:
    return any(map(LINE.fullmatch, _read_lines(path)[:1]))


def _read_lines(path: Path) -> list[str]:
    if not path.is_file() or path.stat().st_size > MAX_LIST_BYTES:
        return []
    return [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines() if line.strip()]


def _read_rows(path: Path, config: YoloConfig | None) -> list[Row]:
    """A line has a box's centre and size, perhaps with a score or keypoints after it, or else a polygon."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise InputError(f"{path}: over the limit of {format_bytes(MAX_LIST_BYTES)} for a file of labels.")
    rows, has_keypoints = [], config is not None and "kpt_shape" in config.settings
    for line in dict.fromkeys(_read_lines(path)):  # As in Ultralytics, a repeated line counts once.
        try:
            number, *values = map(float, line.split())
            if not number.is_integer() or number < 0:
                raise ValueError
            if len(values) <= BOX_NUMBERS + 1 or has_keypoints:
                x, y, width, height = values[:BOX_NUMBERS]
                rows.append((int(number), [x - width / 2, y - height / 2, x + width / 2, y + height / 2]))
            else:
                rows.append((int(number), enclose_points(np.reshape(values, (-1, 2)))))
        except ValueError:
            raise InputError(
                f"{path}: expected a class's number and then a box or a polygon, not {line[:40]!r}."
            ) from None
    return rows


def _read_classes(path: Path) -> list[int]:
    lines = _read_lines(path)
    if strays := [line for line in lines if not LINE.fullmatch(line)]:
        raise InputError(f"{path}: expected a class's number and then coordinates, not {strays[0][:40]!r}.")
    return [int(float(line.split()[0])) for line in lines]


def _draw(image: str, path: Path, names: Mapping[int, str], values: Mapping[str, int]) -> Array:
    height, width = read_image_size(image)
    objects = []
    for number, *coordinates in map(str.split, _read_lines(path)):
        points = np.array(coordinates, np.float64).reshape(-1, 2)
        if abs(points).max() > 2:
            raise ValueError("its coordinates must be shares of the image's width and height")
        points *= width, height
        if points.size == BOX_NUMBERS:
            centre, size = points
            objects.append((names[int(float(number))], {"bbox": [*(centre - size / 2), *size]}))
        else:
            objects.append((names[int(float(number))], {"segmentation": [points.ravel()]}))
    return draw_objects(CocoImage(image, (height, width), objects), values)
