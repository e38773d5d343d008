"""bfloat16 on a CPU, in integer and float32 arithmetic. A bfloat16 is the upper half of a float32's bits.

AVX-512 BF16 multiplies *pairs*: two bfloat16 numbers in one 32-bit word, the first in its lower half. A pair
has the type float32 in a kernel, so that the code which moves and packs float32 numbers serves pairs too.
Ordinary arithmetic must never be applied to it.

The LLVM printer uses the processor's instructions where there are any, and else the emulations in this file.
"""

from __future__ import annotations

from collections.abc import Callable

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, node, where
from cnnctl.kernels.language import bitcast

UPPER_HALF = 0xFFFF0000
QUIET_BIT = 0x00400000


def make_pair(first: Expr, second: Expr) -> Expr:
    """Round two float32 numbers to bfloat16, and put them in one word."""
    return node("make_pair", DType.float32, (first, second))


def dot_pairs(a: Expr, b: Expr, total: Expr) -> Expr:
    """Return total + a[1] * b[1] + a[0] * b[0] in float32, for the pairs `a` and `b`."""
    return node("dot_pairs", DType.float32, (a, b, total))


def round_to_bits(value: Expr) -> Expr:
    """Round a float32 to the nearest bfloat16, with ties to even, and return its 16 bits as a uint32.

    A NaN is not rounded, because the carry could turn it into an infinity or a zero.
    """
    bits = bitcast(value, DType.uint32)
    return where(value.equals(value), bits + 0x7FFF + ((bits >> 16) & 1), bits | QUIET_BIT) >> 16


def _emulate_make_pair(first: Expr, second: Expr) -> Expr:
    return bitcast(round_to_bits(first) | (round_to_bits(second) << 16), DType.float32)


def _emulate_dot_pairs(a: Expr, b: Expr, total: Expr) -> Expr:
    """Follow Intel's definition of `vdpbf16ps`, which adds the upper product first and rounds each sum."""
    (a_first, a_second), (b_first, b_second) = split_pair(a), split_pair(b)
    return (total + a_second * b_second) + a_first * b_first


def split_pair(pair: Expr) -> tuple[Expr, Expr]:
    """Return the two numbers of a pair, each as a float32."""
    bits = bitcast(pair, DType.uint32)
    return bitcast(bits << 16, DType.float32), bitcast(bits & UPPER_HALF, DType.float32)


EMULATIONS: dict[str, Callable[..., Expr]] = {
    "make_pair": _emulate_make_pair,
    "dot_pairs": _emulate_dot_pairs,
}
