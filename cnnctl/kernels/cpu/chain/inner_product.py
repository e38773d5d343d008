"""Winograd's inner product (1968), which turns half of a GEMM's multiplications into additions.

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two terms depend on only one operand each. So they are summed once for each row of A and once for
each column of B, and two steps of the GEMM cost one FMA and two additions. AMD's cores have two vector adders
that a plain GEMM leaves idle, beside their two FMA units. If every three steps are one such pair and one
plain FMA, all four units are busy, and the three steps take the time of two.

The sum a0 + b1 would lose the digits of the smaller value, so the operands are equilibrated first:

1. Each row of B is divided by its norm, and the matching column of A is multiplied by it. The result then
   does not depend on the units of any input channel.
2. Each column of B and each row of A is divided by its norm. The result is multiplied by both norms.

Every other pair also has its first element negated in both operands. Otherwise the products a0 * a1, which
are never negative after a ReLU, would build up to a large sum. The rounding error is then about that of a
plain GEMM, relative to the norms of the row and the column.
"""

from __future__ import annotations

import operator

from cnnctl.graph.expr import Expr, const
from cnnctl.graph.maths import minimum, sqrt, where
from cnnctl.kernels.cpu.chain.matrix import Matrix
from cnnctl.kernels.cpu.loops import loop_strips
from cnnctl.kernels.language import Kernel, Pointer
from cnnctl.kernels.vectors import reduce_lanes

STEPS = 3  # These are the pair and the plain FMA.
TINY = 1e-30  # This keeps every norm above zero.

# The constants for the columns of A are a matrix with these rows. SCALES has the signed norms of step 1.
# PAIR_SCALES has the product of a pair's two scales at the pair's first column, and zeros elsewhere.
SCALES, PAIR_SCALES = 0, 1
# The terms for the rows of A, or for the columns of B, are a matrix with these rows.
NORMS, CORRECTIONS = 0, 1


def add_pair(total: Expr, a0: Expr, a1: Expr, b0: Expr, b1: Expr) -> Expr:
    return (a0 + b1) * (a1 + b0) + total


def correct_sum(k: Kernel, total: Expr, row: Matrix, columns: Matrix) -> Expr:
    """Turn a vector of the GEMM's sums into inner products, given the terms of its row and its columns."""
    correction = k.load(row.at(CORRECTIONS)) + k.load(columns.at(CORRECTIONS), total.lanes)
    return (total - correction) * (k.load(row.at(NORMS)) * k.load(columns.at(NORMS), total.lanes))


def write_scales(
    k: Kernel, b: Matrix, shape: tuple[int, int], first: Expr, scales: Matrix, lanes: int
) -> None:
    """Write the scales of the three rows of B from `first` on. Rows beyond its `shape` are padding."""
    rows, columns = shape
    norms = []
    for row in range(STEPS):
        squares = k.variable(const(0, b.start.array.dtype.widened))
        for c, width in loop_strips(k, columns, 4 * lanes):
            values = k.load(b.at(minimum(first + row, rows - 1), c), width)
            k.set(squares, k.get(squares) + reduce_lanes(values * values, operator.add))
        norms.append(sqrt(k.get(squares) + TINY))
    norms[0] = where((first % (2 * STEPS)).equals(0), -norms[0], norms[0])
    for row, norm in enumerate(norms):
        k.store(scales.at(SCALES, first + row), norm)
        k.store(scales.at(PAIR_SCALES, first + row), 0 if row else norms[0] * norms[1])


def equilibrate_columns(k: Kernel, b: Matrix, depth: int, scales: Matrix, terms: Matrix, lanes: int) -> None:
    """Equilibrate one vector of the columns of B in place, and write their terms."""
    zero = const(0, b.start.array.dtype)
    squares, pairs = k.variable(zero, lanes), k.variable(zero, lanes)
    with k.loop(depth) as row:
        values = k.load(b.at(row), lanes) * (1 / k.load(scales.at(SCALES, row)))
        k.store(b.at(row), values)
        k.set(squares, values * values + k.get(squares))
    norms = sqrt(k.get(squares) + TINY)
    with k.loop(depth, STEPS) as first:
        rows = [k.load(b.at(first + row), lanes) * (1 / norms) for row in range(STEPS)]
        for step, values in enumerate(rows):
            k.store(b.at(first + step), values)
        k.set(pairs, rows[0] * rows[1] + k.get(pairs))
    k.store(terms.at(NORMS), norms)
    k.store(terms.at(CORRECTIONS), k.get(pairs))


def equilibrate_rows(
    k: Kernel, a: Matrix, rows: Expr, depth: int, scales: Matrix, terms: Matrix, lanes: int
) -> None:
    """Equilibrate the rows of A in place, and write their terms. A vector of zeros must follow each row."""

    def load_scaled(row: Pointer, c: Expr) -> Expr:
        return k.load(row + c, lanes) * k.load(scales.at(SCALES, c), lanes)

    zero = const(0, a.start.array.dtype)
    with k.routine(), k.loop(rows) as i:
        squares, pairs = k.variable(zero, lanes), k.variable(zero, lanes)
        with k.loop(depth, lanes) as c:
            values = load_scaled(a.at(i), c)
            k.set(squares, values * values + k.get(squares))
            products = k.load(a.at(i, c), lanes) * k.load(a.at(i, c + 1), lanes)
            k.set(pairs, products * k.load(scales.at(PAIR_SCALES, c), lanes) + k.get(pairs))
        square = reduce_lanes(k.get(squares), operator.add) + TINY
        k.store(terms.at(NORMS, i), sqrt(square))
        k.store(terms.at(CORRECTIONS, i), reduce_lanes(k.get(pairs), operator.add) / square)
    with k.routine(), k.loop(rows) as i:
        factor = 1 / k.load(terms.at(NORMS, i))
        with k.loop(depth, lanes) as c:
            k.store(a.at(i, c), load_scaled(a.at(i), c) * factor)
