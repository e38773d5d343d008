"""Winograd convolution, which needs fewer multiplications than a direct one.

For a window d of the source and a filter g, a whole tile of results is

    Y = A^T [(G g G^T) * (B^T d B)] A

where * multiplies element by element. A 4x4 tile of a 3x3 convolution then takes 36 products instead of 144.
With the sum over source channels, each of those 36 products becomes a GEMM. So a block takes three steps:
transform its windows, run a batch of GEMMs, and transform the sums back. `winograd_matrices` derives A, G and
B.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.ops import Pair
from cnnctl.graph.tensor import flat_offset
from cnnctl.kernels.cpu.conv.feature_map_pass import FeatureMapPass
from cnnctl.kernels.cpu.conv.filter_gradient_pass import FilterGradientPass
from cnnctl.kernels.cpu.conv.packing import PackedFilters
from cnnctl.kernels.cpu.conv.scratch_tile import ScratchTile, pad_stride
from cnnctl.kernels.cpu.conv.template import Block, ConvTemplate
from cnnctl.kernels.cpu.conv.winograd_matrices import build_matrices, count_products
from cnnctl.kernels.cpu.conv.winograd_transforms import TileTransform, TileView
from cnnctl.kernels.cpu.gemm import Gemm, count_tile_rows
from cnnctl.kernels.cpu.loops import loop_nest, loop_strips
from cnnctl.kernels.cpu.paired_gemm import SPARE_ELEMENTS, multiply_paired, normalize_columns
from cnnctl.kernels.cpu.prefetch import MIN_PREFETCHED_BYTES, Prefetcher
from cnnctl.kernels.cpu.strided_view import StridedView, view_rows
from cnnctl.kernels.cpu.target import CACHE_LINE
from cnnctl.kernels.language import Kernel, Pointer
from cnnctl.kernels.sizes import ceil_div, round_up
from cnnctl.kernels.spec import KernelSpec


class MatrixBatch:
    """An operand of the batched GEMM, in scratch memory. It has one matrix for each of a tile's products."""

    def __init__(self, template: ConvTemplate, k: Kernel, rows: int, columns: int) -> None:
        self.row_stride = pad_stride(round_up(columns, template.lanes), template.dtype)
        # A transform touches all matrices at once. An odd number of cache lines spreads them over the sets.
        line = CACHE_LINE // template.dtype.itemsize
        self.matrix_stride = (ceil_div(rows * self.row_stride, line) | 1) * line
        # The extra lanes let a vector load in the last row reach past the end.
        size = template.products_per_cell * self.matrix_stride + template.lanes
        self.start = k.array("shared", template.dtype, size)

    def at(self, matrix: Value, row: Value) -> Pointer:
        return self.start + matrix * self.matrix_stride + row * self.row_stride


class _WinogradTemplate(ConvTemplate):
    """What the three passes share. Here a cell is a whole Winograd tile."""

    uses_space_to_batch = True

    @property
    def products_per_cell(self) -> int:
        return count_products(self.axes, self.winograd_tile)

    @property
    def source_transform(self) -> TileTransform:
        """The transform from d to B^T d B."""
        rows, columns = map(build_matrices, self.axes, self.winograd_tile)
        return TileTransform(rows.source, columns.source)

    @property
    def filter_transform(self) -> TileTransform:
        """The transform from g to G g G^T."""
        rows, columns = map(build_matrices, self.axes, self.winograd_tile)
        return TileTransform(rows.filter, columns.filter)

    @property
    def result_transform(self) -> TileTransform:
        """The transform from the summed products M to A^T M A."""
        rows, columns = map(build_matrices, self.axes, self.winograd_tile)
        return TileTransform(rows.result, columns.result)

    def loop_cells(self, scratch: ScratchTile, steps: Pair) -> Iterator[tuple[Expr, Pointer]]:
        """Loop over a block's Winograd tiles. Yield each one's number, and its first pixel in `scratch`."""
        with scratch.k.routine(), loop_nest(scratch.k, self.blocks.extent) as (n, y, x):
            yield flat_offset(self.blocks.extent, (n, y, x)), scratch.at(n, y * steps[0], x * steps[1])

    def transform_windows(self, source: ScratchTile, first: Value, channels: int, batch: MatrixBatch) -> None:
        """Transform `channels` channels of every window, from channel `first` on, into the rows of `batch`.

        The last vector is transformed whole. The GEMM never reads its extra lanes.
        """
        k, transform = source.k, self.source_transform
        for cell, corner in self.loop_cells(source, self.source_steps):
            with k.loop(channels, self.lanes) as c:
                target = transform.view_output(batch.at(0, cell) + c, batch.matrix_stride)
                transform.apply(k, view_pixels(source, corner + first + c), target, self.lanes)

    def transform_gradient(
        self, k: Kernel, sums: MatrixBatch, gradient: Pointer, strides: Pair, shape: Pair, accumulate: Expr
    ) -> None:
        """Transform matrices of this `shape` into a filter gradient, whose taps and rows have `strides`."""
        (channels, width), transform = shape, self.filter_transform.transpose()
        with k.routine(), k.loop(channels) as row:
            for c, lanes in loop_strips(k, width, self.lanes):
                source = transform.view_input(sums.at(0, row) + c, sums.matrix_stride)
                target = transform.view_output(gradient + row * strides[1] + c, strides[0])
                transform.apply(k, source, target, lanes, accumulate)


