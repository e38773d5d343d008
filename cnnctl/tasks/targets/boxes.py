"""Targets that are boxes around objects: how they are stored, padded, augmented, tallied and drawn."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from cnnctl.graph.tensor import Tensor
from cnnctl.layers.losses.assignment import IGNORED_REGION
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.box_checks import describe_faults, place_boxes, refuse_misread_boxes
from cnnctl.tasks.box_metrics import Matches, limit_detections, match_image, split_by_class
from cnnctl.tasks.box_pictures import Outline, choose_colour, draw_outlines
from cnnctl.tasks.boxes import (
    ANY_CLASS,
    IGNORED_LABEL,
    BoxSet,
    Found,
    GivenBoxes,
    Placement,
    Role,
    enclose_points,
)
from cnnctl.tasks.targets.base import AugmentedBatch, Resizer, Size, Tally, TargetKind
from cnnctl.tasks.targets.box_motion import PADDING, move_boxes


class BoxTally(Tally):
    """Matches each image's detections to its objects, and keeps only the outcomes."""

    def __init__(self, classes: int, passes: int) -> None:
        self.counts = np.zeros((passes, classes), np.int64)  # These are the objects that have to be found.
        self._matches: list[list[Matches]] = [[] for _ in range(passes)]

    def add(self, values: Array, y: Array) -> None:
        """`values` holds each image's detections in the pixels of the network's input."""
        for row, (answer, truth) in enumerate(zip(values, y)):
            number = row * len(self._matches) // len(y)
            found = limit_detections(Found.restore(answer, truth.placement), truth)
            self._matches[number].append(match_image(found, truth))
            np.add.at(self.counts[number], truth.counted_classes, 1)

    def iterate_classes(self, number: int = 0) -> Iterator[tuple[Matches, int]]:
        """Yield each class's ranked detections and its number of objects, for one pass over the data."""
        counts = self.counts[number].tolist()
        return zip(split_by_class(self._matches[number], len(counts)), counts)


class BoxTarget(TargetKind):
    """A target is an `Objects`, in an array of Python objects. Only the device's copy is padded."""

    mistakes_shown: ClassVar = 12
    picture_side: ClassVar = 416
    follows_mosaic: ClassVar = True

    def store(self, targets: BoxSet, sizes: Indices, resizer: Resizer) -> Array:
        indices = {IGNORED_LABEL: ANY_CLASS} | {name: index for index, name in enumerate(targets.names)}
        images = []
        for given, (height, width) in zip(targets.images, sizes.tolist()):
            window = resizer.locate_image((height or 1, width or 1))
            images.append(place_boxes(given, indices, Placement((height, width), window)))
        refuse_misread_boxes(images, targets.origin)
        return np.fromiter(images, object)

    def list_notes(self, y: Array) -> list[str]:
        return describe_faults(y)

    def make_hashable(self, y: Array) -> Array:
        parts = ((each.boxes, each.classes, each.roles, each.placement.size) for each in y)
        tables = (np.concatenate(own, axis=None, dtype="<f8") for own in parts)
        return np.array([hashlib.sha256(table.tobytes()).digest() for table in tables], "S32")

    def make_blank(self, width: int, size: Size) -> Array:
        whole = Placement(size, (slice(0, size[0]), slice(0, size[1])))
        return np.array(place_boxes(GivenBoxes("", ()), {}, whole), object)

    def find_resize_problem(self, resize: str) -> str | None:
        if resize == "crop":
            return "crop would leave out the objects near the edges. Use stretch or pad."
        return super().find_resize_problem(resize)

    def augment(self, stored: Tensor, batch: AugmentedBatch, width: int) -> Tensor:
        """Return (N, slots, 5) rows like those of `pad_boxes`. Padding may now lie between the boxes."""
        return move_boxes(stored, batch)

    def start_tally(self, width: int, passes: int) -> BoxTally:
        return BoxTally(width, passes)

    def find_class(self, y: Array, index: int) -> Array:
        return np.array([index in objects.counted_classes for objects in y])

    def draw_target(self, picture: Array, target: Array, names: Sequence[str] = ()) -> Array:
        """Draw augmented boxes in the colours of their classes, and regions to ignore in grey."""
        captions = dict(enumerate(names))  # One box of each class gets a caption.
        outlines = [
            Outline(corners, choose_colour(int(index)), captions.pop(int(index), ""))
            for *corners, index in target[target[:, 4] != PADDING].tolist()
        ]
        return draw_outlines(picture, outlines, self.picture_side)

    def write_caption(self, augmented: Array, names: Sequence[str]) -> str:
        classes = augmented[:, 4].astype(np.int32)
        return format_counts(classes[classes >= 0], names)


def pad_boxes(y: Array, slots: int) -> Array:
    """Return `slots` rows for each image, of x0, y0, x1 and y1 in the network's input, and the class.

    If an image has more boxes, its topmost are kept, and one region to ignore covers the others. The network
    is therefore never taught that a labelled object is background.
    """
    padded = np.zeros((y.size, slots, 5), np.float64)
    padded[..., 4] = PADDING
    for rows, objects in zip(padded, y.flat):
        if not len(objects.boxes):
            continue
        classes = np.where(objects.roles == Role.ordinary, objects.classes, IGNORED_REGION)
        own = np.column_stack([objects.placement.to_input(objects.boxes), classes])
        if len(own) > slots:
            own = own[np.argsort(own[:, 1], kind="stable")]
            own[slots - 1] = [*enclose_points(own[slots - 1 :, :4].reshape(-1, 2)), IGNORED_REGION]
        rows[: len(own)] = own[:slots]
    return padded.reshape(*y.shape, slots, 5)


def format_counts(classes: Array, names: Sequence[str]) -> str:
    """Count objects by class, the commonest first, as in "12 cell, 1 platelet"."""
    present, counts = np.unique(classes, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return ", ".join(f"{counts[at]} {names[present[at]]}" for at in order) or "no objects"
