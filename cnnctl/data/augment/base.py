"""What augmentations work on. Each wraps the formula before it, so a chain of them is one gather."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from cnnctl.data.preprocessing import Preprocessing
from cnnctl.errors import InputError
from cnnctl.graph.batch import Batch
from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, Value, const
from cnnctl.graph.maths import clamp, cos, exp, log, minimum, sqrt, where
from cnnctl.graph.tensor import Tensor
from cnnctl.spec import Kind

Pixel = Callable[[Expr, Expr, Expr, Value], Expr]  # of row, y, x and channel
Probability = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Images:
    """A batch on its way to the network, scaled but not yet normalised.

    `pixel` takes any coordinates, integer or real; beyond the edge it gives the nearest pixel.
    """

    graph: Graph
    shape: tuple[int, int, int, int]
    pixel: Pixel
    mean: Callable[[Value], Expr]  # of a channel: the value that is normalised to zero
    target: Tensor | None  # (N,) classes, or (N, classes) shares once samples have been mixed
    classes: int | None

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[1:3]

    def with_pixel(self, pixel: Pixel) -> Images:
        return replace(self, pixel=pixel)

    def stored(self) -> Images:
        """The same images, computed once, for an augmentation that reads each pixel several times."""
        return self.with_pixel(interpolated(self.graph.compute(self.shape, self.pixel).at, self.size))

    def or_black(self, n: Expr, y: Expr, x: Expr, c: Value) -> Expr:
        """`pixel`, but black beyond the edge."""
        height, width = self.size
        return where(within(y, 0, height) & within(x, 0, width), self.pixel(n, y, x, c), 0.0)


def within(at: Expr, start: Value, end: Value) -> Expr:
    """Whether a coordinate lies in one of the pixels from `start` up to `end`."""
    at = at + 0.5 if is_float(at.dtype) else at
    return (at >= start) & (at < end)


def interpolated(load: Pixel, size: tuple[int, int]) -> Pixel:
    """One load at whole coordinates, and a bilinear blend only along an axis whose coordinate is real."""

    def along(at: Expr, length: int, value: Callable[[Expr], Expr]) -> Expr:
        at = clamp(at, 0, length - 1)
        if not is_float(at.dtype):
            return value(at)
        before = at.to(DType.int32)
        low, high = value(before), value(minimum(before + 1, length - 1))
        return low + (high - low) * (at - before)

    return lambda n, y, x, c: along(y, size[0], lambda i: along(x, size[1], lambda j: load(n, i, j, c)))


@dataclass(frozen=True)
class Dice:
    """One augmentation's random numbers. Each draw is a small (N,) tensor, not work for every pixel."""

    graph: Graph
    batch: Batch
    rows: int
    stream: str

    def per_row(self, formula: Callable[[Expr], Expr]) -> Tensor:
        return self.graph.compute((self.rows,), formula)

    def unit(self, name: str, row: Expr) -> Expr:
        """In [0, 1)."""
        return self.batch.uniform(f"{self.stream}.{name}", row, 0, self.graph.precision.real)

    def between(self, name: str, row: Expr, low: float, high: float) -> Expr:
        if low == high:
            return const(low, self.graph.precision.real)
        return low + self.unit(name, row) * (high - low)

    def below(self, name: str, row: Expr, count: int) -> Expr:
        """A whole number from 0 up to `count`."""
        return (self.unit(name, row) * count).to(DType.int32)

    def chance(self, row: Expr, probability: float) -> Expr:
        return self.unit("chance", row) < probability

    def beta(self, row: Expr, alpha: float) -> Expr:
        """Beta(alpha, alpha) with no rejection loop, by way of Student's t drawn in polar form."""
        radius = exp(log(1 - self.unit("radius", row)) / alpha)
        t = cos(self.unit("angle", row) * math.pi) * sqrt(1 - minimum(radius, 1))
        return clamp(0.5 + 0.5 * t / sqrt(radius + t * t + 1e-30), 0, 1)


class Augmentation(Kind):
    """A random change, drawn afresh for each sample at each step."""

    def apply(self, images: Images, dice: Dice) -> Images:
        raise NotImplementedError

    def objection(self, preprocessing: Preprocessing) -> str | None:
        """Why it cannot apply to such images, if it cannot."""
        return (
            "needs images, and these samples are rows of features" if preprocessing.size == (1, 1) else None
        )

    def check(self, preprocessing: Preprocessing) -> None:
        if objection := self.objection(preprocessing):
            raise InputError(f"data.augment: {self.type} {objection}. Change or remove it.")
