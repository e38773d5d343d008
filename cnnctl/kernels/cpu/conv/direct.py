"""Direct convolution as an implicit GEMM. It runs any geometry.

im2col would copy each window into a row of the GEMM's A operand. Here A is never built: the microkernel gets
the address of each window in the source tile, and reads it in place.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.tensor import Shape
from cnnctl.kernels.cpu.conv.feature_map_pass import FeatureMapPass
from cnnctl.kernels.cpu.conv.filter_gradient_pass import FilterGradientPass
from cnnctl.kernels.cpu.conv.packing import MicroPanel, PackedFilters
from cnnctl.kernels.cpu.conv.scratch_tile import ScratchTile
from cnnctl.kernels.cpu.conv.template import Block
from cnnctl.kernels.cpu.gemm import Microkernel
from cnnctl.kernels.cpu.loops import loop_nest
from cnnctl.kernels.cpu.strided_view import StridedView
from cnnctl.kernels.language import Pointer
from cnnctl.kernels.spec import KernelSpec


class DirectConv(FeatureMapPass):
    """Computes the forward pass or the data gradient as

        C[pixel, result channel] = A[pixel, (tap, source channel)] @ B[(tap, source channel), result channel]

    A strided data gradient is one such GEMM for each phase, over only the taps that contribute to that phase.
    """

    @cached_property
    def filters(self) -> PackedFilters:
        return PackedFilters(self)

    def build_packing_specs(self) -> list[KernelSpec]:
        return self.filters.build_specs()

    def compute(self, block: Block) -> None:
        source, result = block.source, block.result
        for group, offset, width in self.loop_panels(block):
            for panel in self.filters.loop_micro_panels(block, group, offset, width):
                with loop_nest(block.k, self.result_steps) as phase:
                    a_start = source.start + group * self.sources_per_group + panel.first_source
                    c_start = result.at(0, *phase) + group * self.results_per_group + offset
                    a = source.view_cells(a_start, self.blocks.extent, self.source_steps)
                    c = result.view_cells(c_start, self.blocks.extent, self.result_steps)
                    for microkernel in block.gemm.loop_microkernels(a, width):
                        self._sum_taps(microkernel, source, microkernel.locate_rows(a), panel, phase)
                        microkernel.store(c, accumulate=panel.first_source > 0)

    def _sum_taps(
        self,
        microkernel: Microkernel,
        source: ScratchTile,
        windows: list[Pointer],
        panel: MicroPanel,
        phase: list[Expr],
    ) -> None:
        """Add the products of every tap to the microkernel's sums. `windows` has a window for each row."""
        k, (rows, columns) = microkernel.k, self.axes
        # If a whole row of taps is contiguous in both A and B, one longer inner loop covers it. This matters
        # most in a first layer, where the inner loop would otherwise run over three channels.
        taps_are_adjacent = not columns.backward and columns.dilation == 1
        merges_row = taps_are_adjacent and panel.depth == source.pixel_stride == self.filters.depth
        depth = panel.depth * columns.kernel if merges_row else panel.depth
        for i, y in rows.loop_taps(k, phase[0]):
            row_of_taps: Iterable[tuple[Expr, Expr]]
            row_of_taps = [(as_index(0), as_index(0))] if merges_row else columns.loop_taps(k, phase[1])
            for j, x in row_of_taps:
                shift = source.at(0, y, x).offset
                a = [window + shift for window in windows]
                b = panel.start + (i * columns.kernel + j) * self.filters.matrix_stride
                microkernel.multiply_add(a, 1, b, self.panel_width, depth)


class DirectFilterGradient(FilterGradientPass):
    """Computes the filter gradient as

        C[(tap, source channel), result channel] = A[(tap, source channel), pixel] @ B[pixel, result channel]

    A is read in place from the tile of x, and B is the tile of dy, so nothing is packed.
    """

    def view_windows(self, source: ScratchTile) -> tuple[StridedView, Shape]:
        """Return a view of the start of each window, and a window's row, column and channel strides."""
        rows, columns = self.axes
        row_stride = source.extent[2] * source.pixel_stride
        strides = (rows.dilation * row_stride, columns.dilation * source.pixel_stride, 1)
        return source.view_cells(source.start, self.blocks.extent, self.source_steps), strides

    def compute(self, block: Block, gradient: Pointer, accumulate: Expr) -> None:
        windows, a_strides = self.view_windows(block.source)
        (height, width), sources = self.conv.geometry.kernel, self.sources_per_chunk // self.groups_per_chunk
        c_strides = (width * self.tap_stride, self.tap_stride, self.result_channels)
        for group, offset, columns in self.loop_panels(block):
            first_column = group * self.results_per_group + offset
            a = StridedView(windows.start + group * sources, (height, width, sources), a_strides)
            c = StridedView(gradient + first_column, (height, width, sources), c_strides)
            for microkernel in block.gemm.loop_microkernels(a, columns):
                for row in microkernel.locate_rows(c):
                    block.k.prefetch(row)  # It arrives while the microkernel sums.
                self._sum_pixels(microkernel, a, windows, block.result, first_column)
                microkernel.store(c, accumulate)

    def _sum_pixels(
        self,
        microkernel: Microkernel,
        a: StridedView,
        windows: StridedView,
        dy: ScratchTile,
        first_column: Expr,
    ) -> None:
        """Add the products of the block's pixels to the microkernel's sums, in evenly spaced runs."""
        for first_pixel, run in windows.loop_runs(microkernel.k):
            rows = [row + run.offset for row in microkernel.locate_rows(a)]
            b = dy.start + first_pixel * dy.pixel_stride + first_column
            microkernel.multiply_add(rows, windows.strides[-1], b, dy.pixel_stride, windows.shape[-1])
