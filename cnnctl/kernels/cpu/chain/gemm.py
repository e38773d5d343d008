"""The GEMM of a chain. A is one block of pixels in scratch memory, and B is the packed filters.

for each panel of B:
    for each group of rows:
        for each slice of the depth:
            for each tile of rows: run the microkernel
        run the epilogue, while the group's sums are in the L1 cache
"""

from __future__ import annotations

from collections.abc import Sequence

from cnnctl.graph.expr import Expr, const
from cnnctl.graph.maths import minimum
from cnnctl.kernels.cpu.chain import inner_product
from cnnctl.kernels.cpu.chain.epilogue import Epilogue
from cnnctl.kernels.cpu.chain.matrix import Matrix, Pixels
from cnnctl.kernels.cpu.chain.packing import PackedWeights
from cnnctl.kernels.cpu.prefetch import PrefetchStream
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Pointer
from cnnctl.kernels.sizes import ceil_div, round_up
from cnnctl.kernels.vectors import store_accumulators

TILES_PER_GROUP = 4
MIN_PREFETCHED_BYTES = 32 << 10  # Smaller filters stay in the cache from one block to the next.


class BlockGemm:
    """Multiplies one block of pixels by a convolution's filters. The caller fills `a` and calls `prepare`."""

    def __init__(self, args: Arguments, weights: PackedWeights, pixels: Pixels) -> None:
        self.args, self.k, self.weights, self.pixels = args, args.kernel, weights, pixels
        self.plan, self.dtype = plan, dtype = weights.plan, weights.packed.dtype
        self.tiles = ceil_div(pixels.limit, plan.rows)
        rows = self.tiles * plan.rows  # The last tile may reach past the block, and sums garbage there.
        # An odd number of vectors spreads the rows over the cache's sets.
        stride = (ceil_div(plan.padded_depth, plan.lanes) + 1 | 1) * plan.lanes
        self.a = Matrix.allocate(self.k, dtype, rows, stride)
        self.terms = Matrix.allocate(self.k, dtype, 2, rows)
        # A slice is used for all rows before the next one is, so that it is fetched only once.
        self.group_rows = rows if plan.slices > 1 else min(rows, TILES_PER_GROUP * plan.rows)
        self.sums = Matrix.allocate(self.k, dtype, self.group_rows, plan.panel_width)

    def prepare(self) -> None:
        """Pad the rows of A with zeros, and equilibrate them if the microkernel needs that."""
        k, plan, length = self.k, self.plan, self.pixels.length
        end = round_up(plan.padded_depth, plan.lanes) + 1 if plan.is_paired else plan.padded_depth
        if end > plan.depth:
            with k.loop(length) as row:
                for c in range(plan.depth, end, plan.lanes):
                    k.store(self.a.at(row, c), 0, plan.lanes)
        if plan.is_paired:
            scales = self.weights.view_scales(self.args)
            inner_product.equilibrate_rows(
                k, self.a, length, plan.padded_depth, scales, self.terms, plan.lanes
            )

    def multiply_panel(self, epilogue: Epilogue, upcoming: Sequence[PrefetchStream] = ()) -> None:
        """Compute the epilogue's panel of C, and pass it through the epilogue.

        Each `upcoming` stream is prefetched meanwhile. Its rate is for the whole panel.
        """
        k, plan = self.k, self.plan
        panel = self.weights.view_panel(self.args, epilogue.first_channel)
        with k.loop(self.pixels.length, self.group_rows) as first:
            rows = minimum(self.pixels.length - first, self.group_rows)
            with k.routine(), k.loop(plan.slices) as part, k.loop(rows, plan.rows) as row:
                with k.when(part.equals(plan.slices - 1)):
                    epilogue.prefetch(first + row, plan.rows)
                a = Matrix(self.a.at(first + row, part * plan.slice_depth), self.a.stride)
                b = Matrix(panel.at(part * plan.slice_depth), panel.stride)
                streams = self._pace_prefetches(b, upcoming, part, (first + row) // plan.rows)
                self._run_microkernel(a, b, self.sums.at(row), epilogue.width, part > 0, streams)
            epilogue.run(first, rows, lambda i, c: self._read_result(first, i, epilogue.first_channel, c))

    def _pace_prefetches(
        self, b: Matrix, upcoming: Sequence[PrefetchStream], part: Expr, tile: Expr
    ) -> list[PrefetchStream]:
        """Return one microkernel's share of what is to be prefetched, with rates for each iteration."""
        plan, streams = self.plan, []
        iterations = plan.slice_depth // plan.steps
        if self.weights.packed.nbytes >= MIN_PREFETCHED_BYTES:
            rate = ceil_div(plan.steps * plan.panel_width, self.tiles)
            streams.append(PrefetchStream(b.at(plan.slice_depth) + tile * iterations * rate, rate))
        for start, size in upcoming:
            rate = ceil_div(size, plan.slices * self.tiles * iterations)
            streams.append(PrefetchStream(start + (part * self.tiles + tile) * iterations * rate, rate))
        return streams

    def _run_microkernel(
        self, a: Matrix, b: Matrix, c: Pointer, width: int, accumulate: Expr, streams: list[PrefetchStream]
    ) -> None:
        """Sum one tile of C in registers, over one slice of the depth."""
        k, plan = self.k, self.plan
        columns = range(0, width, plan.lanes)
        sums = [[k.variable(const(0, self.dtype), plan.lanes) for _ in columns] for _ in range(plan.rows)]
        with k.loop(plan.slice_depth // plan.steps) as iteration:
            for stream in streams:
                stream.prefetch(k, iteration, 1)
            first = iteration * plan.steps
            for steps in [(0, 1), (2,)] if plan.is_paired else [(step,) for step in range(plan.steps)]:
                b_rows = [[k.load(b.at(first + s, j), plan.lanes) for s in steps] for j in columns]
                for i, row in enumerate(sums):
                    a_values = [k.load(a.at(i, first + s)) for s in steps]
                    for total, b_values in zip(row, b_rows):
                        k.set(total, _add_products(k.get(total), a_values, b_values))
        results = [
            (c + i * plan.panel_width + j, total, plan.lanes)
            for i, row in enumerate(sums)
            for j, total in zip(columns, row)
        ]
        store_accumulators(k, results, accumulate)

    def _read_result(self, first_row: Expr, row: Expr, first_column: Expr, column: int) -> Expr:
        total = self.k.load(self.sums.at(row, column), self.plan.lanes)
        if not self.plan.is_paired:
            return total
        columns = self.weights.view_terms(self.args).from_column(first_column + column)
        return inner_product.correct_sum(self.k, total, self.terms.from_column(first_row + row), columns)


def _add_products(total: Expr, a: list[Expr], b: list[Expr]) -> Expr:
    return a[0] * b[0] + total if len(a) == 1 else inner_product.add_pair(total, *a, *b)
