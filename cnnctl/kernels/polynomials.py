"""Vectorised float32 versions of exp, log, tanh, erf and the activations that are made of them.

LLVM would call the C library once for each lane. These return NaN for NaN, and the first four are accurate to
a few units in the last place. The sigmoid has a relative error of up to 5e-6, where it is tiny. GELU's factor
of x, and its derivative, have an absolute error of up to 3e-7.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import clamp, maximum, where
from cnnctl.kernels.language import bitcast

# ln 2 is split in two. The first part has so few bits that its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
# These are minimax fits of erf(x) / x up to 3.92 and of tanh(x) / x up to 9. Each is a quotient of two
# polynomials in x * x, whose coefficients start with the constant term.
ERF_NUMERATOR = [1.12837917, 0.189879626, 0.0526793223, 0.00374284298, 0.000284339229, 2.05388345e-06]
ERF_DENOMINATOR = [1.0, 0.50160938, 0.113891423, 0.0149240142, 0.00115693257, 3.81022742e-05]
TANH_NUMERATOR = [1.0, 0.133839801, 0.00349899588, 2.06612592e-05, 1.34198172e-08]
TANH_DENOMINATOR = [1.0, 0.467173016, 0.0258902056, 0.000329103804, 7.80472745e-07]
# These are such fits of (f(x) - 1/2) / x, for the normal distribution function and for GELU's derivative.
# Each denominator ends in 1, which saves a multiplication.
NORMAL_CDF_END, GELU_DERIVATIVE_END = 5.3, 5.8
NORMAL_CDF_NUMERATOR = [752954.969, 98277.8227, 10757.015, 644.784644, 11.8242952]
NORMAL_CDF_DENOMINATOR = [1887380.36, 560895.538, 73287.2043, 5404.54821, 231.27237, 1.0]
GELU_DERIVATIVE_NUMERATOR = [89124.6048, -3462.28119, 1589.54098, 2.14668925, 4.0163279, 0.021550568]
GELU_DERIVATIVE_DENOMINATOR = [111701.015, 32895.2674, 4577.52748, 393.526333, 21.4506127, 1.0]
# This is a minimax fit of 2**r as (r * r + b * r + c) / (r * r - b * r + c), for r between -1/2 and 1/2.
EXP2_LINEAR, EXP2_CONSTANT = 8.67783999, 25.03911
# These describe the bits of a float32.
MANTISSA_BITS, EXPONENT_BIAS = 23, 127
BITS_OF_ONE, BITS_OF_SQRT_HALF = 0x3F800000, 0x3F3504F3


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def _round_to_power_of_two(exponent: Expr) -> tuple[Expr, Expr]:
    """Return the integer n that is nearest to `exponent`, and 2**n. It is 0 at n = -127 and infinite at 128.

    Adding a large number rounds off the fraction, and leaves the biased exponent in the lowest bits.
    """
    offset = 1.5 * 2**MANTISSA_BITS + EXPONENT_BIAS
    total = exponent + offset
    return total - offset, bitcast(bitcast(total, DType.int32) << MANTISSA_BITS, DType.float32)


def exp(x: Expr) -> Expr:
    """Compute exp(x) = 2**n * exp(r), where x = n * ln 2 + r, with a Taylor series for the small r."""
    x = clamp(x, -88.0, 89.0)
    n, power_of_two = _round_to_power_of_two(x * (1 / math.log(2)))
    r = n * -LN2_LOW + (n * -LN2_HIGH + x)
    return power_of_two * _evaluate_polynomial(r, [1 / math.factorial(i) for i in range(8)])


def sigmoid(x: Expr) -> Expr:
    """Compute 1 / (1 + exp(-x)). With exp(-x) = 2**n * p / q, that is q / (q + 2**n * p): one division."""
    exponent = clamp(x, -89.0, 88.0) * (-1 / math.log(2))
    n, power_of_two = _round_to_power_of_two(exponent)
    r = exponent - n
    even = r * r + EXP2_CONSTANT
    p, q = r * EXP2_LINEAR + even, r * -EXP2_LINEAR + even
    return q / (power_of_two * p + q)


def log(x: Expr) -> Expr:
    """Compute log(x) = n * ln 2 + log(m), where x = m * 2**n and m lies between sqrt(1/2) and sqrt(2).

    With s = (m - 1) / (m + 1), log(m) = 2 * (s + s**3 / 3 + s**5 / 5 + ...).
    """
    bits = bitcast(x, DType.int32)
    # The addition carries into the exponent if the mantissa is at least sqrt(2).
    exponent = ((bits + (BITS_OF_ONE - BITS_OF_SQRT_HALF)) >> MANTISSA_BITS) - EXPONENT_BIAS
    m, n = bitcast(bits - (exponent << MANTISSA_BITS), DType.float32), exponent.to(DType.float32)
    s = (m - 1) / (m + 1)
    value = n * LN2_HIGH + (n * LN2_LOW + s * _evaluate_polynomial(s * s, [2 / i for i in (1, 3, 5, 7, 9)]))
    special = where(x.equals(0), -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), value, special)


def _evaluate_rational(x: Expr, end: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """Compute x * P(x * x) / Q(x * x), for an odd function that is constant in float32 beyond `end`."""
    x = clamp(x, -end, end)
    return x * (_evaluate_polynomial(x * x, numerator) / _evaluate_polynomial(x * x, denominator))


def tanh(x: Expr) -> Expr:
    return clamp(_evaluate_rational(x, 9.0, TANH_NUMERATOR, TANH_DENOMINATOR), -1.0, 1.0)


def erf(x: Expr) -> Expr:
    return clamp(_evaluate_rational(x, 3.92, ERF_NUMERATOR, ERF_DENOMINATOR), -1.0, 1.0)


def gelu(x: Expr) -> Expr:
    cdf = _evaluate_rational(x, NORMAL_CDF_END, NORMAL_CDF_NUMERATOR, NORMAL_CDF_DENOMINATOR) + 0.5
    return maximum(x, -NORMAL_CDF_END) * cdf  # A very negative x must not magnify the error of the fit.


def gelu_derivative(x: Expr) -> Expr:
    return (
        _evaluate_rational(x, GELU_DERIVATIVE_END, GELU_DERIVATIVE_NUMERATOR, GELU_DERIVATIVE_DENOMINATOR)
        + 0.5
    )


POLYNOMIALS: dict[str, Callable[[Expr], Expr]] = {
    each.__name__: each for each in (exp, log, tanh, erf, sigmoid, gelu, gelu_derivative)
}
