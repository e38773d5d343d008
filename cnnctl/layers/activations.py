"""Activations. A formula is all that a new one needs: its gradient and kernels are derived."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Literal

from pydantic import Field

from cnnctl.graph import maths
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import clamp, erf, exp, maximum, where
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.base import Builder, Layer, Learned, Role
from cnnctl.layers.initializers import Constant
from cnnctl.layers.parameters import Layout


class Activation(Layer):
    """A function of each element."""

    @abstractmethod
    def formula(self, x: Expr) -> Expr: ...

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        return net.graph.map(self.formula, x)


class ReLU(Activation):
    """max(x, 0)."""

    type: Literal["relu"] = "relu"

    def formula(self, x: Expr) -> Expr:
        return maximum(x, 0)


class ReLU6(Activation):
    """min(max(x, 0), 6)."""

    type: Literal["relu6"] = "relu6"

    def formula(self, x: Expr) -> Expr:
        return clamp(x, 0, 6)


class LeakyReLU(Activation):
    """x where positive, else negative_slope * x."""

    type: Literal["leaky_relu"] = "leaky_relu"
    negative_slope: float = Field(0.01, description="The factor on negative values.")

    def formula(self, x: Expr) -> Expr:
        return where(x > 0, x, self.negative_slope * x)


class GELU(Activation):
    """x times the normal distribution function of x, or its approximation by tanh."""

    type: Literal["gelu"] = "gelu"
    approximate: Literal["none", "tanh"] = Field("none", description="Whether to use the approximation.")

    def formula(self, x: Expr) -> Expr:
        if self.approximate == "tanh":
            return 0.5 * x * (1 + maths.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


class SiLU(Activation):
    """x * sigmoid(x)."""

    type: Literal["silu"] = "silu"

    def formula(self, x: Expr) -> Expr:
        return x * maths.sigmoid(x)


class HardSwish(Activation):
    """x * min(max(x + 3, 0), 6) / 6."""

    type: Literal["hard_swish"] = "hard_swish"

    def formula(self, x: Expr) -> Expr:
        return x * clamp(x + 3, 0, 6) * (1 / 6)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    type: Literal["sigmoid"] = "sigmoid"

    def formula(self, x: Expr) -> Expr:
        return maths.sigmoid(x)


class Tanh(Activation):
    """tanh(x)."""

    type: Literal["tanh"] = "tanh"

    def formula(self, x: Expr) -> Expr:
        return maths.tanh(x)


class StopGradient(Layer):
    """x, through which no gradient flows back."""

    type: Literal["stop_gradient"] = "stop_gradient"

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        return x.view(x.shape)  # unlike graph.reshape, a bare view has no gradient rule


class PReLU(Learned):
    """x where positive, else weight * x. The weight is learned, and starts at 0.25."""

    type: Literal["prelu"] = "prelu"
    per_channel: bool = Field(False, description="A weight for each channel, instead of one for all.")

    @property
    def roles(self) -> tuple[Role, ...]:
        return ("weight",)

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        layout = Layout.vector(x.shape[3] if self.per_channel else 1)
        weight = net.parameter(self, "weight", layout, Constant(value=0.25))
        return net.graph.map(lambda x, w: where(x > 0, x, w * x), x, weight)


class Softmax(Layer):
    """exp(x), scaled to add up to 1 over the channels. A loss has its own, so no classifier ends in it."""

    type: Literal["softmax"] = "softmax"

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        graph, positions = net.graph, (*x.shape[:3], 1)
        peak = graph.max(lambda x: x, x, to=positions)
        total = graph.sum(lambda x, peak: exp(x - peak), x, peak, to=positions)
        return graph.map(lambda x, peak, total: exp(x - peak) / total, x, peak, total)
