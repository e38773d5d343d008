"""Compares the boxes that files give with their images. No box is changed or left out without a note."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cnnctl.errors import InputError
from cnnctl.tasks.arrays import Array
from cnnctl.tasks.boxes import GivenBoxes, Objects, Placement, Size, measure_areas

SLACK = 2  # Tools round in different ways, so a box may pass the image's edge by this many pixels.
LARGEST_SHARE = 2  # A relative coordinate beyond this must be in another unit.
LOST_SHARE, LOST_COUNT = 0.2, 3  # If more boxes than both of these are lost, the files are being misread.
CUT_SHARE, CUT_COUNT = 0.5, 20  # The same holds if more boxes than both of these are cut off.
NAMED = 5  # A note names this many boxes.

EMPTY = "are empty or have their corners in the wrong order, and are left out"
OUTSIDE = "lie outside their image, and are left out"
CUT = "reach beyond their image, and are cut off at its edge"
RESCALED = "were drawn on a larger or smaller copy of their image, and are scaled to fit it"


def place_boxes(given: GivenBoxes, indices: Mapping[str, int], placement: Placement) -> Objects:
    """Return an image's boxes in its own pixels. `indices` has the index of each label."""
    corners = np.array([box.corners for box in given.boxes], np.float64).reshape(-1, 4)
    limits = np.array(placement.size[::-1] * 2)
    scale = np.ones(4)
    if len(corners) and limits.all():  # An unreadable image has no size, and is reported elsewhere.
        _check_units(given, corners)
        scale = limits if given.is_relative else _compare_sizes(given, corners, placement.size)
    scaled = corners * scale
    boxes = scaled.clip(0, limits)
    is_kept, is_empty = measure_areas(boxes) > 0, measure_areas(scaled) == 0
    flags = {
        EMPTY: is_empty,
        OUTSIDE: ~is_kept & ~is_empty,
        CUT: is_kept & (abs(scaled - boxes) > SLACK).any(axis=1),
        RESCALED: is_kept & (not given.is_relative and (scale != 1).any()),
    }
    faults = [
        (kind, _describe_box(given, index, scaled))
        for kind, flagged in flags.items()
        if limits.all()
        for index in flagged.nonzero()[0]
    ]
    classes = np.array([indices[box.label] for box in given.boxes], np.int32)
    roles = np.array([box.role for box in given.boxes], np.uint8)
    return Objects(boxes[is_kept], classes[is_kept], roles[is_kept], placement, faults)


def refuse_misread_boxes(images: Sequence[Objects], origin: str) -> None:
    faults = [fault for objects in images for fault in objects.faults]
    lost = [text for kind, text in faults if kind in (EMPTY, OUTSIDE)]
    cut = [text for kind, text in faults if kind == CUT]
    total = len(lost) + sum(len(objects.boxes) for objects in images)
    are_many_lost = len(lost) > max(LOST_SHARE * total, LOST_COUNT) or len(lost) == total > 0
    if are_many_lost or len(cut) > max(CUT_SHARE * total, CUT_COUNT):
        raise InputError(
            f"{origin}: {len(lost + cut):,} of {total:,} boxes are empty or do not fit their image. They are "
            f"probably in another unit or order than their format has:{_list_some(lost + cut)}\n"
            "Correct the labels."
        )


def describe_faults(images: Iterable[Objects]) -> list[str]:
    """Return a note for each kind of fault, which names the first few boxes that have it."""
    by_kind: dict[str, list[str]] = {}
    for objects in images:
        for kind, text in objects.faults:
            by_kind.setdefault(kind, []).append(text)
    return [f"{len(texts):,} box(es) {kind}:{_list_some(texts)}" for kind, texts in by_kind.items()]


def _check_units(given: GivenBoxes, corners: Array) -> None:
    if not (is_finite := np.isfinite(corners).all(axis=1)).all():
        box = _describe_box(given, int(is_finite.argmin()), corners)
        raise InputError(f"{box} has a coordinate that is not a number. Correct or remove the box.")
    if given.is_relative and abs(corners).max() > LARGEST_SHARE:
        raise InputError(
            f"{given.origin}: its coordinates look like pixels, but this format needs shares of the image's "
            "width and height, from 0 to 1. Divide them by the width and the height."
        )
    if not given.is_relative and corners.max() <= 1 and (corners % 1).any():
        raise InputError(
            f"{given.origin}: its coordinates look like shares of the image, but this format needs pixels. "
            "Multiply them by the image's width and height."
        )


def _compare_sizes(given: GivenBoxes, corners: Array, size: Size) -> Array:
    """Return the factors that bring boxes from the size that their file states to the image's own."""
    stated = given.size or size
    factors = size[1] / stated[1], size[0] / stated[0]
    if math.isclose(*factors, rel_tol=0.01):
        return np.array(factors * 2)
    remedy = "Correct the size in the file, or use the image on which the boxes were drawn."
    if stated == size[::-1]:
        # Some tools show an image upright, but write down its size before the EXIF rotation.
        right, bottom = corners[:, 2:].max(axis=0) - SLACK
        if (right <= size[1] and bottom <= size[0]) and (right > stated[1] or bottom > stated[0]):
            return np.ones(4)
        remedy = (
            "The labelling tool may have ignored the image's EXIF orientation. If so, remove that tag from "
            "the image. Otherwise swap the width and the height in the file."
        )
    raise InputError(
        f"{given.origin}: its boxes are for an image {stated[1]} wide and {stated[0]} high, but the upright "
        f"image is {size[1]} wide and {size[0]} high. {remedy}"
    )


def _describe_box(given: GivenBoxes, index: int, corners: Array) -> str:
    x0, y0, x1, y1 = corners[index].round(1)
    return f"{given.origin}: {given.boxes[index].label!r} from ({x0:g}, {y0:g}) to ({x1:g}, {y1:g})"


def _list_some(texts: Sequence[str]) -> str:
    more = [f"and {len(texts) - NAMED:,} more"] if len(texts) > NAMED else []
    return "".join(f"\n  {text}" for text in [*texts[:NAMED], *more])
