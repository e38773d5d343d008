"""float32 functions as polynomials, since LLVM would call the C library once per lane.

Each is good to a few units in the last place, and passes a NaN through.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import clamp, floor, where
from cnnctl.kernels.language import bitcast

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# Minimax fits of erf(x) / x on 0..3.92 and tanh(x) / x on 0..9, as quotients of polynomials in x * x.
ERF_ABOVE = [1.12837917, 0.189879626, 0.0526793223, 0.00374284298, 0.000284339229, 2.05388345e-06]
ERF_BELOW = [1.0, 0.50160938, 0.113891423, 0.0149240142, 0.00115693257, 3.81022742e-05]
TANH_ABOVE = [1.0, 0.133839801, 0.00349899588, 2.06612592e-05, 1.34198172e-08]
TANH_BELOW = [1.0, 0.467173016, 0.0258902056, 0.000329103804, 7.80472745e-07]


def _horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def exp(x: Expr) -> Expr:
    """2**n * exp(r) with r small. At the ends of the clamp, the power's bits spell zero and infinity."""
    x = clamp(x, -88.0, 89.0)
    n = floor(x * (1 / math.log(2)) + 0.5)
    r = x - n * LN2_HIGH - n * LN2_LOW
    exponent = where(n.equals(n), n, 0).to(DType.int32)
    return bitcast((exponent + 127) << 23, DType.float32) * _horner(
        r, [1 / math.factorial(i) for i in range(8)]
    )


def log(x: Expr) -> Expr:
    """With x = m * 2**n and m near 1, log(m) = 2 * atanh((m - 1) / (m + 1))."""
    bits = bitcast(x, DType.int32)
    biased = (bits + (0x3F800000 - 0x3F3504F3)) >> 23  # rounds up from a mantissa of sqrt(2)
    m, n = bitcast(bits - ((biased - 127) << 23), DType.float32), (biased - 127).to(DType.float32)
    s = (m - 1) / (m + 1)
    value = n * LN2_HIGH + (n * LN2_LOW + s * _horner(s * s, [2 / i for i in (1, 3, 5, 7, 9)]))
    special = where(x.equals(0), -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), value, special)


def _saturating(x: Expr, end: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd function that float32 cannot tell from 1 past `end`."""
    x = clamp(x, -end, end)
    return clamp(x * _horner(x * x, above) / _horner(x * x, below), -1.0, 1.0)


def tanh(x: Expr) -> Expr:
    return _saturating(x, 9.0, TANH_ABOVE, TANH_BELOW)


def erf(x: Expr) -> Expr:
    return _saturating(x, 3.92, ERF_ABOVE, ERF_BELOW)


POLYNOMIALS: dict[str, Callable[[Expr], Expr]] = {"exp": exp, "log": log, "tanh": tanh, "erf": erf}
