"""The last layer of a detector, which turns the maps of a feature pyramid into a list of scored boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from pydantic import Field, model_validator

from cnnctl.graph.builder import Graph
from cnnctl.graph.concatenation import compute_joined_shape, concatenate, list_starts
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import exp, minimum, where
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.base import Builder, Extent, Layer, Misfit, Name
from cnnctl.layers.resampling import crop_or_pad
from cnnctl.spec import make_field_error

CORNERS = 4  # Each row of the output starts with x0, y0, x1 and y1.
PRIOR_SIDE = 4  # A cell whose box map holds zeros predicts a square of so many strides.
LARGEST_LOG_SIZE = 8.0  # This keeps the exponential finite.


class Level(NamedTuple):
    """The grid of one level of the pyramid. The centre of each of its cells is called an anchor point."""

    height: int
    width: int
    stride: int
    first: int  # The level's cells are listed row by row, from this row of the output on.


@dataclass(eq=False, repr=False)
class Detections(Tensor):
    """The output of a `detect` layer. The loss needs its levels, to know where each cell lies."""

    levels: tuple[Level, ...] = ()


class Detect(Layer):
    """Ends a detector. It decodes one box for each cell of each level, and lists all of them.

    Each level gives a map with a logit for each class, and a box map with the four channels dx, dy, dw and
    dh. The cell in row i and column j of a level with the stride s predicts this box, in pixels of the input:

        centre = (j + 0.5 + dx) * s, (i + 0.5 + dy) * s
        size = 4 * s * exp(dw), 4 * s * exp(dh)

    The output is (cells, 1, 4 + classes). Each cell has its corners x0, y0, x1 and y1, and then its logits.
    """

    type: Literal["detect"] = "detect"
    from_: Name | tuple[Name, ...] = Field(
        alias="from", description="For each level in turn, its class map and then its box map."
    )
    strides: tuple[Extent, ...] = Field(
        min_length=1, max_length=8, description="For each level, the pixels of the input that one cell spans."
    )

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if len(self.sources) != 2 * len(self.strides):
            raise make_field_error(
                f"detect reads a class map and a box map for each stride, which makes "
                f"{2 * len(self.strides)} layers.",
                "from",
            )
        return self

    def build(self, net: Builder, /, *inputs: Tensor) -> Tensor:
        graph, parts, levels = net.graph, list[Tensor](), list[Level]()
        rows, classes = inputs[0].shape[0], inputs[0].shape[3]
        for logits, boxes, stride in zip(inputs[::2], inputs[1::2], self.strides):
            _, height, width, _ = logits.shape
            if logits.shape[3] != classes or boxes.shape != (rows, height, width, CORNERS):
                raise Misfit(
                    "each class map needs the same channels, and must be followed by a box map of its own "
                    f"height and width with {CORNERS} channels."
                )
            levels.append(Level(height, width, stride, sum(part.shape[1] for part in parts)))
            cells = _join(graph, [*_decode_corners(graph, boxes, stride), logits], axis=3)
            parts.append(graph.reshape(cells, (rows, height * width, 1, CORNERS + classes)))
        joined = _join(graph, parts, axis=1)
        output = Detections(joined.shape, joined.dtype, joined.name, base=joined, levels=tuple(levels))
        graph.differentiate_as([joined], [output], lambda dy: [dy])
        return output


def _decode_corners(graph: Graph, boxes: Tensor, stride: int) -> list[Tensor]:
    """Return a map of (x0, y0) and a map of (x1, y1). Pixel positions need at least float32."""
    shape, real = (*boxes.shape[:3], 2), graph.precision.real
    offsets, log_sizes = (crop_or_pad(graph, boxes, shape, (0, 0, 0, first)) for first in (0, 2))

    def record_corner(sign: int) -> Tensor:
        def compute(n: Expr, i: Expr, j: Expr, axis: Expr) -> Expr:
            cell = where(axis < 1, j.to(DType.int32), i.to(DType.int32)).to(real)
            size = exp(minimum(log_sizes.at(n, i, j, axis), LARGEST_LOG_SIZE))
            return (cell + 0.5 + offsets.at(n, i, j, axis) + sign * PRIOR_SIDE / 2 * size) * stride

        return graph.compute(shape, compute, real)

    return [record_corner(-1), record_corner(1)]


def _join(graph: Graph, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate along an axis. The result has the type of the first part."""

    def split_gradient(dy: Tensor) -> list[Tensor]:
        origins = ([start if each == axis else 0 for each in range(4)] for start in list_starts(parts, axis))
        pieces = (crop_or_pad(graph, dy, part.shape, origin) for part, origin in zip(parts, origins))
        return [graph.map(lambda same: same, piece, dtype=part.dtype) for piece, part in zip(pieces, parts)]

    shape = compute_joined_shape(parts, axis)
    joined = graph.compute(shape, lambda *_: concatenate(parts, axis), parts[0].dtype)
    graph.differentiate_as(parts, [joined], split_gradient)
    return joined
