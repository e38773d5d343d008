"""The base class of augmentations, and the images and random numbers that they work on.

An augmentation wraps the formula for a pixel in a new formula, so a chain of them runs as one gather.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from pydantic import Field

from cnnctl.data.preprocessing import Preprocessing
from cnnctl.data.signature import Signature
from cnnctl.errors import InputError
from cnnctl.graph.batch import Batch
from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import NEVER, Expr, Value, const
from cnnctl.graph.maths import clamp, cos, exp, log, minimum, sqrt, where
from cnnctl.graph.tensor import Tensor
from cnnctl.spec import TypedSpec
from cnnctl.tasks.targets.base import Mix, Occlusion, SourcePosition, Warp

Pixel = Callable[[Expr, Expr, Expr, Value], Expr]  # This takes a row, y, x and a channel.
Move = Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]  # This takes a row, y and x, and says where to read.
Probability = Annotated[float, Field(ge=0, le=1, description="The chance that a sample is changed.")]


@dataclass(frozen=True)
class Images:
    """A batch of images as a formula. Its values are scaled to 0..1, but not yet normalised.

    `pixel` takes any coordinates, integer or real. Beyond the edge it gives the nearest pixel.
    """

    graph: Graph
    shape: tuple[int, int, int, int]
    pixel: Pixel
    mean: Callable[[Value], Expr]  # This gives the value of a channel that normalisation turns into zero.
    source: SourcePosition = lambda n, y, x: (y, x, ~NEVER)  # Targets use this to follow the images.
    mixes: tuple[Mix, ...] = ()
    changes: tuple[Warp | Occlusion, ...] = ()  # Boxes follow the images through these, one by one.

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[1:3]

    def with_pixel(self, pixel: Pixel) -> Images:
        return replace(self, pixel=pixel)

    def materialise(self) -> Images:
        """Compute the images into a tensor, for an augmentation that reads each pixel several times."""
        return self.with_pixel(interpolate(self.graph.compute(self.shape, self.pixel).at, self.size))

    def remap(self, move: Move, black: bool = False, affine: bool = False) -> Images:
        """Read each pixel from another position. With `black`, one outside is black and has no target.

        Boxes can follow only a move that is `affine`: any mix of shifting, scaling, turning and shearing.
        """

        def is_shown(y: Expr, x: Expr) -> Expr:
            return is_within(y, 0, self.size[0]) & is_within(x, 0, self.size[1]) if black else ~NEVER

        def pixel(n: Expr, y: Expr, x: Expr, c: Value) -> Expr:
            y, x = move(n, y, x)
            return where(is_shown(y, x), self.pixel(n, y, x, c), 0.0)

        def source(n: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr, Expr]:
            y, x = move(n, y, x)
            first_y, first_x, inside = self.source(n, y, x)
            return first_y, first_x, inside & is_shown(y, x)

        warp = Warp(lambda n, part, y, x: move(n, y, x), affine)
        return replace(self, pixel=pixel, source=source, changes=(*self.changes, warp))


def is_within(at: Expr, start: Value, end: Value) -> Expr:
    """Whether a coordinate lies in one of the pixels from `start` up to `end`."""
    at = at + 0.5 if is_float(at.dtype) else at
    return (at >= start) & (at < end)


def interpolate(load: Pixel, size: tuple[int, int]) -> Pixel:
    """Load a pixel at integer coordinates, and blend linearly along each axis whose coordinate is real."""

    def along(at: Expr, length: int, value: Callable[[Expr], Expr]) -> Expr:
        at = clamp(at, 0, length - 1)
        if not is_float(at.dtype):
            return value(at)
        before = at.to(DType.int32)
        low, high = value(before), value(minimum(before + 1, length - 1))
        return low + (high - low) * (at - before)

    return lambda n, y, x, c: along(y, size[0], lambda i: along(x, size[1], lambda j: load(n, i, j, c)))


@dataclass(frozen=True)
class RandomNumbers:
    """The random numbers of one augmentation. A draw is stored once per row, not repeated for each pixel."""

    graph: Graph
    batch: Batch
    rows: int
    stream: str

    def store_per_row(self, formula: Callable[[Expr], Expr]) -> Tensor:
        """Store the value of a formula for each row of the batch."""
        return self.graph.compute((self.rows,), formula)

    def uniform(self, name: str, row: Expr, element: Value = 0) -> Expr:
        """Return a number in [0, 1). A row has another one for each `element`."""
        return self.batch.uniform(f"{self.stream}.{name}", row, element, self.graph.precision.real)

    def draw_between(self, name: str, row: Expr, low: float, high: float) -> Expr:
        if low == high:
            return const(low, self.graph.precision.real)
        return low + self.uniform(name, row) * (high - low)

    def draw_integer(self, name: str, row: Expr, count: Value) -> Expr:
        """Return an integer in [0, count)."""
        return (self.uniform(name, row) * count).to(DType.int32)

    def draw_chance(self, row: Expr, probability: float) -> Expr:
        return self.uniform("chance", row) < probability

    def draw_beta(self, row: Expr, alpha: float) -> Expr:
        """Draw from Beta(alpha, alpha) without a rejection loop, through Student's t in polar form."""
        radius = exp(log(1 - self.uniform("radius", row)) / alpha)
        t = cos(self.uniform("angle", row) * math.pi) * sqrt(1 - minimum(radius, 1))
        return clamp(0.5 + 0.5 * t / sqrt(radius + t * t + 1e-30), 0, 1)


class Augmentation(TypedSpec):
    """An augmentation is a random change, which is drawn again for each sample at each step."""

    on_rows: ClassVar[bool] = False  # This says whether it also applies to rows of features.
    mixes: ClassVar[bool] = False  # This says whether it blends samples, and so their targets.

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        raise NotImplementedError

    def find_problem(self, preprocessing: Preprocessing) -> str | None:
        """Return the reason why this augmentation cannot apply to such images, or None if it can."""
        return None

    def check(self, signature: Signature) -> None:
        """Refuse inputs or targets to which this augmentation cannot apply."""
        rules = [rule for rule in signature.inputs.values() if self.on_rows or not rule.is_rows]
        problems = [problem for rule in rules if (problem := self.find_problem(rule))]
        if not rules:
            problems.append("needs images, and these samples are rows of features")
        for task in signature.outputs.values():
            if self.mixes and not task.mixes:
                problems.append(f"blends targets, which {task.type} does not allow")
        if problems:
            raise InputError(f"data.augment: {self.type} {problems[0]}. Change or remove it.")
