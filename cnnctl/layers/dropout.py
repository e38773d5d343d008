"""Layers that drop values at random while training, and do nothing otherwise."""

from __future__ import annotations

from typing import ClassVar, Literal

from pydantic import Field

from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import where
from cnnctl.graph.tensor import Tensor, flat_offset
from cnnctl.layers.base import Builder, Layer

RATE = "The probability of being dropped."


class Dropping(Layer):
    """Zero with probability `rate`, else x / (1 - rate)."""

    draws: ClassVar[bool] = True
    rate: float = Field(0.5, ge=0, lt=1, description=RATE)

    def draw(self, x: Tensor, position: tuple[Expr, ...]) -> Value:
        """Which of a sample's random numbers decides on this position."""
        return flat_offset(x.shape[1:], position)

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        def formula(row: Expr, *position: Expr) -> Expr:
            element = self.draw(x, position)
            chance = net.batch.uniform(net.stream(self), row, element, net.graph.precision.real)
            return where(chance >= self.rate, x.at(row, *position) * (1 / (1 - self.rate)), 0)

        return net.graph.compute(x.shape, formula, x.dtype) if net.training and self.rate else x


class Dropout(Dropping):
    """While training, each value is zero with probability `rate`, else x / (1 - rate)."""

    type: Literal["dropout"] = "dropout"


class StochasticDepth(Dropping):
    """Dropout of whole samples. Put it last in a residual's `layers`."""

    type: Literal["stochastic_depth"] = "stochastic_depth"
    rate: float = Field(ge=0, lt=1, description=RATE)

    def draw(self, x: Tensor, position: tuple[Expr, ...]) -> Value:
        return 0
