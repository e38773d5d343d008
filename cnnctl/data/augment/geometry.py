"""Augmentations that move pixels: each maps a place in its output to a place in its input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from cnnctl.data.augment.base import Augmentation, Images, Probability, RandomNumbers
from cnnctl.data.preprocessing import Preprocessing
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import cos, exp, minimum, sin, sqrt, where
from cnnctl.graph.tensor import Tensor
from cnnctl.spec import make_field_error


def require_order(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("expected [lowest, highest]")
    return pair


Share = Annotated[float, Field(gt=0, le=1)]
Ratio = Annotated[float, Field(ge=0.01, le=100)]


class Crop(Augmentation):
    """Pads with black and crops back to size: a shift of up to `padding` pixels along each axis."""

    type: Literal["crop"] = "crop"
    padding: int = Field(4, ge=1, description="The largest shift, in pixels.")

    def find_problem(self, preprocessing: Preprocessing) -> str | None:
        if self.padding >= min(preprocessing.size):
            return f"with padding {self.padding} could shift images of size {list(preprocessing.size)} away"
        return None

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        def shift(axis: str) -> Tensor:
            return random.store_per_row(
                lambda n: random.draw_integer(axis, n, 2 * self.padding + 1) - self.padding
            )

        down, right = shift("y"), shift("x")
        return images.remap(lambda n, y, x: (y + down.at(n), x + right.at(n)), black=True, affine=True)


class Flip(Augmentation):
    """Mirrors the image."""

    type: Literal["flip"] = "flip"
    direction: Literal["horizontal", "vertical"] = Field(
        "horizontal", description="horizontal swaps left and right; vertical, top and bottom."
    )
    probability: Probability = 0.5
    alternate: bool = Field(
        False,
        description="Mirrors a random half of the images in the first epoch, and from then on those that "
        "the epoch before did not mirror (Jordan, 2024). Any two epochs in a row then show both sides.",
    )

    @model_validator(mode="after")
    def _check_probability(self) -> Self:
        if self.alternate and self.probability != 0.5:
            raise make_field_error("alternate always mirrors half of the images. Remove this.", "probability")
        return self

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        def is_flipped(n: Expr) -> Expr:
            if self.alternate:
                return random.batch.alternate(random.stream, n)
            return random.draw_chance(n, self.probability)

        flips = random.store_per_row(lambda n: where(is_flipped(n), 1, 0))
        height, width = images.size

        def mirror(n: Expr, at: Expr, length: int) -> Expr:
            return where(flips.at(n) > 0, length - 1 - at, at)

        if self.direction == "vertical":
            return images.remap(lambda n, y, x: (mirror(n, y, height), x), affine=True)
        return images.remap(lambda n, y, x: (y, mirror(n, x, width)), affine=True)


class Rotate(Augmentation):
    """Turns the image about its centre by up to `degrees` either way. Uncovered corners are black."""

    type: Literal["rotate"] = "rotate"
    degrees: float = Field(15, gt=0, le=180, description="The largest angle, either way.")

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        most = math.radians(self.degrees)
        cosine = random.store_per_row(lambda n: cos(random.draw_between("angle", n, -most, most)))
        sine = random.store_per_row(lambda n: sin(random.draw_between("angle", n, -most, most)))
        middle_y, middle_x = ((length - 1) / 2 for length in images.size)

        def turn(n: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr]:
            v, u = y.to(sine.dtype) - middle_y, x.to(sine.dtype) - middle_x
            y = middle_y + v * cosine.at(n) + u * sine.at(n)
            x = middle_x + u * cosine.at(n) - v * sine.at(n)
            return y, x

        return images.remap(turn, black=True, affine=True)


class RandomResizedCrop(Augmentation):
    """Enlarges a random window to the full size.

    The window has a uniform share `scale` of the area, and a log-uniform `ratio` of width to height,
    relative to the image's own. A side that would not fit is cut to the image's.
    """

    type: Literal["random_resized_crop"] = "random_resized_crop"
    scale: Annotated[tuple[Share, Share], AfterValidator(require_order)] = Field(
        (0.08, 1.0), description="The window's least and greatest share of the area."
    )
    ratio: Annotated[tuple[Ratio, Ratio], AfterValidator(require_order)] = Field(
        (3 / 4, 4 / 3),
        description="Its least and greatest ratio of width to height, relative to the image's.",
    )

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        def window(axis: str, length: int, sign: int) -> Callable[[Expr, Expr], Expr]:
            def share(n: Expr) -> Expr:
                ratio = exp(sign * random.draw_between("ratio", n, *map(math.log, self.ratio)))
                return minimum(sqrt(random.draw_between("scale", n, *self.scale) * ratio), 1)

            step = random.store_per_row(share)
            start = random.store_per_row(lambda n: random.uniform(axis, n) * (1 - step.at(n)) * length)
            return lambda n, at: start.at(n) + (at.to(step.dtype) + 0.5) * step.at(n) - 0.5

        rows, columns = window("y", images.size[0], -1), window("x", images.size[1], 1)
        return images.remap(lambda n, y, x: (rows(n, y), columns(n, x)), affine=True)
