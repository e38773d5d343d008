"""Augmentations that show objects at other sizes and places, as detectors need."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from cnnctl.data.augment.base import Augmentation, Images, Probability, RandomNumbers, is_within
from cnnctl.data.augment.geometry import require_order
from cnnctl.data.signature import Signature
from cnnctl.errors import InputError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import exp, floor, maximum, where
from cnnctl.graph.tensor import Tensor
from cnnctl.tasks.targets.base import Warp

Factor = Annotated[float, Field(ge=0.1, le=10)]
Factors = Annotated[tuple[Factor, Factor], AfterValidator(require_order)]
PARTS = 4  # They are numbered from the top left, row by row.


class ScaleJitter(Augmentation):
    """Scales the image by a log-uniform factor, and keeps its proportions.

    An enlarged image is cut to a random window. A reduced one gets a random place on a black ground.
    """

    type: Literal["scale_jitter"] = "scale_jitter"
    scale: Factors = Field((0.5, 1.5), description="The least and the greatest factor on each side.")

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        step = random.store_per_row(lambda n: _draw_step(random, "scale", n, self.scale))

        def draw_start(axis: str, length: int) -> Tensor:
            return random.store_per_row(lambda n: random.uniform(axis, n) * (1 - step.at(n)) * length)

        def find_source(start: Tensor, n: Expr, at: Expr) -> Expr:
            return start.at(n) + (at.to(step.dtype) + 0.5) * step.at(n) - 0.5

        top, left = map(draw_start, "yx", images.size)
        return images.remap(
            lambda n, y, x: (find_source(top, n, y), find_source(left, n, x)), black=True, affine=True
        )


class Mosaic(Augmentation):
    """Divides the image in four at a random point, and fills each part from another sample of the batch.

    Each part shows a random window of its sample, scaled by a log-uniform factor. It is for detection.
    """

    type: Literal["mosaic"] = "mosaic"
    scale: Factors = Field((0.5, 1.5), description="The least and the greatest factor on each side.")
    probability: Probability = 1.0
    epochs: int | None = Field(
        None, ge=1, description="Applies only in so many first epochs, so that training ends on whole images."
    )

    def check(self, signature: Signature) -> None:
        super().check(signature)
        has_rows = any(rule.is_rows for rule in signature.inputs.values())
        if has_rows or not all(task.kind.follows_mosaic for task in signature.outputs.values()):
            raise InputError("data.augment: mosaic applies only to images with boxes. Remove it.")

    def apply(self, images: Images, random: RandomNumbers) -> Images:
        size, real, batch = images.size, random.graph.precision.real, random.batch

        def is_on(n: Expr) -> Expr:
            is_drawn = random.draw_chance(n, self.probability)
            if not self.epochs:
                return is_drawn
            return is_drawn & (batch.step.at() // batch.steps_per_epoch < self.epochs)

        def draw_cut(axis: str, length: int) -> Tensor:
            """Without a mosaic, the first part fills the image."""
            return random.store_per_row(
                lambda n: where(is_on(n), floor(random.draw_between(axis, n, 0.25, 0.75) * length), length)
            )

        cuts = [*map(draw_cut, "yx", size)]

        def find_span(n: Expr, part: Expr, axis: int) -> tuple[Expr, Expr]:
            is_first, cut = (part % 2 if axis else part // 2).equals(0), cuts[axis].at(n)
            return where(is_first, 0, cut), where(is_first, cut, size[axis])

        def draw_step(n: Expr, part: Expr) -> Expr:
            return where(is_on(n), _draw_step(random, "scale", n, self.scale, part), 1)

        steps = random.graph.compute((random.rows, PARTS), draw_step)

        def draw_offsets(axis: int) -> Tensor:
            def draw_offset(n: Expr, part: Expr) -> Expr:
                (start, end), step = find_span(n, part, axis), steps.at(n, part)
                spare = size[axis] - (end - start) * step
                return random.uniform(f"window.{axis}", n, part) * spare + (0.5 - start) * step - 0.5

            return random.graph.compute((random.rows, PARTS), draw_offset)

        tops, lefts = draw_offsets(0), draw_offsets(1)
        # Samples are shuffled, so the rows that follow hold random ones.
        rows = random.graph.compute(
            (random.rows, PARTS),
            lambda n, part: (batch.source_row(n) + part).to(DType.int32) % maximum(batch.valid.at(), 1),
        )

        def find_source(n: Expr, part: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr]:
            step = steps.at(n, part)
            return tops.at(n, part) + y.to(real) * step, lefts.at(n, part) + x.to(real) * step

        def find_window(n: Expr, part: Expr) -> tuple[Expr, Expr, Expr, Expr]:
            (top, bottom), (left, right) = find_span(n, part, 0), find_span(n, part, 1)
            return left, top, right, bottom

        def pixel(n: Expr, y: Expr, x: Expr, c: Value) -> Expr:
            # A later augmentation may ask beyond the edge, where an image without a mosaic has no other part.
            lower, right = (
                (at.to(real) + 0.5 >= cut.at(n)) & (cut.at(n) < length)
                for at, cut, length in zip((y, x), cuts, size)
            )
            part = where(lower, 2, 0) + where(right, 1, 0)
            y, x = find_source(n, part, y, x)
            is_shown = is_within(y, 0, size[0]) & is_within(x, 0, size[1])
            return where(is_shown, images.pixel(rows.at(n, part), y, x, c), 0.0)

        warp = Warp(find_source, parts=PARTS, row=rows.at, window=find_window)
        return replace(images, pixel=pixel, changes=(*images.changes, warp))


def _draw_step(
    random: RandomNumbers, name: str, row: Expr, scale: tuple[float, float], element: Value = 0
) -> Expr:
    """Draw the distance in the old image between two neighbouring pixels of the new one."""
    low, high = map(math.log, scale)
    return exp(-low - random.uniform(name, row, element) * (high - low))
