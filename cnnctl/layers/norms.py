"""Normalisation layers."""

from __future__ import annotations

from typing import ClassVar, Literal

from pydantic import Field

from cnnctl.graph.builder import Graph
from cnnctl.graph.collectives import sync_moments
from cnnctl.graph.expr import Expr, const
from cnnctl.graph.maths import clamp, exp, log, maximum, sqrt, where
from cnnctl.graph.moments import compute_batch_moments, compute_moments
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.layers.base import Builder, ChannelCount, Layer, Learned, Misfit, Role
from cnnctl.layers.initializers import ONES, ZEROS, Constant
from cnnctl.layers.parameters import Layout


class Norm(Learned):
    """The base class of layers that compute `(x - mean) / sqrt(variance + eps) * weight + bias`.

    Each channel has its own weight and bias. The layers differ in the axes that the mean and variance are
    taken over.
    """

    eps: float = Field(
        1e-5, gt=0, description="This is added to the variance, to prevent a division by zero."
    )

    def declare_weight_and_bias(self, net: Builder, channels: int) -> tuple[Tensor, Tensor]:
        layout = Layout.vector(channels)
        return net.parameter(self, "weight", layout, ONES), net.parameter(self, "bias", layout, ZEROS)

    def normalise(
        self, graph: Graph, x: Tensor, moments_shape: Shape, weight: Tensor, bias: Tensor
    ) -> Tensor:
        """Normalise `x` over the axes on which `moments_shape` has size 1."""
        mean, variance = compute_moments(graph, x, moments_shape)
        inverse_std = graph.map(lambda v: 1 / sqrt(v + self.eps), variance)
        return graph.map(lambda x, m, s, w, b: (x - m) * s * w + b, x, mean, inverse_std, weight, bias)


class BatchNorm(Norm):
    """Applies batch normalisation, which normalises each channel over the batch, the height and the width.

        y = (x - mean) / sqrt(variance + eps) * weight + bias

    Training also updates a running mean and a running unbiased variance from each batch:

        running = (1 - momentum) * running + momentum * batch_statistic

    During inference, or if the layer is frozen, it normalises with these running statistics.
    """

    type: Literal["batch_norm"] = "batch_norm"
    momentum: float = Field(
        0.1, ge=0, le=1, description="The weight of the newest batch in the running statistics."
    )

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        graph = net.graph
        _, height, width, channels = x.shape
        weight, bias = self.declare_weight_and_bias(net, channels)
        running_mean = net.statistic(self, "running_mean", channels, ZEROS)
        running_var = net.statistic(self, "running_var", channels, ONES)
        mean, variance = running_mean, running_var
        if net.training and net.get_owner(self).is_trainable:
            mean, variance = compute_batch_moments(graph, x, net.batch.valid)
            mean, variance = sync_moments(graph, net.batch, mean, variance)
            count = net.batch.normalised_rows.to(mean.dtype) * (height * width)
            unbiased = variance.over(variance.shape) * (count / maximum(count - 1, 1))
            # A mean needs at least one value, and an unbiased variance at least two.
            new_mean = self._update_running(running_mean, mean.over(mean.shape), count > 0)
            new_var = self._update_running(running_var, unbiased, count > 1)
            graph.assign({running_mean: new_mean, running_var: new_var})
        scale = graph.map(lambda v, w: w / sqrt(v + self.eps), variance, weight)
        return graph.map(lambda x, m, s, b: (x - m) * s + b, x, mean, scale, bias)

    def _update_running(self, running: Tensor, batch_statistic: Expr, is_defined: Expr) -> Expr:
        """Return the new value of a running statistic. It stays as it is if the batch cannot define one."""
        old = running.over(running.shape)
        return where(is_defined, old + self.momentum * (batch_statistic - old), old)


