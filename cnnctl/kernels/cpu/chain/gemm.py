"""The GEMM of a chain. A is one block of pixels in scratch memory, and B is the packed filters.

for each panel of B:
    for each group of rows:
        for each slice of the depth:
            for each tile of rows: run the microkernel
        run the epilogue, while the group's sums are in the L1 cache
"""

from __future__ import annotations

from collections.abc import Sequence

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.maths import minimum
from cnnctl.kernels.cpu.chain.epilogue import Epilogue
from cnnctl.kernels.cpu.chain.matrix import Matrix, Pixels
from cnnctl.kernels.cpu.chain.packing import PackedWeights
from cnnctl.kernels.cpu.gemm import Gemm, Microkernel
from cnnctl.kernels.cpu.paired_gemm import PairedMicrokernel, normalize_rows
from cnnctl.kernels.cpu.prefetch import Prefetcher, PrefetchStream
from cnnctl.kernels.cpu.strided_view import StridedView, view_rows
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.sizes import ceil_div

TILES_PER_GROUP = 4
MIN_PREFETCHED_BYTES = 32 << 10  # Smaller filters stay in the cache from one block to the next.


class _TilePrefetches(Prefetcher):
    """One microkernel's share of what is to be prefetched. The loops around it determine that."""

    def __init__(self, streams: list[PrefetchStream]) -> None:
        self.streams = streams

    def advance(self, steps: int) -> list[PrefetchStream]:
        return self.streams


class BlockGemm:
    """Multiplies one block of pixels by a convolution's filters. The caller fills `a` and calls `prepare`."""

    def __init__(self, args: Arguments, weights: PackedWeights, pixels: Pixels) -> None:
        self.args, self.k, self.weights, self.pixels = args, args.kernel, weights, pixels
        self.plan, self.dtype = plan, dtype = weights.plan, weights.packed.dtype
        self.tiles = ceil_div(pixels.limit, plan.rows)
        rows = self.tiles * plan.rows  # The last tile may reach past the block, and sums garbage there.
        # An odd number of vectors spreads the rows over the cache's sets.
        stride = (ceil_div(plan.slices * plan.slice_rows, plan.lanes) + 1 | 1) * plan.lanes
        self.a = Matrix.allocate(self.k, dtype, rows, stride)
        # A slice is used for all rows before the next one is, so that it is fetched only once.
        self.group_rows = rows if plan.slices > 1 else min(rows, TILES_PER_GROUP * plan.rows)
        self.sums = Matrix.allocate(self.k, dtype, self.group_rows, plan.panel_width)

    def prepare(self) -> None:
        """Pad the rows of A with zeros, and normalise them if the microkernel needs that."""
        k, plan, length = self.k, self.plan, self.pixels.length
        if plan.padded_depth > plan.depth:
            with k.loop(length) as row:
                for c in range(plan.depth, plan.padded_depth, plan.lanes):
                    k.store(self.a.at(row, c), 0, plan.lanes)
        if plan.is_paired:
            with k.loop(length, plan.rows) as row, k.loop(plan.slices) as part:
                tile = self._view_tile(row, part)
                normalize_rows(k, tile, plan.slice_depth, plan.locate_spare(part), plan.lanes)

    def multiply_panel(self, epilogue: Epilogue, upcoming: Sequence[PrefetchStream] = ()) -> None:
        """Compute the epilogue's panel of C, and pass it through the epilogue.

        Each `upcoming` stream is prefetched meanwhile. Its rate is for the whole panel.
        """
        k, plan = self.k, self.plan
        with k.loop(self.pixels.length, self.group_rows) as first:
            rows = minimum(self.pixels.length - first, self.group_rows)
            with k.routine(), k.loop(plan.slices) as part, k.loop(rows, plan.rows) as row:
                with k.when(part.equals(plan.slices - 1)):
                    epilogue.prefetch(first + row, plan.rows)
                b = self.weights.view_slice(self.args, epilogue.first_channel, part)
                prefetches = self._pace_prefetches(b, upcoming, part, (first + row) // plan.rows)
                gemm = Gemm(k, plan.target, self.dtype, plan.vectors, prefetches)
                self._multiply_tile(gemm, self._view_tile(first + row, part), b, row, epilogue.width, part)
            epilogue.run(first, rows, lambda i, c: k.load(self.sums.at(i, c), plan.lanes))

    def _view_tile(self, first_row: Expr, part: Expr) -> StridedView:
        return view_rows(self.a.at(first_row, part * self.plan.slice_depth), self.plan.rows, self.a.stride)

    def _pace_prefetches(
        self, b: StridedView, upcoming: Sequence[PrefetchStream], part: Expr, tile: Expr
    ) -> _TilePrefetches:
        """Spread the next slice of B over this slice's tiles, and each upcoming stream over the panel."""
        plan, streams = self.plan, []
        if self.weights.packed.nbytes >= MIN_PREFETCHED_BYTES:
            next_slice = b.start + plan.slice_rows * plan.panel_width
            rate = ceil_div(plan.slice_rows * plan.panel_width, self.tiles * b.size)
            streams.append(PrefetchStream(next_slice + tile * b.size * rate, rate))
        for start, size in upcoming:
            rate = ceil_div(size, plan.slices * self.tiles * b.size)
            streams.append(PrefetchStream(start + (part * self.tiles + tile) * b.size * rate, rate))
        return _TilePrefetches(streams)

    def _multiply_tile(
        self, gemm: Gemm, a: StridedView, b: StridedView, row: Expr, width: int, part: Expr
    ) -> None:
        """Sum one tile of C over one slice of the depth, and add it to the sums from `row` on."""
        plan = self.plan
        shape = (as_index(0), plan.rows, ceil_div(width, plan.lanes) * plan.lanes)
        if plan.is_paired:
            tile: Microkernel = (paired := PairedMicrokernel(gemm, *shape, is_uniform=True))
            paired.multiply_normalized(a, b, 1, plan.locate_spare(part))
        else:
            tile = Microkernel(gemm, *shape, is_uniform=True)
            tile.multiply_add(tile.locate_rows(a), 1, b.start, plan.panel_width, b.size)
        tile.store(view_rows(self.sums.at(row), plan.rows, plan.panel_width), accumulate=part > 0)
