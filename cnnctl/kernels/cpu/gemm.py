"""The GEMM, C = A @ B, on which every convolution except the depthwise one is built.

It uses register blocking, as BLAS libraries do. The microkernel keeps a tile of C in vector registers, a few
rows high and one *panel* of columns wide. Each step along the *depth* (the K axis) is a rank-1 update:

                 b0    b1          Load one row of B as vectors.
         a0  [  c00   c01  ]       Broadcast one element from each row of A.
         a1  [  c10   c11  ]       Add a[i] * b[j] to c[i][j], in one FMA each.
         a2  [  c20   c21  ]

A is read one element at a time, so its rows may lie anywhere. That is what makes an implicit GEMM possible.
B is read in whole vectors, so its rows must be padded to whole vectors. The padding may hold any values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import NEVER, Expr, const
from cnnctl.kernels.cpu.loops import loop_balanced_strips, loop_strips
from cnnctl.kernels.cpu.prefetch import Prefetcher
from cnnctl.kernels.cpu.strided_view import StridedView
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.language import Kernel, Pointer
from cnnctl.kernels.sizes import balance_block_size, ceil_div
from cnnctl.kernels.vectors import store_accumulators

MAX_ROWS = 16
MAX_SCATTERED_ROWS = 8  # Rows that are not evenly spaced need one address register each.
MIN_ACCUMULATORS = 10  # With fewer, the FMA units would wait for earlier results.
MIN_LOOP_DEPTH = 10  # A shorter sum is unrolled completely, and is too short to pay for prefetching.
DEPTH_UNROLL = 2


def count_tile_rows(target: Target, vectors: int, limit: int = MAX_ROWS) -> int:
    """Count the rows of C, each `vectors` wide, that fit in registers beside the values of A and B."""
    return min((target.registers - vectors - 1) // vectors, limit)


def rank_panel_widths(target: Target, columns: int, dtype: DType) -> list[int]:
    """Return the panel widths, in vectors, that are worth trying for a C with so many columns, best first.

    A width that divides the columns is best. One that leaves a single vector for the last panel is worst,
    because that panel needs one load for each FMA.
    """
    total = ceil_div(columns, target.count_lanes(dtype))
    usual = (2, 3) if target.registers < 32 else (4, 3, 2)
    widths = dict.fromkeys(min(width, total) for width in usual)
    return sorted(widths, key=lambda width: (total % width == 1, total % width != 0))


def _fma(a: Expr, b: Expr, total: Expr) -> Expr:
    return a * b + total


@dataclass(frozen=True)
class Gemm:
    """Generates C = A @ B for one panel of columns, which is at most `vectors` vectors wide.

    A matrix is given as a view of the starts of its rows.
    """

    k: Kernel
    target: Target
    dtype: DType
    vectors: int
    prefetcher: Prefetcher
    fma: Callable[[Expr, Expr, Expr], Expr] = _fma  # This is `dot_pairs` if A and B hold bfloat16 pairs.

    def multiply(
        self,
        a: StridedView,
        b: StridedView,
        c: StridedView,
        width: int,
        a_step: int = 1,
        accumulate: Expr = NEVER,
    ) -> None:
        """Compute `width` columns of C = A @ B, or of C += A @ B if `accumulate` is true at run time.

        The elements within a row of A lie `a_step` apart. The rows of B must be evenly spaced.
        """
        for microkernel in self.loop_microkernels(a, width):
            microkernel.multiply_add(microkernel.locate_rows(a), a_step, b.start, b.strides[0], b.size)
            microkernel.store(c, accumulate)

    def loop_microkernels(self, a: StridedView, width: int) -> Iterator[Microkernel]:
        """Loop down the rows of A. Yield a microkernel, with its sums set to zero, for each tile of C."""
        rows = self._choose_tile_rows(a)
        for first_row, count in loop_balanced_strips(self.k, a.size, rows):
            yield Microkernel(self, first_row, count, width, is_uniform=a.size % rows == 0)

    def _choose_tile_rows(self, a: StridedView) -> int:
        """Choose the tile's height, preferably so that no tile crosses a gap between the rows of A."""
        rows = count_tile_rows(self.target, self.vectors)
        if a.is_evenly_spaced:
            return rows
        run = a.shape[-1]
        rows = balance_block_size(run, rows)
        if run % rows == 0 and rows * self.vectors >= MIN_ACCUMULATORS:
            return rows
        return count_tile_rows(self.target, self.vectors, MAX_SCATTERED_ROWS)


class Microkernel:
    """Generates the code for one tile of C, `rows` by `width` elements, that is summed in registers.

    `is_uniform` says that all tiles of this C have the same number of rows.
    """

    def __init__(self, gemm: Gemm, first_row: Expr, rows: int, width: int, is_uniform: bool) -> None:
        self.k, self.prefetcher, self.fma = gemm.k, gemm.prefetcher, gemm.fma
        self.first_row, self.rows, self.width, self.is_uniform = first_row, rows, width, is_uniform
        self.lanes = gemm.target.count_lanes(gemm.dtype)
        self.columns = range(0, width, self.lanes)
        zero = const(0, gemm.dtype)
        self.sums = [[self.k.variable(zero, self.lanes) for _ in self.columns] for _ in range(rows)]

    def locate_rows(self, matrix: StridedView) -> list[Pointer]:
        """Return the start of each of this tile's rows in A or in C."""
        stays_in_one_run = self.is_uniform and matrix.shape[-1] % self.rows == 0
        if matrix.is_evenly_spaced or stays_in_one_run:
            # One address register and constant displacements reach all the rows.
            first = matrix.at(self.first_row)
            return [first + i * matrix.strides[-1] for i in range(self.rows)]
        return [matrix.at(self.first_row + i) for i in range(self.rows)]

    def multiply_add(self, a: Sequence[Pointer], a_step: int, b: Pointer, b_step: int, depth: int) -> None:
        """Add `a[i][d * a_step] * b[d * b_step + j]` to each sum (i, j), for every d below `depth`."""
        is_long = depth >= MIN_LOOP_DEPTH
        streams = self.prefetcher.advance(depth) if is_long else []
        for start, steps in loop_strips(self.k, depth, DEPTH_UNROLL if is_long else depth):
            for stream in streams:
                stream.prefetch(self.k, start, steps)
            for step in range(steps):
                d = start + step
                self.add_outer_product([row + d * a_step for row in a], b + d * b_step)

    def load_row(self, row_of_b: Pointer) -> list[Expr]:
        return [self.k.load(row_of_b + column, self.lanes) for column in self.columns]

    def add_outer_product(self, column_of_a: Sequence[Pointer], row_of_b: Pointer) -> None:
        k, b_vectors = self.k, self.load_row(row_of_b)
        for pointer, sums in zip(column_of_a, self.sums):
            a_element = k.load(pointer)
            for total, b_vector in zip(sums, b_vectors):
                k.set(total, self.fma(a_element, b_vector, k.get(total)))

    def store(self, c: StridedView, accumulate: Expr) -> None:
        """Write the tile to C, or add it to C if `accumulate` is true when the kernel runs."""
        accumulators = []
        for row, sums in zip(self.locate_rows(c), self.sums):
            for column, total in zip(self.columns, sums):
                accumulators.append((row + column, total, min(self.lanes, self.width - column)))
        store_accumulators(self.k, accumulators, accumulate)
