"""The functions that a formula may use in addition to Python's operators."""

from __future__ import annotations

import math
from collections.abc import Callable

from cnnctl.graph.expr import Expr, Value, apply, node, where

__all__ = [
    "clamp", "cos", "erf", "exp", "floor", "gelu", "is_finite", "log", "maximum", "minimum", "sigmoid",
    "sign", "sin", "sqrt", "stop_gradient", "tanh", "where",
]  # fmt: skip


def maximum(x: Value, floor: Value) -> Expr:
    """A NaN in `x` passes through, and a tie gives the gradient to `floor`, so ReLU is maximum(x, 0)."""
    return apply("max", x, floor)


def minimum(x: Value, ceiling: Value) -> Expr:
    return apply("min", x, ceiling)


def clamp(x: Value, low: Value, high: Value) -> Expr:
    return minimum(maximum(x, low), high)


def sqrt(x: Expr) -> Expr:
    return apply("sqrt", x)


def exp(x: Expr) -> Expr:
    return apply("exp", x)


def log(x: Expr) -> Expr:
    return apply("log", x)


def tanh(x: Expr) -> Expr:
    return apply("tanh", x)


def erf(x: Expr) -> Expr:
    return apply("erf", x)


def sin(x: Expr) -> Expr:
    return apply("sin", x)


def cos(x: Expr) -> Expr:
    return apply("cos", x)


def floor(x: Expr) -> Expr:
    return apply("floor", x)


def sigmoid(x: Expr) -> Expr:
    return apply("sigmoid", x)


def gelu(x: Expr) -> Expr:
    return apply("gelu", x)


def sign(x: Expr) -> Expr:
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0)).to(x.dtype)


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


def stop_gradient(x: Expr) -> Expr:
    return node("detach", x.dtype, (x,))


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 * erf(x * math.sqrt(0.5)) + 0.5


# These primitives are defined by others. They exist so that a target can have a shorter formula for them.
COMPOSITES: dict[str, Callable[[Expr], Expr]] = {
    "sigmoid": lambda x: 0.5 * tanh(0.5 * x) + 0.5,  # This form cannot overflow.
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_derivative": lambda x: x * (1 / math.sqrt(2 * math.pi)) * exp(x * x * -0.5) + _normal_cdf(x),
}