class GroupNorm(Norm):
    """Applies group normalisation, `(x - mean) / sqrt(variance + eps) * weight + bias`.

    The channels are split into `groups` groups of neighbours. Each sample has a mean and a variance for
    each group, taken over the group's channels and all pixels.
    """

    type: Literal["group_norm"] = "group_norm"
    groups: ChannelCount = Field(description="The number of groups. It must divide the number of channels.")

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        graph = net.graph
        rows, height, width, channels = x.shape
        if channels % self.groups:
            raise Misfit(f"groups ({self.groups}) must divide the {channels} channels.")
        by_group = (self.groups, channels // self.groups)
        weight, bias = self.declare_weight_and_bias(net, channels)
        weight, bias = graph.reshape(weight, by_group), graph.reshape(bias, by_group)
        grouped = graph.reshape(x, (rows, height * width, *by_group))
        y = self.normalise(graph, grouped, (rows, 1, self.groups, 1), weight, bias)
        return graph.reshape(y, x.shape)


class LayerNorm(Norm):
    """Applies layer normalisation, `(x - mean) / sqrt(variance + eps) * weight + bias`.

    Each pixel has its own mean and variance, taken over its channels.
    """

    type: Literal["layer_norm"] = "layer_norm"

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        rows, height, width, channels = x.shape
        weight, bias = self.declare_weight_and_bias(net, channels)
        return self.normalise(net.graph, x, (rows, height, width, 1), weight, bias)


class ChannelScale(Learned):
    """The base class of layers that multiply each channel by a learned factor."""

    role: ClassVar[Role]
    default_init: ClassVar[Constant]

    @property
    def roles(self) -> tuple[Role, ...]:
        return (self.role,)

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        factor = net.parameter(self, self.role, Layout.vector(x.shape[3]), self.default_init)
        return net.graph.map(lambda x, factor: x * factor, x, factor)


class Scale(ChannelScale):
    """Multiplies each channel by a learned weight, which starts at 1."""

    role = "weight"
    default_init = ONES
    type: Literal["scale"] = "scale"


class LayerScale(ChannelScale):
    """Multiplies each channel by a learned factor, which starts at 1e-5. As in timm, it is called `gamma`."""

    role = "gamma"
    default_init = Constant(value=1e-5)
    type: Literal["layer_scale"] = "layer_scale"


class GlobalResponseNorm(Learned):
    """Applies global response normalisation, as in ConvNeXt V2.

        y = x + weight * x * g / (mean(g) + eps) + bias

    g is the Euclidean norm of a channel over a sample's pixels, and its mean is over the channels. The
    weight and the bias start at zero.
    """

    type: Literal["global_response_norm"] = "global_response_norm"
    eps: float = Field(1e-6, gt=0, description="This is added to the mean, to prevent a division by zero.")

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        graph = net.graph
        rows, _, _, channels = x.shape
        weight, bias = (net.parameter(self, role, Layout.vector(channels), ZEROS) for role in self.roles)
        squares = graph.sum(lambda x: x * x, x, to=(rows, 1, 1, channels))
        # The tiny constant keeps the gradient of the square root finite at zero.
        norm = graph.map(lambda squares: sqrt(squares + 1e-30), squares)
        total = graph.sum(lambda norm: norm, norm, to=(rows, 1, 1, 1))
        scale = graph.map(lambda g, total, w: 1 + w * g / (total / channels + self.eps), norm, total, weight)
        return graph.map(lambda x, scale, bias: x * scale + bias, x, scale, bias)


class LocalResponseNorm(Layer):
    """Applies local response normalisation, as in AlexNet.

        y = x / (k + alpha * mean(x^2))^beta

    The mean is over `size` neighbouring channels of the same pixel.
    """

    type: Literal["local_response_norm"] = "local_response_norm"
    size: int = Field(5, gt=0, le=64, description="The number of channels that the mean is taken over.")
    alpha: float = Field(1e-4, ge=0, description="Multiplies the mean of the squares.")
    beta: float = Field(0.75, ge=0, description="The exponent of the divisor.")
    k: float = Field(1.0, gt=0, description="The constant term of the divisor.")

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        graph = net.graph
        before, after = self.size // 2, (self.size - 1) // 2
        squares = graph.map(lambda x: x * x, x, dtype=graph.precision.real)
        total = _sum_channel_window(graph, squares, before, after)
        # The gradient of a sum over a window is a sum over the mirrored window.
        graph.differentiate_as([squares], [total], lambda dy: [_sum_channel_window(graph, dy, after, before)])
        alpha = self.alpha / self.size
        return graph.map(lambda x, total: x * exp(-self.beta * log(self.k + alpha * total)), x, total)


def _sum_channel_window(graph: Graph, x: Tensor, before: int, after: int) -> Tensor:
    """Sum each channel with its neighbours on both sides. Channels outside the tensor count as zero."""
    last = x.shape[3] - 1

    def sum_window(n: Expr, h: Expr, w: Expr, c: Expr) -> Expr:
        total = const(0, x.dtype)
        for offset in range(-before, after + 1):
            channel = c + offset
            total += where((channel >= 0) & (channel <= last), x.at(n, h, w, clamp(channel, 0, last)), 0)
        return total

    return graph.compute(x.shape, sum_window)
