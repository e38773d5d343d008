"""Activation functions. A new one needs only a formula, from which its gradient and kernels are derived."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Literal

from pydantic import Field

from cnnctl.graph import maths
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import clamp, exp, maximum, where
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.base import Builder, Layer, Learned, Role
from cnnctl.layers.initializers import Constant
from cnnctl.layers.parameters import Layout


class Activation(Layer):
    """The base class of layers that apply a function to each element."""

    @abstractmethod
    def formula(self, x: Expr) -> Expr:
        """Return the output for one element of the input."""

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        return net.graph.map(self.formula, x)


class ReLU(Activation):
    """Applies the rectified linear unit, `max(x, 0)`."""

    type: Literal["relu"] = "relu"

    def formula(self, x: Expr) -> Expr:
        return maximum(x, 0)


class ReLU6(Activation):
    """Applies a ReLU that is capped at 6, `min(max(x, 0), 6)`."""

    type: Literal["relu6"] = "relu6"

    def formula(self, x: Expr) -> Expr:
        return clamp(x, 0, 6)


class LeakyReLU(Activation):
    """Applies the leaky ReLU, which gives `x` where x is positive and `negative_slope * x` elsewhere."""

    type: Literal["leaky_relu"] = "leaky_relu"
    negative_slope: float = Field(0.01, description="Negative inputs are multiplied by this number.")

    def formula(self, x: Expr) -> Expr:
        return where(x > 0, x, self.negative_slope * x)


class GELU(Activation):
    """Applies the Gaussian error linear unit.

        y = x * (1 + erf(x / sqrt(2))) / 2

    With `approximate: tanh`, it applies this approximation instead:

        y = x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
    """

    type: Literal["gelu"] = "gelu"
    approximate: Literal["none", "tanh"] = Field(
        "none", description="Chooses the exact formula or its approximation."
    )

    def formula(self, x: Expr) -> Expr:
        if self.approximate == "tanh":
            # (1 + tanh(u)) / 2 is sigmoid(2 u).
            return x * maths.sigmoid(math.sqrt(8 / math.pi) * x * (0.044715 * x * x + 1))
        return maths.gelu(x)


class SiLU(Activation):
    """Applies the sigmoid linear unit, `x * sigmoid(x)`, which is also called swish."""

    type: Literal["silu"] = "silu"

    def formula(self, x: Expr) -> Expr:
        return x * maths.sigmoid(x)


class HardSwish(Activation):
    """Applies the hard swish, `x * min(max(x + 3, 0), 6) / 6`."""

    type: Literal["hard_swish"] = "hard_swish"

    def formula(self, x: Expr) -> Expr:
        return x * clamp(x + 3, 0, 6) * (1 / 6)


class HardSigmoid(Activation):
    """Applies the hard sigmoid, `min(max(x + 3, 0), 6) / 6`."""

    type: Literal["hard_sigmoid"] = "hard_sigmoid"

    def formula(self, x: Expr) -> Expr:
        return clamp(x + 3, 0, 6) * (1 / 6)


class Sigmoid(Activation):
    """Applies the logistic sigmoid, `1 / (1 + exp(-x))`."""

    type: Literal["sigmoid"] = "sigmoid"

    def formula(self, x: Expr) -> Expr:
        return maths.sigmoid(x)


class Tanh(Activation):
    """Applies the hyperbolic tangent, `tanh(x)`."""

    type: Literal["tanh"] = "tanh"

    def formula(self, x: Expr) -> Expr:
        return maths.tanh(x)


class StopGradient(Layer):
    """Passes its input on unchanged, and lets no gradient flow back through it."""

    type: Literal["stop_gradient"] = "stop_gradient"

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        # A plain view has no gradient rule, unlike the result of graph.reshape.
        return x.view(x.shape)


class PReLU(Learned):
    """Applies the parametric ReLU, which gives `x` where x is positive and `weight * x` elsewhere.

    The weight is learned, and starts at 0.25.
    """

    type: Literal["prelu"] = "prelu"
    per_channel: bool = Field(False, description="Learns a separate weight for each channel.")

    @property
    def roles(self) -> tuple[Role, ...]:
        return ("weight",)

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        layout = Layout.vector(x.shape[3] if self.per_channel else 1)
        weight = net.parameter(self, "weight", layout, Constant(value=0.25))
        return net.graph.map(lambda x, w: where(x > 0, x, w * x), x, weight)


class Softmax(Layer):
    """Applies the softmax over the channels, `exp(x) / sum(exp(x))`.

    Do not end a classifier with it, because the loss applies its own softmax.
    """

    type: Literal["softmax"] = "softmax"

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        graph, positions = net.graph, (*x.shape[:3], 1)
        # Subtracting the largest value keeps exp from overflowing, and does not change the result.
        largest = graph.max(lambda x: x, x, to=positions)
        total = graph.sum(lambda x, largest: exp(x - largest), x, largest, to=positions)
        return graph.map(lambda x, largest, total: exp(x - largest) / total, x, largest, total)
