"""Layers that drop values at random while training, and do nothing otherwise."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import where
from cnnctl.graph.tensor import Tensor, flat_offset
from cnnctl.layers.base import Builder, Layer


class Dropping(Layer):
    """Zero with probability `rate`, else x / (1 - rate)."""

    rate: float = Field(0.5, ge=0, lt=1)

    def draw(self, x: Tensor, position: tuple[Expr, ...]) -> Value:
        """Which of a sample's random numbers decides on this position."""
        return flat_offset(x.shape[1:], position)

    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        def formula(row: Expr, *position: Expr) -> Expr:
            chance = net.batch.uniform(str(self.name), row, self.draw(x, position), net.graph.precision.real)
            return where(chance >= self.rate, x.at(row, *position) * (1 / (1 - self.rate)), 0)

        return net.graph.compute(x.shape, formula, x.dtype) if net.training and self.rate else x


class Dropout(Dropping):
    """Each value is zero with probability `rate`, else x / (1 - rate)."""

    type: Literal["dropout"] = "dropout"


class StochasticDepth(Dropping):
    """Each whole sample is zero with probability `rate`, else x / (1 - rate). It ends a residual branch."""

    type: Literal["stochastic_depth"] = "stochastic_depth"
    rate: float = Field(ge=0, lt=1)

    def draw(self, x: Tensor, position: tuple[Expr, ...]) -> Value:
        return 0
