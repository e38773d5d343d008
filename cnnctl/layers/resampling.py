"""Layers that move values without learning anything: padding, slicing and upsampling.

Each output element gathers its inputs. Each backward pass is written as a gather too, so no two threads
ever write the same element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, const
from cnnctl.graph.maths import clamp, maximum, minimum, where
from cnnctl.graph.tensor import Shape, Tensor, load_or_zero
from cnnctl.layers.base import Builder, Layer, Misfit, Name, Padding
from cnnctl.spec import make_field_error

MAX_REPEATED = 64  # `upsample_to` repeats the last row or column at most this often.
Bounds = tuple[int | None, int | None]
AxisPadding = Padding | tuple[Padding, Padding]
Taps = list[tuple[Expr, Value]]  # These are the indices that one element reads, each with its weight.


def crop_or_pad(graph: Graph, x: Tensor, shape: Shape, start: Sequence[int]) -> Tensor:
    """Take the window of `x` that begins at `start` and has this shape. Elements outside `x` are zero."""

    def read(*position: Expr) -> Expr:
        return load_or_zero(x, [index + offset for index, offset in zip(position, start)])

    y = graph.compute(shape, read, x.dtype)
    opposite = [-offset for offset in start]
    graph.differentiate_as([x], [y], lambda dy: [crop_or_pad(graph, dy, x.shape, opposite)])
    return y


class Pad(Layer):
    """Adds rows and columns of zeros around the feature map."""

    type: Literal["pad"] = "pad"
    padding: tuple[tuple[Padding, Padding], tuple[Padding, Padding]] = Field(
        description="Give one number for all sides, `[height, width]`, or `[[top, bottom], [left, right]]`."
    )

    @field_validator(
        "padding", mode="before", json_schema_input_type=Padding | tuple[AxisPadding, AxisPadding]
    )
    @classmethod
    def _expand_to_four_sides(cls, given: Any) -> Any:
        axes = given if isinstance(given, list | tuple) else (given, given)
        return [sides if isinstance(sides, list | tuple) else (sides, sides) for sides in axes]

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        rows, height, width, channels = x.shape
        (top, bottom), (left, right) = self.padding
        shape = (rows, top + height + bottom, left + width + right, channels)
        return crop_or_pad(net.graph, x, shape, (0, -top, -left, 0))


class Slice(Layer):
    """Keeps a range of the rows, the columns or the channels.

    A range is `[start, stop]`, and works like a slice in Python: `stop` is excluded, a negative number
    counts from the end, and `null` leaves that end open.
    """

    type: Literal["slice"] = "slice"
    height: Bounds = Field((None, None), description="The range of rows to keep.")
    width: Bounds = Field((None, None), description="The range of columns to keep.")
    channels: Bounds = Field((None, None), description="The range of channels to keep.")

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        shape, start = [x.shape[0]], [0]
        for axis, size in zip(("height", "width", "channels"), x.shape[1:]):
            bounds = getattr(self, axis)
            kept = range(size)[slice(*bounds)]
            if not kept or any(abs(bound or 0) > size for bound in bounds):
                raise Misfit(f"the range {axis} {list(bounds)} is empty or reaches past the size of {size}.")
            shape.append(len(kept))
            start.append(kept.start)
        return crop_or_pad(net.graph, x, tuple(shape), start)


class Upsample(Layer):
    """Enlarges the height and width by a whole factor."""

    type: Literal["upsample"] = "upsample"
    scale: int = Field(2, gt=0, le=32, description="The height and the width are multiplied by this number.")
    mode: Literal["nearest", "bilinear"] = Field("nearest", description="How new pixels are interpolated.")
    align_corners: bool = Field(
        False, description="In bilinear mode, aligns the centres of the corner pixels instead of their edges."
    )

    @model_validator(mode="after")
    def _check_alignment(self) -> Self:
        if self.align_corners and self.mode != "bilinear":
            raise make_field_error("align_corners applies only with mode: bilinear.", "align_corners")
        return self

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        for axis in (1, 2):
            if self.align_corners and x.shape[axis] > 1:
                x = _stretch_axis(net.graph, x, axis, x.shape[axis] * self.scale)
            else:
                x = _upsample_axis(net.graph, x, axis, x.shape[axis] * self.scale, self.scale, self.mode)
        return x


class UpsampleTo(Layer):
    """Enlarges a feature map as `upsample` does, and fits the result to the height and width of another.

    Rows and columns too many are cut off at the end, and for too few the last one is repeated. This undoes
    a stride that did not divide the size, without shifting the pixels.
    """

    type: Literal["upsample_to"] = "upsample_to"
    from_: Name | tuple[Name, ...] = Field(
        alias="from", description="The layer to enlarge, and then the layer or input that gives the size."
    )
    scale: int = Field(2, gt=0, le=32, description="The height and the width are multiplied by this number.")
    mode: Literal["nearest", "bilinear"] = Field("bilinear", description="How new pixels are interpolated.")

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if len(self.sources) != 2:
            raise make_field_error("upsample_to reads two layers, as in from: [small, large].", "from")
        return self

    def build(self, net: Builder, /, *inputs: Tensor) -> Tensor:
        x, reference = inputs
        for axis in (1, 2):
            if reference.shape[axis] - x.shape[axis] * self.scale > MAX_REPEATED:
                raise Misfit(
                    f"a scale of {self.scale} leaves it far smaller than {self.sources[1]}. Raise it."
                )
            x = _upsample_axis(net.graph, x, axis, reference.shape[axis], self.scale, self.mode)
        return x


def _upsample_axis(graph: Graph, x: Tensor, axis: int, new_size: int, scale: int, mode: str) -> Tensor:
    """In here, `i` is an index into the input and `o` is an index into the output."""
    size, is_nearest = x.shape[axis], mode == "nearest"
    repeated = max(new_size - size * scale, 0)  # So many more outputs repeat the last input.

    def limit(i: Expr) -> Expr:
        return minimum(i, size - 1) if repeated else i

    def compute_weight(i: Expr, o: Expr) -> Value:
        if is_nearest:
            return where(limit(o // scale).equals(i), const(1, x.dtype.widened), 0) if repeated else 1.0
        # Output o lies at (o + 0.5) / scale - 0.5 in the input. Times 2 * scale, that is a whole number.
        distance = clamp(2 * o + 1 - scale, 0, 2 * scale * (size - 1)) - 2 * scale * i
        return maximum(1 - abs(distance.to(DType.int32).to(x.dtype.widened)) * (0.5 / scale), 0)

    def list_inputs(o: Expr) -> Taps:
        if is_nearest:
            return [(limit(o // scale), 1.0)]
        left = limit(maximum(2 * o + 1 - scale, 0) // (2 * scale))
        return [(i, compute_weight(i, o)) for i in (left, left + 1)]

    def list_outputs(i: Expr) -> Taps:
        overlap = 0 if is_nearest else scale // 2
        outputs = [i * scale + offset for offset in range(-overlap, scale + max(overlap, repeated))]
        return [(o, compute_weight(i, o)) for o in outputs]

    y = _resample_axis(graph, x, axis, new_size, list_inputs)
    graph.differentiate_as([x], [y], lambda dy: [_resample_axis(graph, dy, axis, size, list_outputs)])
    return y


def _stretch_axis(graph: Graph, x: Tensor, axis: int, new_size: int) -> Tensor:
    """Interpolate linearly, with the first and the last element in place. Output o lies at o * old / new."""
    old, new = x.shape[axis] - 1, new_size - 1
    reach = -(-new // old)  # An input has a weight in the outputs that are at most this far from it.

    def compute_weight(i: Expr, o: Expr) -> Value:
        return maximum(1 - abs((o * old - i * new).to(DType.int32).to(x.dtype.widened)) * (1 / new), 0)

    def list_inputs(o: Expr) -> Taps:
        return [(i, compute_weight(i, o)) for i in (o * old // new, o * old // new + 1)]

    def list_outputs(i: Expr) -> Taps:
        outputs = [i * new // old + offset for offset in range(1 - reach, reach + 1)]
        return [(o, compute_weight(i, o)) for o in outputs]

    y = _resample_axis(graph, x, axis, new_size, list_inputs)
    graph.differentiate_as([x], [y], lambda dy: [_resample_axis(graph, dy, axis, old + 1, list_outputs)])
    return y


def _resample_axis(
    graph: Graph, x: Tensor, axis: int, size: int, list_taps: Callable[[Expr], Taps]
) -> Tensor:
    """Give one axis a new size. Each new element is the weighted sum of the taps for its index."""

    def sum_taps(*position: Expr) -> Expr:
        before, after = position[:axis], position[axis + 1 :]
        terms = [load_or_zero(x, (*before, i, *after)) * weight for i, weight in list_taps(position[axis])]
        return sum(terms[1:], terms[0])

    return graph.compute((*x.shape[:axis], size, *x.shape[axis + 1 :]), sum_taps, x.dtype)
