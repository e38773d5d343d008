"""Convolutions, transposed convolutions and dense layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from cnnctl.graph.convolution import convolve
from cnnctl.graph.ops import Geometry, Pair, Pass
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.base import (
    Builder,
    ChannelCount,
    ExtentPair,
    Layer,
    Learned,
    Misfit,
    Name,
    PaddingPair,
    Role,
    format_shape,
)
from cnnctl.layers.initializers import FAN_IN_UNIFORM
from cnnctl.layers.norms import BatchNorm
from cnnctl.layers.parameters import Layout
from cnnctl.layers.resampling import crop_or_pad
from cnnctl.spec import make_field_error


class LinearLayer(Learned):
    """The base class of layers that run as a convolution and then add a bias."""

    decays_by_default: ClassVar[bool] = True
    bias: bool | None = True
    algorithm: Name | dict[Pass, Name] | None = Field(
        None,
        description="Forces a convolution algorithm. Give one name for all three passes, or a name for each "
        "pass. By default the tuned algorithm is used, or one is chosen by a rule.",
    )

    @property
    def roles(self) -> tuple[Role, ...]:
        return ("weight",) if self.bias is False else ("weight", "bias")

    def resolve_defaults(self, next_layer: Layer | None) -> Self:
        """Leave out the bias before a batch norm, which would subtract it again."""
        if self.bias is not None:
            return self
        resolved = self.model_copy(update={"bias": not isinstance(next_layer, BatchNorm)})
        resolved._check_parameter_settings()  # type: ignore[operator]
        return resolved

    def convolve_and_add_bias(
        self, net: Builder, x: Tensor, geometry: Geometry, layout: Layout, transposed: bool = False
    ) -> Tensor:
        weight = net.parameter(self, "weight", layout, FAN_IN_UNIFORM)
        y = convolve(net.graph, x, weight, geometry, transposed)
        if not self.bias:
            return y
        bias = net.parameter(self, "bias", Layout.vector(y.shape[3]), FAN_IN_UNIFORM, layout)
        return net.graph.map(lambda y, b: y + b, y, bias)


class Dense(LinearLayer):
    """Flattens each sample and applies a fully connected layer, `y = W x + b`."""

    type: Literal["dense"] = "dense"
    units: ChannelCount | Literal["classes"] = Field(
        description="The number of outputs. `classes` stands for the data's number of classes or targets."
    )
    bias: bool = Field(True, description="Adds the bias b.")

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        rows, height, width, channels = x.shape
        features = height * width * channels
        units = net.classes if self.units == "classes" else self.units
        # A dense layer is a 1x1 convolution on an image of one pixel.
        flat = net.graph.reshape(x, (rows, 1, 1, features))
        geometry = Geometry(rows, (1, 1), features, units, (1, 1))
        return self.convolve_and_add_bias(net, flat, geometry, Layout.dense(height, width, channels, units))


class PixelDense(LinearLayer):
    """Applies a fully connected layer to the channels of each pixel.

    It computes what a 1x1 convolution does, but weight files hold its weight as a matrix, as they do for
    PyTorch's `Linear` on a channels-last feature map.
    """

    type: Literal["pixel_dense"] = "pixel_dense"
    units: ChannelCount = Field(description="The number of output channels.")
    bias: bool = Field(True, description="Adds a bias.")

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        rows, height, width, channels = x.shape
        geometry = Geometry(rows, (height, width), channels, self.units, (1, 1))
        return self.convolve_and_add_bias(net, x, geometry, Layout.dense(1, 1, channels, self.units))


class Convolution(LinearLayer):
    """The base class of the convolution and the transposed convolution."""

    channels: ChannelCount | Literal["classes"] = Field(
        description="The number of output channels. `classes` stands for the number of classes in the data."
    )
    kernel: ExtentPair = Field((3, 3), description="The height and width of each filter.")
    stride: ExtentPair = Field((1, 1), description="The distance from one window to the next.")
    dilation: ExtentPair = Field((1, 1), description="The distance between the pixels that a filter reads.")
    groups: ChannelCount = Field(
        1, description="Splits the channels into this many groups, and convolves each group separately."
    )
    bias: bool | None = Field(
        None, description="Adds a bias. The default is true, unless the next layer is a batch norm."
    )

    @property
    def total_padding(self) -> Pair:
        """The padding that keeps the height and width at stride 1, summed over both sides of each axis."""
        return self.dilation[0] * (self.kernel[0] - 1), self.dilation[1] * (self.kernel[1] - 1)

    def count_output_channels(self, net: Builder, x: Tensor) -> int:
        channels = net.classes if self.channels == "classes" else self.channels
        if x.shape[3] % self.groups or channels % self.groups:
            raise Misfit(
                f"groups ({self.groups}) must divide both the {x.shape[3]} input channels and the "
                f"{channels} output channels."
            )
        return channels

    def make_geometry(self, rows: int, size: Pair, inputs: int, outputs: int, padding: Pair) -> Geometry:
        return Geometry(
            rows, size, inputs, outputs, self.kernel, self.stride, padding, self.dilation, self.groups
        )


def compute_same_margins(
    size: Sequence[int], spans: Sequence[int], stride: Sequence[int]
) -> tuple[Pair, Pair]:
    """Return the padding of TensorFlow's SAME before an input and after it, for windows of these spans."""
    rows, columns = (max(span - 1 - (n - 1) % step, 0) for n, span, step in zip(size, spans, stride))
    return (rows // 2, columns // 2), (rows - rows // 2, columns - columns // 2)


class Conv2d(Convolution):
    """Applies a 2D convolution with `channels` filters. As in PyTorch, the filters are not flipped."""

    type: Literal["conv"] = "conv"
    padding: Literal["same", "tf_same"] | PaddingPair = Field(
        "same",
        description="The rows and columns of zeros to add on each side. `same` adds enough to keep the size "
        "at stride 1. If that is an odd number, the extra row or column goes at the end. `tf_same` is "
        "TensorFlow's `SAME`, which at a larger stride adds only what the last window needs.",
    )

    def compute_margins(self, size: Pair) -> tuple[Pair, Pair]:
        """Return the rows and columns of zeros before an input of this size, and those after it."""
        if not isinstance(self.padding, str):
            return self.padding, self.padding
        spans = [total + 1 for total in self.total_padding]
        return compute_same_margins(size, spans, self.stride if self.padding == "tf_same" else (1, 1))

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        rows, height, width, inputs = x.shape
        outputs = self.count_output_channels(net, x)
        (top, left), (bottom, right) = self.compute_margins((height, width))
        geometry = self.make_geometry(rows, (height, width), inputs, outputs, (top, left))
        # The op pads both sides equally, so an odd total needs an input with one more row or column. That
        # copy is left out if the stride never reaches the extra zeros.
        extended = replace(geometry, size=(height + bottom - top, width + right - left))
        if extended.out_size != geometry.out_size:
            x = crop_or_pad(net.graph, x, extended.input_shape, (0, 0, 0, 0))
            geometry = extended
        if min(geometry.out_size) < 1:
            window = format_shape([total + 1 for total in self.total_padding])
            raise Misfit(
                f"the {window} kernel is larger than the feature map. Add padding, or downsample less "
                "before this layer."
            )
        return self.convolve_and_add_bias(net, x, geometry, Layout.convolution(*geometry.filter_shape))


class ConvTranspose2d(Convolution):
    """Applies a 2D transposed convolution, which is the gradient of a convolution with respect to its input.

    Along each axis, an input of size n gives an output of this size:

        (n - 1) * stride + dilation * (kernel - 1) + 1 - 2 * padding + output_padding
    """

    type: Literal["conv_transpose"] = "conv_transpose"
    padding: PaddingPair = Field(
        (0, 0), description="The rows and columns to cut from each side of the output."
    )
    output_padding: PaddingPair = Field(
        (0, 0),
        description="The rows and columns to add at the end of the output. It must be less than the stride.",
    )

    @model_validator(mode="after")
    def _check_output_padding(self) -> Self:
        if any(extra >= stride for extra, stride in zip(self.output_padding, self.stride)):
            raise make_field_error("output_padding must be smaller than the stride.", "output_padding")
        return self

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        rows, height, width, inputs = x.shape
        outputs = self.count_output_channels(net, x)
        size = (self._compute_output_size(height, 0), self._compute_output_size(width, 1))
        if min(size) < 1:
            raise Misfit(f"a padding of {format_shape(self.padding)} cuts off the whole output. Lower it.")
        # The geometry describes the ordinary convolution, which goes from this layer's output to its input.
        geometry = self.make_geometry(rows, size, outputs, inputs, self.padding)
        layout = Layout.convolution(*geometry.filter_shape)
        return self.convolve_and_add_bias(net, x, geometry, layout, transposed=True)

    def _compute_output_size(self, size: int, axis: int) -> int:
        uncut = (size - 1) * self.stride[axis] + self.total_padding[axis] + 1
        return uncut - 2 * self.padding[axis] + self.output_padding[axis]
