"""Layers that combine several feature maps into one."""

from __future__ import annotations

import operator
from functools import reduce
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from cnnctl.graph.concatenation import compute_joined_shape, concatenate, list_starts
from cnnctl.graph.maths import sqrt
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.base import Builder, Layer, Misfit, Name, format_shape
from cnnctl.layers.resampling import crop_or_pad
from cnnctl.spec import make_field_error

MAX_JOINED = 64


class Residual(Layer):
    """Adds the outputs of two branches that read the same input, `layers(x) + shortcut(x)`."""

    branches: ClassVar[tuple[str, ...]] = ("layers", "shortcut")
    type: Literal["residual"] = "residual"
    layers: tuple[Layer, ...] = Field(min_length=1, description="The layers of the main branch.")
    shortcut: tuple[Layer, ...] = Field(
        (),
        description="The layers of the shortcut, which must give the same shape as the main branch. By "
        "default the shortcut is the input itself.",
    )

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        main = net.chain(self.layers, x)
        shortcut = net.chain(self.shortcut, x)
        if main.shape != shortcut.shape:
            raise Misfit(
                f"its layers give {format_shape(main.shape[1:])} but its shortcut gives "
                f"{format_shape(shortcut.shape[1:])}. Make them equal, such as with a 1x1 conv in `shortcut`."
            )
        return net.graph.map(operator.add, main, shortcut)


class Join(Layer):
    """The base class of layers that read several inputs, which are listed in `from`."""

    from_: Name | tuple[Name, ...] = Field(alias="from", description="The layers or inputs to combine.")

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if not 2 <= len(self.sources) <= MAX_JOINED:
            raise make_field_error(f"{self.type} joins 2 to {MAX_JOINED} layers, as in from: [a, b].", "from")
        return self


class Add(Join):
    """Adds feature maps of the same shape, element by element."""

    type: Literal["add"] = "add"

    def build(self, net: Builder, /, *inputs: Tensor) -> Tensor:
        if len({x.shape for x in inputs}) > 1:
            raise Misfit(f"the shapes of {' and '.join(self.sources)} must be equal.")
        return net.graph.map(lambda *values: reduce(operator.add, values), *inputs)


class Multiply(Join):
    """Multiplies feature maps, element by element. An axis of size 1 is broadcast."""

    type: Literal["multiply"] = "multiply"

    def build(self, net: Builder, /, *inputs: Tensor) -> Tensor:
        sizes_by_axis = zip(*(x.shape for x in inputs))
        if any(len(set(sizes) - {1}) > 1 for sizes in sizes_by_axis):
            raise Misfit(f"the sizes of {' and '.join(self.sources)} must be equal, or 1, along each axis.")
        return net.graph.map(lambda *values: reduce(operator.mul, values), *inputs)


class Distance(Join):
    """Computes the Euclidean distance between two feature maps, `sqrt(sum((a - b + eps)^2))`.

    The sum is over all of a sample's values, so each sample gives one number.
    """

    type: Literal["distance"] = "distance"
    eps: float = Field(1e-6, ge=0, description="This small number is added to each difference.")

    def build(self, net: Builder, /, *inputs: Tensor) -> Tensor:
        if len(inputs) != 2 or inputs[0].shape != inputs[1].shape:
            raise Misfit("it needs exactly two feature maps of the same shape.")
        graph, rows = net.graph, inputs[0].shape[0]
        difference = graph.map(lambda a, b: a - b + self.eps, *inputs, dtype=graph.precision.real)
        total = graph.sum(lambda d: d * d, difference, to=(rows, 1, 1, 1))
        # The tiny constant keeps the gradient of the square root finite at zero.
        return graph.map(lambda total: sqrt(total + 1e-30), total, dtype=inputs[0].dtype)


class Concat(Join):
    """Concatenates feature maps along their channels. They must have the same height and width."""

    type: Literal["concat"] = "concat"

    def build(self, net: Builder, /, *inputs: Tensor) -> Tensor:
        if len({x.shape[:3] for x in inputs}) > 1:
            raise Misfit(f"the heights and widths of {' and '.join(self.sources)} must be equal.")
        parts = list(zip(inputs, list_starts(inputs)))

        def split_gradient(dy: Tensor) -> list[Tensor]:
            return [crop_or_pad(net.graph, dy, x.shape, (0, 0, 0, start)) for x, start in parts]

        y = net.graph.compute(compute_joined_shape(inputs), lambda *_: concatenate(inputs), inputs[0].dtype)
        net.graph.differentiate_as(inputs, [y], split_gradient)
        net.graph.concatenations[y] = inputs
        return y
