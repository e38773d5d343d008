"""The boxes around the objects in an image: as a file of labels gives them, and as they are stored.

A box is x0, y0, x1, y1. The origin is the upright image's top left corner, and pixel i covers i to i + 1.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from cnnctl.tasks.arrays import Array, Indices

Size = tuple[int, int]  # This is a height and a width.
ANY_CLASS = -1  # A region to ignore has this class if it applies to all classes.
IGNORED_LABEL = "__ignore__"  # LabelMe gives such a region this name.


class Role(IntEnum):
    """How a box counts. Only an ordinary object has to be found, and only it is trained on."""

    ordinary = 0
    difficult = 1  # As in Pascal VOC, a detection that matches it is neither right nor wrong.
    crowd = 2  # As in COCO, a detection that lies mostly inside it is neither right nor wrong.


class GivenBox(NamedTuple):
    label: str
    corners: Sequence[float]
    role: Role = Role.ordinary


class GivenBoxes(NamedTuple):
    """What a file says about one image. Nothing has been compared with the image itself yet."""

    origin: str  # Messages name this file.
    boxes: Sequence[GivenBox]
    size: Size | None = None  # The file says that the image has this size.
    is_relative: bool = False  # This says whether the corners are shares of the width and the height.

    def rename(self, names: Mapping[str, str]) -> GivenBoxes:
        return self._replace(
            boxes=[box._replace(label=names.get(box.label, box.label)) for box in self.boxes]
        )

    def keep(self, labels: Container[str]) -> GivenBoxes:
        return self._replace(boxes=[box for box in self.boxes if box.label in labels])


class BoxSet(NamedTuple):
    """The boxes of all images of a source, and the names of their classes in order."""

    origin: str
    images: Sequence[GivenBoxes]
    names: tuple[str, ...]
    numbered: bool = False  # This says whether the source has only numbers for its classes.


@dataclass(frozen=True)
class Placement:
    """Says where the network's input shows an image. The rest of the input is padding."""

    size: Size  # This is the image's own size.
    window: tuple[slice, slice]  # The image fills these rows and columns of the input.

    def to_input(self, corners: Array) -> Array:
        scale, offset = self._find_transform()
        return np.asarray(corners * scale + offset)

    def to_image(self, corners: Array) -> Array:
        """Return boxes of the input in the image's own pixels, cut off at its edges."""
        scale, offset = self._find_transform()
        return np.asarray(((corners - offset) / scale).clip(0, self.size[::-1] * 2))

    def _find_transform(self) -> tuple[Array, Array]:
        (rows, columns), (height, width) = self.window, self.size
        scale = (columns.stop - columns.start) / width, (rows.stop - rows.start) / height
        return np.array(scale * 2), np.array((columns.start, rows.start) * 2)


@dataclass(frozen=True, eq=False)
class Objects:
    """The stored target of one image. Each array has a row for each box."""

    boxes: Array  # These are in the image's own pixels.
    classes: Indices
    roles: Array
    placement: Placement
    # Each fault of the given boxes has a kind, such as "are empty", and a text that names the box.
    faults: Sequence[tuple[str, str]] = ()

    @property
    def counted_classes(self) -> Indices:
        """The class of each ordinary object."""
        return self.classes.compress(self.roles == Role.ordinary)


class Found(NamedTuple):
    """The detections in one image, best first."""

    boxes: Array
    classes: Indices
    scores: Array

    @classmethod
    def restore(cls, answer: Array, placement: Placement) -> Found:
        """Bring (count, 6) rows of x0, y0, x1, y1, class and score from the input to the image."""
        boxes = placement.to_image(answer[:, :4])
        found = cls(boxes, answer[:, 4].astype(np.int32), answer[:, 5].astype(np.float64))
        return found.select(measure_areas(boxes) > 0)

    def select(self, which: Array) -> Found:
        return Found(self.boxes[which], self.classes[which], self.scores[which])


def measure_areas(boxes: Array) -> Array:
    """Return the area of each box. It is zero if the corners are in the wrong order."""
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return np.asarray(sides[..., 0] * sides[..., 1])


def enclose_points(points: Array) -> list[float]:
    """Return the smallest box that holds these (count, 2) points."""
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
