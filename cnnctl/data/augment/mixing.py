"""Augmentations that blank a part of a sample, or mix it with another sample."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field

from cnnctl.data.augment.base import Augmentation, Images, Probability, RandomNumbers, is_within
from cnnctl.data.preprocessing import Preprocessing
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import clamp, sqrt, where
from cnnctl.graph.tensor import Tensor
from cnnctl.tasks.targets.base import Mix, Occlusion


class RandomRectangle:
    """A rectangle around a random pixel of each sample, cut off at the image's edge."""

    def __init__(
        self, random: RandomNumbers, size: tuple[int, int], side: Callable[[Expr, int], Expr]
    ) -> None:
        def edge(axis: str, length: int, far: bool) -> Tensor:
            def at(n: Expr) -> Expr:
                start = random.draw_integer(axis, n, length) - side(n, length) // 2
                return clamp(start + side(n, length) if far else start, 0, length)

            return random.store_per_row(at)

        self.top, self.bottom = edge("y", size[0], far=False), edge("y", size[0], far=True)
        self.left, self.right = edge("x", size[1], far=False), edge("x", size[1], far=True)

    def contains(self, n: Expr, y: Expr, x: Expr) -> Expr:
        return is_within(y, self.top.at(n), self.bottom.at(n)) & is_within(
            x, self.left.at(n), self.right.at(n)
        )

    def list_corners(self, n: Expr) -> list[Expr]:
        return [edge.at(n) for edge in (self.left, self.top, self.right, self.bottom)]

    def area(self, n: Expr) -> Expr:
        return (self.bottom.at(n) - self.top.at(n)) * (self.right.at(n) - self.left.at(n))


class Cutout(Augmentation):
    """Fills a box around a random pixel with the mean colour."""

    type: Literal["cutout"] = "cutout"
    size: int | None = Field(
        None, ge=1, description="The square's side in pixels. By default it is half the image's side."
    )
    probability: Probability = 1.0

    def find_problem(self, preprocessing: Preprocessing) -> str | None:
        if self.size and self.size > max(preprocessing.size):
            return f"of size {self.size} is larger than the images, of size {list(preprocessing.size)}"
        return super().find_problem(preprocessing)

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        def side(n: Expr, length: int) -> Expr:
            return where(random.draw_chance(n, self.probability), self.size or (length + 1) // 2, 0)

        box = RandomRectangle(random, images.size, side)
        return replace(images, changes=(*images.changes, Occlusion(box.list_corners))).with_pixel(
            lambda n, y, x, c: where(box.contains(n, y, x), images.mean(c), images.pixel(n, y, x, c))
        )


class Mixup(Augmentation):
    """Blends each sample and its label with the next in the batch, by a share from Beta(alpha, alpha)."""

    on_rows: ClassVar[bool] = True
    mixes: ClassVar[bool] = True
    type: Literal["mixup"] = "mixup"
    alpha: float = Field(0.2, ge=0.01, le=100, description="Higher values blend more evenly.")
    probability: Probability = 1.0

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        share = random.store_per_row(
            lambda n: where(random.draw_chance(n, self.probability), random.draw_beta(n, self.alpha), 0.0)
        )
        images = images.materialise()

        def pixel(n: Expr, y: Expr, x: Expr, c: Value) -> Expr:
            own = images.pixel(n, y, x, c)
            return own + (images.pixel(_find_partner(random, n), y, x, c) - own) * share.at(n)

        return _record_mix(images.with_pixel(pixel), random, share.at)


class Cutmix(Augmentation):
    """Pastes in a box from the next sample in the batch, and mixes the labels by the area pasted.

    Before it is cut off at the edge, the box covers a share of the image drawn from Beta(alpha, alpha).
    """

    mixes: ClassVar[bool] = True
    type: Literal["cutmix"] = "cutmix"
    alpha: float = Field(1.0, ge=0.01, le=100, description="Higher values keep the box nearer half the area.")
    probability: Probability = 1.0

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        side = random.store_per_row(
            lambda n: where(
                random.draw_chance(n, self.probability), sqrt(random.draw_beta(n, self.alpha)), 0.0
            )
        )
        box = RandomRectangle(
            random, images.size, lambda n, length: (side.at(n) * length + 0.5).to(DType.int32)
        )
        pasted = images.with_pixel(
            lambda n, y, x, c: images.pixel(
                where(box.contains(n, y, x), _find_partner(random, n), n), y, x, c
            )
        )
        height, width = images.size
        return _record_mix(pasted, random, lambda n: box.area(n).to(side.dtype) / (height * width))


def _find_partner(random: RandomNumbers, row: Expr) -> Expr:
    """Return the next valid row, or the first after the last. Samples are shuffled, so it is a random one."""
    following = random.batch.source_row(row) + 1
    return where(random.batch.is_valid(following), following, 0)


def _record_mix(images: Images, random: RandomNumbers, partners_share: Callable[[Expr], Expr]) -> Images:
    return replace(images, mixes=(*images.mixes, Mix(lambda n: _find_partner(random, n), partners_share)))
