"""Direct convolution with the GEMM of `paired_gemm`.

Each tap is a GEMM of its own, because its operands have their own scales. So this suits a 1x1 convolution, or
one with hundreds of channels.
"""

from __future__ import annotations

from cnnctl.graph.expr import NEVER, Expr
from cnnctl.graph.ops import Pair
from cnnctl.kernels.cpu.conv.direct import DirectConv
from cnnctl.kernels.cpu.conv.filter_gradient_pass import FilterGradientPass
from cnnctl.kernels.cpu.conv.scratch_tile import ScratchTile
from cnnctl.kernels.cpu.conv.template import Block
from cnnctl.kernels.cpu.loops import loop_nest
from cnnctl.kernels.cpu.paired_gemm import SPARE_ELEMENTS, multiply_paired, normalize_columns
from cnnctl.kernels.cpu.strided_view import StridedView, view_rows
from cnnctl.kernels.language import Pointer


class PairedDirectConv(DirectConv):
    """Computes the forward pass or the data gradient. The source tile is normalised pixel by pixel."""

    @property
    def source_formula(self) -> Expr:
        return self.filters.equilibrate_sources(self.conv.operands[0])

    def count_spare_room(self) -> tuple[Pair, Pair]:
        return (0, self.filters.count_spare_channels()), (0, 0)

    def compute(self, block: Block) -> None:
        k, source, result, (rows, columns) = block.k, block.source, block.result, self.axes
        self.filters.normalize_sources(k, source.view_pixels())
        # A phase of a strided data gradient may have no tap at all, so its sums start from zero.
        has_phases = self.result_steps != (1, 1)
        if has_phases:
            with k.loop(result.view_pixels().size * result.pixel_stride, self.lanes) as offset:
                k.store(result.start + offset, 0, self.lanes)
        for group, offset, width in self.loop_panels(block):
            for panel in self.filters.loop_micro_panels(block, group, offset, width):
                with loop_nest(k, self.result_steps) as phase:
                    c = result.view_cells(
                        result.at(0, *phase) + offset, self.blocks.extent, self.result_steps
                    )
                    for i, y in rows.loop_taps(k, phase[0]):
                        for j, x in columns.loop_taps(k, phase[1]):
                            tap, a_start = i * columns.kernel + j, source.at(0, y, x) + panel.first_source
                            a = source.view_cells(a_start, self.blocks.extent, self.source_steps)
                            accumulate = ~NEVER if has_phases else tap + panel.first_source > 0
                            self.filters.multiply(block.gemm, a, panel, tap, c, width, accumulate)


class PairedDirectFilterGradient(FilterGradientPass):
    """Computes the filter gradient. Both tiles are normalised channel by channel."""

    def count_spare_room(self) -> tuple[Pair, Pair]:
        return (SPARE_ELEMENTS, 0), (SPARE_ELEMENTS, 0)

    def compute(self, block: Block, gradient: Pointer, accumulate: Expr) -> None:
        k, dy, sources = block.k, block.result.view_pixels(), self.sources_per_chunk
        normalize_columns(k, dy, self.results_per_chunk, self.lanes)
        with loop_nest(k, self.conv.geometry.kernel) as (i, j):
            x = self._gather_tap(block.source, i, j)
            normalize_columns(k, x, sources, self.lanes)
            corner = gradient + (i * self.axes[1].kernel + j) * self.tap_stride
            for offset, width in self.loop_group_panels(block):
                a = view_rows(x.start, sources, 1)  # This reads the pixels transposed.
                b = view_rows(dy.start + offset, dy.size, dy.strides[0])
                c = view_rows(corner + offset, sources, self.result_channels)
                multiply_paired(block.gemm, a, b, c, width, x.strides[0], accumulate)

    def _gather_tap(self, source: ScratchTile, i: Expr, j: Expr) -> StridedView:
        """Return the pixel that tap (i, j) reads for each cell. They are copied if other taps need them."""
        if self.conv.geometry.kernel == (1, 1):
            return source.view_pixels()
        k, cells, (rows, columns) = source.k, self.blocks.extent, self.axes
        copy = ScratchTile(k, cells, source.channels, self.dtype, self.lanes, (SPARE_ELEMENTS, 0))
        with k.routine(), loop_nest(k, cells) as (n, y, x), k.loop(source.channels.length, self.lanes) as c:
            pixel = source.at(n, y * rows.step + i * rows.dilation, x * columns.step + j * columns.dilation)
            k.store(copy.at(n, y, x) + c, k.load(pixel + c, self.lanes))
        return copy.view_pixels()