class WinogradConv(_WinogradTemplate, FeatureMapPass):
    """Computes the forward pass or the data gradient. Each GEMM of the batch is

        sums[tile, result channel] = windows[tile, source channel] @ filters[source channel, result channel]

    Each panel is transformed back as soon as it is summed, while it is still in the cache.
    """

    @cached_property
    def filters(self) -> PackedFilters:
        return PackedFilters(self, self.filter_transform)

    @property
    def source_formula(self) -> Expr:
        return self.filters.equilibrate_sources(self.conv.operands[0])

    def build_packing_specs(self) -> list[KernelSpec]:
        return self.filters.build_specs()

    def compute(self, block: Block) -> None:
        k, cells, sources = block.k, self.blocks.cells, self.sources_per_group
        # Groups that are narrower than a vector are transformed together, and wider ones one at a time.
        together = 1 if sources % self.lanes == 0 else self.groups_per_chunk
        windows = MatrixBatch(self, k, cells, together * sources + self.filters.count_spare_channels())
        with k.loop(self.groups_per_chunk, together) as first_group:
            self.transform_windows(block.source, first_group * sources, together * sources, windows)
            if self.knobs.paired:
                with k.loop(self.products_per_cell) as i:
                    self.filters.normalize_sources(k, view_rows(windows.at(i, 0), cells, windows.row_stride))
            with k.loop(together) as group:
                self.reuse_windows(block, windows, group * sources, first_group + group)
                for offset, width in self.loop_group_panels(block):
                    sums = self._multiply(block, windows, group * sources, first_group + group, offset, width)
                    first_result = (first_group + group) * self.results_per_group + offset
                    self._transform_back(sums, block.result, first_result, width)

    def reuse_windows(self, block: Block, windows: MatrixBatch, first_column: Expr, group: Expr) -> None:
        """A subclass may do more with a group's transformed windows, which start at `first_column`."""

    def _multiply(
        self, block: Block, windows: MatrixBatch, first_column: Expr, group: Expr, offset: Expr, width: int
    ) -> MatrixBatch:
        """Run the batch of GEMMs for one panel of a group, whose windows start at `first_column`."""
        cells, padded_width = self.blocks.cells, round_up(width, self.lanes)
        sums = MatrixBatch(self, block.k, cells, self.panel_width)
        for panel in self.filters.loop_micro_panels(block, group, offset, width):
            with block.k.loop(self.products_per_cell) as i:
                a = view_rows(windows.at(i, 0) + first_column + panel.first_source, cells, windows.row_stride)
                c = view_rows(sums.at(i, 0), cells, sums.row_stride)
                gemm = self._prefetch_filters(block, self.filters.view_matrix(panel, i + 1))
                self.filters.multiply(gemm, a, panel, i, c, padded_width, panel.first_source > 0)
        return sums

    def _prefetch_filters(self, block: Block, upcoming: StridedView) -> Gemm:
        """Return a GEMM that prefetches the next matrix of filters, if only one block will read it."""
        if self.blocks.count > 1 or self.knobs.repack or self.filters.packed.nbytes < MIN_PREFETCHED_BYTES:
            return block.gemm
        tiles = ceil_div(self.blocks.cells, count_tile_rows(self.target, self.knobs.vectors))
        prefetcher = Prefetcher(block.args, tiles * upcoming.size)
        prefetcher.regions.append(view_rows(upcoming.start, upcoming.size * self.panel_width, 1))
        return replace(block.gemm, prefetcher=prefetcher)

    def _transform_back(self, sums: MatrixBatch, result: ScratchTile, first: Expr, width: int) -> None:
        """Transform one panel's sums into pixels of the result tile, from channel `first` on."""
        k, transform = result.k, self.result_transform
        for cell, corner in self.loop_cells(result, self.result_steps):
            for c, lanes in loop_strips(k, width, self.lanes):
                source = transform.view_input(sums.at(0, cell) + c, sums.matrix_stride)
                # A group's channels need not start at a whole vector, so a padded store could reach too far.
                stored_lanes = result.pad_lanes(lanes) if self.groups == 1 else lanes
                transform.apply(k, source, view_pixels(result, corner + first + c), stored_lanes)


