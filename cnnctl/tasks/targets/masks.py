"""Targets that are a class for each pixel: how a mask is stored, augmented, tallied and drawn."""

from __future__ import annotations

import colorsys
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

import numpy as np

from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import clamp, where
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.layers.base import format_shape
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.masks import IGNORED, BadMask, ClassMasks, Mask, Reading
from cnnctl.tasks.targets.base import AugmentedBatch, Resizer, Size, TargetKind, Tile
from cnnctl.tasks.targets.classes import ClassTally

# The first classes after class 0 get these colours, which are easy to tell apart.
DISTINCT_COLOURS = bytes.fromhex(
    "f02828 2864f0 ffe11e 28b43c f03cdc 32e6f0 ff8c14 7828b4 b4f550 ffb4cd "
    "007d78 8c5a23 c8b4ff 820a28 b4ffd2 82870a 0f1478 ffe1b4 78a0be 0a460f"
)


class MaskTarget(TargetKind):
    """A target is an (H, W) array of uint8 that holds each pixel's class, or `IGNORED`."""

    mistakes_shown: ClassVar = 12

    def store(self, targets: ClassMasks, sizes: Indices, resizer: Resizer) -> Array:
        """Read each mask and resize it as its image is resized. Any padding is ignored."""

        def convert(row: int, mask: Mask) -> Array:
            if not sizes[row].any():  # The mask's image is unreadable.
                return np.full((1, 1), IGNORED, np.uint8)
            if mask.pixels.shape[:2] != tuple(sizes[row]):
                cause = f"{format_shape(mask.pixels.shape[:2])}, and its image {format_shape(sizes[row])}"
                raise BadMask(cause, "Save each mask upright, at its image's height and width.")
            return resizer.resize_mask(targets.classes(mask), IGNORED)

        identity = f"{targets.identity} {resizer.identity} {hashlib.sha256(sizes.tobytes()).hexdigest()}"
        size = resizer.stored_size
        reading = Reading(identity, size or (), "uint8" if size else "object", convert)
        return targets.masks.use_decoder(resizer.decoder).read_all(reading)

    def make_blank(self, width: int, size: Size) -> Array:
        return np.zeros(size, np.uint8)

    def get_output_shape(self, width: int, size: Size) -> Shape:
        return (width, *size)

    def find_resize_problem(self, resize: str) -> str | None:
        if resize == "crop":
            return "crop would leave part of each mask out. Use stretch, pad or patch."
        return None

    def cut_tile(self, target: Array, tile: Tile, size: Size) -> Array:
        """Ignore the pixels for which another tile answers, so that each pixel counts once."""
        mask = np.full(size, IGNORED, np.uint8)
        mask[tile.kept] = target[tile.place]
        return mask

    def join_tiles(self, answers: Iterable[tuple[Tile, Array]], size: Size) -> Array:
        mask = np.empty(size, np.uint8)
        for tile, answer in answers:
            mask[tile.place] = answer[tile.kept]
        return mask

    def augment(self, stored: Tensor, batch: AugmentedBatch, width: int) -> Tensor:
        """Move each mask as its image was moved, and return (N, H, W) classes.

        A pixel takes the class nearest to the position at which the image was read. It becomes -1, which
        losses ignore, if it is unlabelled or if that position lies outside the image.
        """

        def round_inside(position: Expr, length: int) -> Expr:
            inside = clamp(position, 0, length - 1)
            return (inside + 0.5).to(DType.int32) if is_float(position.dtype) else inside

        def read_class(n: Expr, y: Expr, x: Expr) -> Expr:
            y, x, is_inside = batch.source(n, y, x)
            label = stored.at(
                batch.samples.at(n), round_inside(y, batch.size[0]), round_inside(x, batch.size[1])
            )
            return where(is_inside & (label < IGNORED), label, -1)

        return batch.graph.compute((batch.rows, *batch.size), read_class)

    def start_tally(self, width: int, passes: int) -> ClassTally:
        return ClassTally(width, passes)

    def find_class(self, y: Array, index: int) -> Array:
        return np.array([(mask == index).any() for mask in y])

    def draw_target(self, picture: Array, target: Array, names: Sequence[str] = ()) -> Array:
        """Tint the picture wherever the mask is not class 0. Its own colours would distort the tint."""
        mask = target.astype(np.uint8)  # This turns an augmented mask's -1 back into IGNORED.
        tinted = 0.3 * picture.mean(axis=2, keepdims=True) + 0.7 * make_palette()[mask]
        return np.where(mask[..., None] > 0, tinted.astype(np.uint8), picture)

    def draw_mistake(self, pictures: Sequence[Array], target: Array, answer: Array) -> Sequence[Array]:
        if not pictures:
            return []
        return [pictures[0], *(self.draw_target(pictures[0], mask) for mask in (target, answer))]


def enlarge_to_mask(
    scores: Array, size: Size, resizer: Resizer, rank: Callable[[int, Array], Array]
) -> Array:
    """Return the best class of each pixel of an image, from the network's (H, W, classes) scores.

    The scores are enlarged before the best class is chosen, which gives the mask smooth edges. `rank`
    takes a class and its enlarged scores, and returns the numbers by which it competes.
    """
    from PIL import Image

    scores = scores[resizer.locate_image(size)]
    best, mask = np.full(size, -np.inf, np.float32), np.zeros(size, np.uint8)
    for index in range(scores.shape[2]):
        plane = Image.fromarray(scores[..., index].astype(np.float32))
        score = rank(index, np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR)))
        mask[score > best] = index
        np.maximum(best, score, out=best)
    return mask


def make_palette() -> Array:
    """Return a palette of black for class 0, a colour for each other class, and white for ignored pixels."""
    hues = (colorsys.hsv_to_rgb(index * 0.618 % 1, 0.85, 255) for index in range(IGNORED - 1))
    palette = np.array([(0, 0, 0), *hues, (255, 255, 255)], np.uint8)
    distinct = np.frombuffer(DISTINCT_COLOURS, np.uint8).reshape(-1, 3)
    palette[1 : 1 + len(distinct)] = distinct
    return palette
