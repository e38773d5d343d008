"""The formulas that move boxes as the augmentations moved their images, inside the compiled step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cnnctl.errors import InputError
from cnnctl.graph.builder import Graph
from cnnctl.graph.expr import Expr, Value, const
from cnnctl.graph.maths import clamp, maximum, minimum, where
from cnnctl.graph.tensor import Tensor
from cnnctl.tasks.targets.base import AugmentedBatch, Occlusion, Size, Warp

PADDING = -1  # A slot without a box has this class.
LEAST_VISIBLE = 0.2  # An object is dropped if less of its box than this can be seen.
Corners = Sequence[Expr]


class _Boxes(NamedTuple):
    """The boxes of a batch. Each tensor has the shape (rows, slots)."""

    corners: Sequence[Tensor]  # These are x0, y0, x1 and y1.
    classes: Tensor
    visible: Tensor  # This share of each box can still be seen.


def move_boxes(stored: Tensor, batch: AugmentedBatch) -> Tensor:
    """Return (rows, slots, 5) boxes with their classes. Each mosaic multiplies the number of slots."""
    graph, shape = batch.graph, (batch.rows, stored.shape[1])

    def gather(column: int) -> Tensor:
        return graph.compute(shape, lambda n, k: stored.at(batch.samples.at(n), k, column))

    whole = graph.compute(shape, lambda n, k: const(1, graph.precision.real))
    boxes = _Boxes([gather(column) for column in range(4)], gather(4), whole)
    for change in batch.changes:
        if isinstance(change, Occlusion):
            boxes = _occlude(graph, boxes, change)
        else:
            boxes = _warp(graph, boxes, change, batch.size)

    def pack(n: Expr, k: Expr, column: Expr) -> Expr:
        value, visible = boxes.classes.at(n, k), boxes.visible.at(n, k)
        # Any part of a region to ignore must stay ignored.
        is_kept = where(value >= 0, visible >= LEAST_VISIBLE, visible > 0) & ~value.equals(PADDING)
        value = where(is_kept, value, PADDING)
        for index, corner in enumerate(boxes.corners):
            value = where(column.equals(index), where(is_kept, corner.at(n, k), 0), value)
        return value

    return graph.compute((*boxes.classes.shape, 5), pack)


def _warp(graph: Graph, boxes: _Boxes, warp: Warp, size: Size) -> _Boxes:
    """Enclose each box's four moved corners, and cut the result off at the edges of its part."""
    if not warp.is_affine:
        raise InputError("data.augment: an augmentation bends the image, which boxes cannot follow.")
    rows, slots = boxes.classes.shape
    move = _invert(graph, warp, rows, size)

    def store(formula: Callable[[Expr, Expr, Expr], Expr]) -> Tensor:
        return graph.compute((rows, warp.parts, slots), formula).view((rows, warp.parts * slots))

    def read(tensor: Tensor, n: Expr, part: Expr, k: Expr) -> Expr:
        return tensor.at(warp.row(n, part), k)

    def enclose(n: Expr, part: Expr, k: Expr) -> Corners:
        x0, y0, x1, y1 = (read(corner, n, part, k) for corner in boxes.corners)
        ys, xs = zip(*(move(n, part, y, x) for y, x in itertools.product((y0, y1), (x0, x1))))
        return [functools.reduce(pick, values) for pick in (minimum, maximum) for values in (xs, ys)]

    def cut(n: Expr, part: Expr, k: Expr) -> Corners:
        return _clip(enclose(n, part, k), warp.window(n, part) if warp.window else (0, 0, size[1], size[0]))

    def measure_visible(n: Expr, part: Expr, k: Expr) -> Expr:
        return read(boxes.visible, n, part, k) * _divide_areas(cut(n, part, k), enclose(n, part, k))

    def store_corner(index: int) -> Tensor:
        return store(lambda n, part, k: cut(n, part, k)[index])

    classes = store(functools.partial(read, boxes.classes))
    return _Boxes([store_corner(index) for index in range(4)], classes, store(measure_visible))


def _invert(graph: Graph, warp: Warp, rows: int, size: Size) -> Callable[..., tuple[Expr, Expr]]:
    """Return the map from a point before the warp to the same point after it.

    A warp says where each new pixel is read from. That is affine, so three corners of the image define it:
    source = origin + y * down + x * right. The result solves this for y and x, by Cramer's rule.
    """
    real, last_y, last_x = graph.precision.real, max(size[0] - 1, 1), max(size[1] - 1, 1)

    def probe(y: int, x: int, axis: int) -> Tensor:
        def find_source(n: Expr, part: Expr) -> Expr:
            return warp.source(n, part, const(y, real), const(x, real))[axis].to(real)

        return graph.compute((rows, warp.parts), find_source)

    probes = [[probe(y, x, axis) for axis in (0, 1)] for y, x in ((0, 0), (last_y, 0), (0, last_x))]

    def move(n: Expr, part: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr]:
        origin, bottom, side = ([tensor.at(n, part) for tensor in point] for point in probes)
        down_y, down_x = ((end - start) / last_y for start, end in zip(origin, bottom))
        right_y, right_x = ((end - start) / last_x for start, end in zip(origin, side))
        # A warp counts from the first pixel's centre, and a box from its corner.
        v, u = y - 0.5 - origin[0], x - 0.5 - origin[1]
        determinant = down_y * right_x - down_x * right_y
        return (v * right_x - u * right_y) / determinant + 0.5, (u * down_y - v * down_x) / determinant + 0.5

    return move


def _occlude(graph: Graph, boxes: _Boxes, occlusion: Occlusion) -> _Boxes:
    def measure_visible(n: Expr, k: Expr) -> Expr:
        corners = [corner.at(n, k) for corner in boxes.corners]
        return boxes.visible.at(n, k) * (1 - _divide_areas(_clip(corners, occlusion.window(n)), corners))

    return boxes._replace(visible=graph.compute(boxes.visible.shape, measure_visible))


def _clip(corners: Corners, window: Sequence[Value]) -> Corners:
    return [clamp(corner, window[index % 2], window[2 + index % 2]) for index, corner in enumerate(corners)]


def _divide_areas(part: Corners, whole: Corners) -> Expr:
    """Return the share of a box that a part of it covers, or 0 if the box is empty."""
    part_area, whole_area = ((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in (part, whole))
    return part_area / maximum(whole_area, 1e-20)
