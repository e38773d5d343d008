"""Reverse-mode autodiff within one formula. `compiler/autodiff.py` chains it across ops."""

from __future__ import annotations

import math
from collections.abc import Callable

from cnnctl.graph.dtypes import is_float
from cnnctl.graph.expr import Expr, apply, walk
from cnnctl.graph.maths import cos, exp, sign, sin, where

# Each rule takes the result's gradient g, the result y and the arguments, and returns each argument's
# gradient. A rule uses y where it can, because the result is often stored when the argument is not.
RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "div": lambda g, y, a, b: (g / b, -(g / b) * y),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * sign(a),),
    "max": lambda g, y, a, b: (where(y > b, g, 0), where(y > b, 0, g)),
    "min": lambda g, y, a, b: (where(y < b, g, 0), where(y < b, 0, g)),
    "sqrt": lambda g, y, a: (0.5 * g / y,),
    "exp": lambda g, y, a: (g * y,),
    "log": lambda g, y, a: (g / a,),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "sigmoid": lambda g, y, a: (g * (y - y * y),),
    "gelu": lambda g, y, a: (g * apply("gelu_derivative", a),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi) * exp(-a * a)),),
    "sin": lambda g, y, a: (g * cos(a),),
    "cos": lambda g, y, a: (-g * sin(a),),
    "select": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "cast": lambda g, y, a: (g.to(a.dtype),),
    "floor": lambda g, y, a: (None,),
    "detach": lambda g, y, a: (None,),
}


def differentiate_formula(formula: Expr, seed: Expr) -> dict[Expr, Expr]:
    """Return the gradient at each load that `formula` depends on, given the gradient `seed` of its value."""
    gradients = {formula: seed.to(formula.dtype)}
    for expr in reversed(list(walk([formula], skip=lambda e: not is_float(e.dtype)))):
        if expr not in gradients or expr.op in ("load", "const"):
            continue
        for arg, part in zip(expr.args, RULES[expr.op](gradients[expr], expr, *expr.args)):
            if part is not None and is_float(arg.dtype):
                gradients[arg] = gradients[arg] + part if arg in gradients else part
    return {expr: gradient for expr, gradient in gradients.items() if expr.op == "load"}
