"""Draws COCO's polygons and run lengths into a mask of classes, with pycocotools."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cnnctl.data.samples import Array
from cnnctl.data.sources.drawn_masks import check_canvas, read_image_size
from cnnctl.tasks.masks import IGNORED


class CocoImage(NamedTuple):
    path: str
    size: tuple[Any, Any]  # the height and width that the file gives, if any
    objects: list[tuple[str, dict[str, Any]]]  # each annotation, after the name of its class


def draw_objects(picture: CocoImage, values: Mapping[str, int]) -> Array:
    """Small objects are drawn over large ones. The box of an object that has no outline is ignored."""
    from pycocotools import mask as coco_mask

    size = check_canvas(*picture.size) if all(picture.size) else read_image_size(picture.path)
    mask, shapes = np.zeros(size, np.uint8), []
    for name, annotation in picture.objects:
        if encoded := _encode(annotation.get("segmentation"), size):
            shapes.append((int(coco_mask.area(encoded)), values[name], encoded))
        elif box := annotation.get("bbox"):
            left, top, width, height = (max(0, round(number)) for number in box)
            mask[top : top + height, left : left + width] = IGNORED
    for _, value, encoded in sorted(shapes, key=lambda shape: -shape[0]):
        mask[coco_mask.decode(encoded).view(bool)] = value
    return mask


def _decompress_counts(text: str) -> list[int]:
    """Each character holds five bits of a signed number, lowest first, and a sixth that says "more follows".

    From the fourth number on, each is the difference from the count two places before it.
    """
    counts, number, shift = list[int](), 0, 0
    for character in text:
        more, bits = divmod(ord(character) - ord("0"), 32)
        number, shift = number + (bits << shift), shift + 5
        if shift > 60:
            raise ValueError("its run lengths are damaged")
        if not more:
            signed = number - (1 << shift) if bits >= 16 else number
            counts.append(signed + counts[-2] if len(counts) > 2 else signed)
            number = shift = 0
    return counts


def _encode(segmentation: Any, size: tuple[int, int]) -> Any:
    """Return an object's pixels as COCO's compressed run lengths, or None if it has no outline."""
    from pycocotools import mask as coco_mask

    if isinstance(segmentation, dict):
        if tuple(segmentation["size"]) != size:
            raise ValueError(f"its run lengths are for the size {segmentation['size']}, not {list(size)}")
        counts = segmentation["counts"]
        counts = _decompress_counts(counts) if isinstance(counts, str) else counts
        # pycocotools would leave the pixels after the last run uninitialised.
        if min(counts) < 0 or sum(counts) != size[0] * size[1]:
            raise ValueError(f"its run lengths cover {sum(counts):,} pixels, not {size[0] * size[1]:,}")
        return coco_mask.frPyObjects({"size": size, "counts": counts}, *size)
    # pycocotools needs memory for each pixel of an outline, so points far outside the image are moved in.
    reach = 2 * max(size)
    polygons = [np.asarray(points, np.float64) for points in segmentation or () if len(points) >= 6]
    if not all(points.ndim == 1 and np.isfinite(points).all() for points in polygons):
        raise ValueError("a polygon is not a flat list of numbers")
    clipped = [points.clip(-reach, reach).tolist() for points in polygons]
    return coco_mask.merge(coco_mask.frPyObjects(clipped, *size)) if clipped else None