class WinogradFilterGradient(_WinogradTemplate, FilterGradientPass):
    """Computes the filter gradient as the adjoint of the forward pass, dg = G^T [(B^T d B) * (A dY A^T)] G.

    Each GEMM of the batch is

        sums[source channel, result channel] = windows[tile, source channel].T @ dy[tile, result channel]

    Every block is transformed back at once, because the transformed sums are several times the gradient's
    size.
    """

    @property
    def matrix_rows(self) -> int:
        """The rows that each operand of a GEMM has room for."""
        return self.blocks.cells + SPARE_ELEMENTS * self.knobs.paired

    def _normalize(self, k: Kernel, batch: MatrixBatch, first_row: Value, width: int) -> None:
        if self.knobs.paired:
            with k.loop(self.products_per_cell) as i:
                rows = view_rows(batch.at(i, first_row), self.blocks.cells, batch.row_stride)
                normalize_columns(k, rows, width, self.lanes)

    def compute(self, block: Block, gradient: Pointer, accumulate: Expr) -> None:
        k, strides = block.k, (self.tap_stride, self.result_channels)
        groups = self.groups_per_chunk
        sources, results = self.sources_per_chunk // groups, self.results_per_chunk // groups
        depth = min(self.knobs.depth, sources)
        windows = MatrixBatch(self, k, self.matrix_rows, depth)
        with k.loop(groups) as group:
            dy = self._transform_dy(block.result, group * results, results)
            for first, channels in loop_strips(k, sources, depth):
                self.transform_windows(block.source, group * sources + first, channels, windows)
                self._normalize(k, windows, 0, channels)
                for offset, width in self.loop_group_panels(block):
                    sums = self._multiply(block, windows, dy, offset, (channels, width))
                    corner = gradient + first * self.result_channels + group * results + offset
                    self.transform_gradient(k, sums, corner, strides, (channels, width), accumulate)

    def _transform_dy(self, dy: ScratchTile, first: Expr, channels: int) -> MatrixBatch:
        """Transform `channels` channels of dy from `first` on, packed as (panel, tile, panel width)."""
        k, rows, transform = dy.k, self.matrix_rows, self.result_transform.transpose()
        panels = ceil_div(channels, self.panel_width)
        batch = MatrixBatch(self, k, panels * rows, self.panel_width)
        for cell, corner in self.loop_cells(dy, self.result_steps):
            with k.loop(channels, self.lanes) as c:
                start = batch.at(0, c // self.panel_width * rows + cell) + c % self.panel_width
                target = transform.view_output(start, batch.matrix_stride)
                transform.apply(k, view_pixels(dy, corner + first + c), target, self.lanes)
        with k.loop(panels) as panel:
            self._normalize(k, batch, panel * rows, self.panel_width)
        return batch

    def _multiply(
        self, block: Block, windows: MatrixBatch, dy: MatrixBatch, offset: Expr, shape: Pair
    ) -> MatrixBatch:
        """Run the batch of GEMMs for the panel at `offset`. Return the sums, as matrices of this `shape`."""
        (channels, width), cells = shape, self.blocks.cells
        sums = MatrixBatch(self, block.k, channels, width)
        with block.k.loop(self.products_per_cell) as i:
            a = view_rows(windows.at(i, 0), channels, 1)  # This reads the windows' matrix transposed.
            b = view_rows(dy.at(i, offset // self.panel_width * self.matrix_rows), cells, dy.row_stride)
            c = view_rows(sums.at(i, 0), channels, sums.row_stride)
            multiply = multiply_paired if self.knobs.paired else Gemm.multiply
            multiply(block.gemm, a, b, c, round_up(width, self.lanes), a_step=windows.row_stride)
        return sums


def view_pixels(scratch: ScratchTile, corner: Pointer) -> TileView:
    """View the pixels of a scratch tile that lie below and to the right of `corner`."""
    return lambda row, column: corner + scratch.at(0, row, column).offset
