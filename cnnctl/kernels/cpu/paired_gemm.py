"""A GEMM that trades a third of its multiplications for additions, by Winograd's inner product (1968).

Two terms of a dot product can be *paired*, so that they need only one multiplication:

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two products belong to one row of A or to one column of B. Their sums, the *corrections*, are
computed once for each row and column. A pair therefore costs two additions and one FMA in place of two FMAs.
That pays on a core whose adders are separate from its FMA units. The microkernel pairs the first third of the
depth with the second, and multiplies the last third as usual. Two adders and two FMA units then complete
three terms in each cycle instead of two.

Adding a to b would round the smaller one away, and a gradient can be a million times smaller than a weight.
So each row of A and each column of B is first *normalised*: it is divided by its *scale*, the sum of its
magnitudes, and the result is multiplied by both scales. The error is then proportional to the product of
the two norms, no row affects another, and a row or column of zeros gives exact zeros. An infinity gives
NaN in its row or column.

A normalised row or column keeps its scale and its correction in two spare elements along the depth.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from cnnctl.graph.expr import NEVER, Expr, Value, const
from cnnctl.graph.maths import maximum
from cnnctl.kernels.cpu.gemm import MAX_ROWS, MAX_SCATTERED_ROWS, Gemm, Microkernel
from cnnctl.kernels.cpu.loops import loop_balanced_strips, loop_strips
from cnnctl.kernels.cpu.strided_view import StridedView
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.language import Kernel, Pointer, resize_vector, shuffle
from cnnctl.kernels.vectors import reduce_lanes

SPARE_ELEMENTS = 2  # The scale comes first, and then the correction.
MIN_PAIRS = 16  # A shorter sum is not paired.
COLUMN_STRIP_VECTORS = 2  # Columns are normalised in strips this wide, which stay in the L1 cache.


def count_pairs(depth: int) -> int:
    """Return the number n of pairs in a sum of `depth` terms. Term i, below n, is paired with term n + i."""
    return depth // 3 if depth // 3 >= MIN_PAIRS else 0


def count_paired_tile_rows(target: Target, vectors: int, limit: int = MAX_ROWS) -> int:
    """Count the rows of C that fit in registers beside two rows of B, two values of A and their two sums."""
    return max(1, min((target.registers - 2 * vectors - 4) // vectors, limit))


def normalize_rows(k: Kernel, rows: StridedView, depth: int, spare: Value, lanes: int) -> None:
    """Normalise rows of `depth` adjacent elements in place. Each has its spare elements at offset `spare`.

    The rows must be readable up to the end of their last vector.
    """
    pairs, zero = count_pairs(depth), const(0, rows.start.array.dtype)
    with k.routine(), k.loop(rows.size) as number:
        row = rows.at(number)
        magnitudes, products = k.variable(zero, lanes), k.variable(zero, lanes)
        for d, count in loop_strips(k, depth, lanes):
            k.set(magnitudes, k.get(magnitudes) + _keep_lanes(abs(k.load(row + d, lanes)), count))
        scale = reduce_lanes(k.get(magnitudes), operator.add)
        factor = invert_scale(scale)
        for d, count in loop_strips(k, pairs, lanes):
            first, second = (k.load(row + d + offset, lanes) * factor for offset in (0, pairs))
            k.set(products, k.get(products) + _keep_lanes(first * second, count))
        for d, count in loop_strips(k, depth, lanes):
            k.store(row + d, resize_vector(k.load(row + d, lanes) * factor, count))
        k.store(row + spare, scale)
        k.store(row + spare + 1, -reduce_lanes(k.get(products), operator.add))


def normalize_columns(k: Kernel, rows: StridedView, width: int, lanes: int) -> None:
    """Normalise the columns of evenly spaced rows in place. Two spare rows must follow the last one.

    The rows must be padded to whole vectors.
    """
    depth, stride, zero = rows.size, rows.strides[0], const(0, rows.start.array.dtype)
    pairs = count_pairs(depth)
    with k.routine():
        for offset, strip in loop_strips(k, width, COLUMN_STRIP_VECTORS * lanes):
            tops = [rows.start + offset + c for c in range(0, strip, lanes)]
            magnitudes = [k.variable(zero, lanes) for _ in tops]
            products = [k.variable(zero, lanes) for _ in tops]
            with k.loop(depth) as d:
                for top, total in zip(tops, magnitudes):
                    k.set(total, k.get(total) + abs(k.load(top + d * stride, lanes)))
            scales = [k.get(total) for total in magnitudes]
            factors = [k.get(k.variable(invert_scale(scale))) for scale in scales]
            with k.loop(pairs) as d:
                for top, factor, total in zip(tops, factors, products):
                    first, second = (_scale(k, top + (d + i) * stride, factor) for i in (0, pairs))
                    k.set(total, first * second + k.get(total))
            with k.loop(depth, start=2 * pairs) as d:
                for top, factor in zip(tops, factors):
                    _scale(k, top + d * stride, factor)
            for top, scale, total in zip(tops, scales, products):
                k.store(top + depth * stride, scale)
                k.store(top + (depth + 1) * stride, -k.get(total))


def multiply_paired(
    gemm: Gemm,
    a: StridedView,
    b: StridedView,
    c: StridedView,
    width: int,
    a_step: int = 1,
    accumulate: Expr = NEVER,
    spare: Value | None = None,
) -> None:
    """Do what `Gemm.multiply` does, for normalised operands.

    The spare elements of a row of A lie at offset `spare`. By default they follow the row, as those of B do.
    """
    limit = MAX_ROWS if a.is_evenly_spaced else MAX_SCATTERED_ROWS
    height = count_paired_tile_rows(gemm.target, gemm.vectors, limit)
    for first_row, count in loop_balanced_strips(gemm.k, a.size, height):
        tile = PairedMicrokernel(gemm, first_row, count, width, is_uniform=a.size % height == 0)
        tile.multiply_normalized(a, b, a_step, b.size * a_step if spare is None else spare)
        tile.store(c, accumulate)


class PairedMicrokernel(Microkernel):
    """Generates the code for one tile of C, from normalised operands."""

    def multiply_normalized(self, a: StridedView, b: StridedView, a_step: int, a_spare: Value) -> None:
        """Set the sums to this tile's rows of A @ B. Each row of A has its spare elements at `a_spare`."""
        rows, b_step = self.locate_rows(a), b.strides[0]
        b_spare = b.start + b.size * b_step
        self.start_from_corrections([row + a_spare + a_step for row in rows], b_spare + b_step)
        self.multiply_add(rows, a_step, b.start, b_step, b.size)
        self.restore_scales([row + a_spare for row in rows], b_spare)

    def start_from_corrections(self, of_rows: Sequence[Pointer], of_columns: Pointer) -> None:
        b_vectors = self.load_row(of_columns)
        for pointer, sums in zip(of_rows, self.sums):
            a_element = self.k.load(pointer)
            for total, b_vector in zip(sums, b_vectors):
                self.k.set(total, a_element + b_vector)

    def multiply_add(self, a: Sequence[Pointer], a_step: int, b: Pointer, b_step: int, depth: int) -> None:
        k, pairs = self.k, count_pairs(depth)
        streams = self.prefetcher.advance(depth)

        def locate(d: Expr) -> tuple[list[Pointer], Pointer]:
            return [row + d * a_step for row in a], b + d * b_step

        with k.loop(pairs) as d:
            for stream in streams:
                stream.prefetch(k, 3 * d, 3)
            self._add_pair(*locate(d), *locate(d + pairs))
            self.add_outer_product(*locate(d + 2 * pairs))
        with k.loop(depth, start=3 * pairs) as d:
            self.add_outer_product(*locate(d))

    def _add_pair(self, a0: Sequence[Pointer], b0: Pointer, a1: Sequence[Pointer], b1: Pointer) -> None:
        k, b_vectors = self.k, list(zip(self.load_row(b0), self.load_row(b1)))
        for first, second, sums in zip(a0, a1, self.sums):
            first_a, second_a = k.load(first), k.load(second)
            for total, (first_b, second_b) in zip(sums, b_vectors):
                k.set(total, (first_a + second_b) * (second_a + first_b) + k.get(total))

    def restore_scales(self, of_rows: Sequence[Pointer], of_columns: Pointer) -> None:
        b_vectors = self.load_row(of_columns)
        for pointer, sums in zip(of_rows, self.sums):
            a_element = self.k.load(pointer)
            for total, b_vector in zip(sums, b_vectors):
                self.k.set(total, self.k.get(total) * a_element * b_vector)


def invert_scale(scale: Expr) -> Expr:
    """Return 1 / scale, or a finite number for a scale of 0, whose elements are all zero anyway."""
    return 1 / maximum(scale, float(np.finfo(scale.dtype.name).tiny))


def _scale(k: Kernel, pointer: Pointer, factor: Expr) -> Expr:
    """Multiply a vector in memory by `factor`, and return its new value."""
    product = k.get(k.variable(k.load(pointer, factor.lanes) * factor))
    k.store(pointer, product)
    return product


def _keep_lanes(value: Expr, count: int) -> Expr:
    """Set all but the first `count` lanes of a vector to zero."""
    if count == value.lanes:
        return value
    zeros = resize_vector(const(0, value.dtype), value.lanes)
    return shuffle(value, zeros, [lane if lane < count else value.lanes for lane in range(value.lanes)])
