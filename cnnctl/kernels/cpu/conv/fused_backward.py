"""Both backward passes of a layer in one kernel, so that x and dy are fetched and evaluated only once.

The data gradient is linear in the filters, and the filter gradient is its adjoint:

    dx[pixel, i] = sum over taps and o of  dy[pixel + tap, o] * w[tap, i, o]
    dw[tap, i, o] = sum over pixels of     dy[pixel + tap, o] * x[pixel, i]

So the filter gradient can read the data gradient's source tile as it is, whatever the stride and padding are.
It only needs one more tile, of x at the pixels of dx. With Winograd's algorithm, the two passes also share
the transformed windows of dy. As in `filter_gradient_pass`, each partition sums into a gradient of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cnnctl.graph.expr import Expr
from cnnctl.graph.ops import Conv, Pair
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.cpu.conv.direct import DirectConv
from cnnctl.kernels.cpu.conv.feature_map_pass import FeatureMapPass
from cnnctl.kernels.cpu.conv.filter_gradient_pass import choose_split_k, split_gradient
from cnnctl.kernels.cpu.conv.paired_direct import PairedDirectConv
from cnnctl.kernels.cpu.conv.scratch_tile import ChannelRange, ScratchTile
from cnnctl.kernels.cpu.conv.template import Block, Knobs
from cnnctl.kernels.cpu.conv.winograd import MatrixBatch, WinogradConv, view_pixels
from cnnctl.kernels.cpu.gemm import Gemm, count_tile_rows, rank_panel_widths
from cnnctl.kernels.cpu.loops import loop_nest, loop_strips
from cnnctl.kernels.cpu.paired_gemm import SPARE_ELEMENTS, multiply_paired, normalize_columns
from cnnctl.kernels.cpu.prefetch import find_feature_maps
from cnnctl.kernels.cpu.strided_view import StridedView, view_rows
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Pointer
from cnnctl.kernels.sizes import balance_block_size, ceil_div, round_up

WINOGRAD_STRIP = 32  # So many channels of x are transformed at a time.


@dataclass(frozen=True)
class BackwardBlock(Block):
    """A block of the data gradient, with what the filter gradient needs in addition."""

    x: ScratchTile
    gradient: Pointer  # This is the first tap's element for the tiles' first channels.
    accumulate: Expr  # It is false in a partition's first block, which overwrites the gradient.
    gradient_gemm: Gemm  # Its panels run along the channels of dy.


class FusedBackwardPass(FeatureMapPass):
    """A data gradient that carries its filter gradient. The source is dy, and the result is dx."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        assert conv.filter_gradient
        self.filter_gradient = conv.filter_gradient
        super().__init__(conv, target, threads, knobs)
        self.gradient_vectors = rank_panel_widths(target, self.sources_per_group, self.dtype)[0]
        self.tap_stride = self.results_per_group * self.source_channels  # The gradient's layout is HWIO.
        self.partial_gradients, sums = split_gradient(self.filter_gradient, self.partitions)
        self.final_maps += sums

    def choose_partitions(self) -> int:
        return choose_split_k(self, self.filter_gradient.stores[0].target)

    def list_writes(self) -> list[Tensor]:
        return [*super().list_writes(), self.partial_gradients]

    def start_block(
        self, args: Arguments, number: Expr, sources: ChannelRange, results: ChannelRange
    ) -> BackwardBlock:
        block = super().start_block(args, number, sources, results)
        k, spare = block.k, (SPARE_ELEMENTS * self.knobs.paired, 0)
        x = ScratchTile(k, block.result.extent, results, self.dtype, self.lanes, spare)
        x.run_prologue(args, self.filter_gradient.operands[0], self.result_shape, self.locate_result(number))
        if self.has_next_block:
            x.prefetch(block.gemm.prefetcher, self._find_tensors_of_x(), self.locate_result(number + 1))
        partition, _ = self.locate_chunk(k)
        corner = (partition, 0, 0, results.start if self.groups == 1 else 0, sources.start)
        gradient = args.element(self.partial_gradients, corner)
        accumulate = number > self.blocks.find_first(partition, self.partitions)
        gemm = replace(block.gemm, vectors=self.gradient_vectors)
        return BackwardBlock(k, args, block.source, block.result, block.gemm, x, gradient, accumulate, gemm)

    def _find_tensors_of_x(self) -> list[Tensor]:
        return find_feature_maps(self.filter_gradient.operands[:1], self.result_shape)

    def find_epilogue_tensors(self) -> list[Tensor]:
        cached = self._find_tensors_of_x()
        return [tensor for tensor in super().find_epilogue_tensors() if tensor not in cached]

    def count_gemm_steps(self, source_channels: int) -> int:
        panels = ceil_div(self.sources_per_group, self.gradient_vectors * self.lanes)
        rows = min(count_tile_rows(self.target, self.gradient_vectors), self.results_per_group)
        steps = self.blocks.cells * self.products_per_cell * self.results_per_chunk * panels // rows
        return super().count_gemm_steps(source_channels) + steps

    def loop_x_channels(self, block: BackwardBlock) -> Iterator[int]:
        """Give the number of channels that x has in each group of this chunk. The last chunk may be short."""
        if self.groups > 1:
            yield self.results_per_group
        else:
            yield from (count for _, count in block.x.channels.loop_strips(block.k, self.results_per_chunk))

    def loop_gradient_panels(self, block: BackwardBlock) -> Iterator[tuple[Expr, int]]:
        """Loop over the panels of one group's channels of dy. Yield each one's offset and width."""
        return loop_strips(block.k, self.sources_per_group, self.gradient_vectors * self.lanes)


class DirectBackward(FusedBackwardPass, DirectConv):
    """Adds one GEMM for each tap: C[x channel, dy channel] = A[x channel, cell] @ B[cell, dy channel]."""

    def compute(self, block: Block) -> None:
        assert isinstance(block, BackwardBlock)
        k, (rows, columns) = block.k, self.axes
        with k.loop(self.groups_per_chunk) as group, loop_nest(k, self.result_steps) as phase:
            for i, down in rows.loop_taps(k, phase[0]):
                for j, across in columns.loop_taps(k, phase[1]):
                    x = block.x.at(0, *phase) + group * self.results_per_group
                    dy = block.source.at(0, down, across) + group * self.sources_per_group
                    tap = block.gradient + (i * columns.kernel + j) * self.tap_stride
                    self._sum_tap(block, x, dy, tap + group * self.sources_per_group)
        super().compute(block)

    def _sum_tap(self, block: BackwardBlock, x: Pointer, dy: Pointer, gradient: Pointer) -> None:
        """Sum the products of the cells' pixels, of which `x` and `dy` are the first, into one tap."""
        k, extent = block.k, self.blocks.extent
        x_cells = block.x.view_cells(x, extent, self.result_steps)
        dy_cells = block.source.view_cells(dy, extent, self.source_steps)
        run = math.gcd(x_cells.shape[-1], dy_cells.shape[-1])  # So many cells are evenly spaced in both.
        for channels in self.loop_x_channels(block):
            for offset, width in self.loop_gradient_panels(block):
                c = view_rows(gradient + offset, channels, self.source_channels)
                for microkernel in block.gradient_gemm.loop_microkernels(view_rows(x, channels, 1), width):
                    with k.loop(self.blocks.cells, run) as cell:
                        a = microkernel.locate_rows(view_rows(x_cells.at(cell), channels, 1))
                        b = dy_cells.at(cell) + offset
                        microkernel.multiply_add(a, x_cells.strides[-1], b, dy_cells.strides[-1], run)
                    microkernel.store(c, block.accumulate)


class PairedBackward(FusedBackwardPass, PairedDirectConv):
    """Runs a 1x1 convolution with stride 1. Each GEMM normalises dy in its own way, so one gets a copy."""

    @property
    def source_formula(self) -> Expr:
        return self.conv.operands[0]  # It is equilibrated after it has been copied.

    def compute(self, block: Block) -> None:
        assert isinstance(block, BackwardBlock)
        k, x, dy = block.k, block.x.view_pixels(), self._copy_source(block)
        normalize_columns(k, x, self.results_per_chunk, self.lanes)
        normalize_columns(k, dy, self.source_channels, self.lanes)
        for channels in self.loop_x_channels(block):
            for offset, width in self.loop_gradient_panels(block):
                a = view_rows(x.start, channels, 1)  # This reads the pixels transposed.
                b = view_rows(dy.start + offset, dy.size, dy.strides[0])
                c = view_rows(block.gradient + offset, channels, self.source_channels)
                multiply_paired(block.gradient_gemm, a, b, c, width, x.strides[0], block.accumulate)
        super().compute(block)

    def _copy_source(self, block: Block) -> StridedView:
        """Return the pixels of a copy of the source tile, and equilibrate the tile itself."""
        k, source, scales = block.k, block.source, block.args[self.filters.channel_scales]
        copy = ScratchTile(k, source.extent, source.channels, self.dtype, self.lanes, (SPARE_ELEMENTS, 0))
        with k.routine(), loop_nest(k, source.extent) as pixel:
            for c, lanes in source.channels.loop_strips(k, self.lanes):
                k.store(copy.at(*pixel) + c, k.load(source.at(*pixel) + c, self.lanes))
                k.store(
                    source.at(*pixel) + c, k.load(source.at(*pixel) + c, lanes) * k.load(scales + c, lanes)
                )
        return copy.view_pixels()


class WinogradBackward(FusedBackwardPass, WinogradConv):
    """Adds the filter gradient as dg = G^T [(B^T dY B) * (A X A^T)] G, with the data gradient's matrices."""

    def reuse_windows(self, block: Block, windows: MatrixBatch, first_column: Expr, group: Expr) -> None:
        assert isinstance(block, BackwardBlock)
        k, strides = block.k, (self.tap_stride, self.source_channels)
        for total in self.loop_x_channels(block):
            strip = balance_block_size(total, WINOGRAD_STRIP, self.lanes)
            x = MatrixBatch(self, k, self.blocks.cells, strip)
            for first, channels in loop_strips(k, total, strip):
                self._transform_x(block.x, group * self.results_per_group + first, channels, x)
                for offset, width in self.loop_gradient_panels(block):
                    sums = self._sum_tiles(block, x, windows, first_column + offset, (channels, width))
                    corner = block.gradient + first * strides[1] + group * self.sources_per_group + offset
                    self.transform_gradient(k, sums, corner, strides, (channels, width), block.accumulate)

    def _transform_x(self, x: ScratchTile, first: Expr, channels: int, batch: MatrixBatch) -> None:
        k, transform = x.k, self.result_transform.transpose()
        for cell, corner in self.loop_cells(x, self.result_steps):
            with k.loop(channels, self.lanes) as c:
                target = transform.view_output(batch.at(0, cell) + c, batch.matrix_stride)
                transform.apply(k, view_pixels(x, corner + first + c), target, self.lanes)

    def _sum_tiles(
        self, block: BackwardBlock, x: MatrixBatch, windows: MatrixBatch, column: Expr, shape: Pair
    ) -> MatrixBatch:
        """Run the batch of GEMMs for the windows from `column` on. The sums are matrices of this `shape`."""
        channels, width = shape
        sums = MatrixBatch(self, block.k, channels, width)
        with block.k.loop(self.products_per_cell) as i:
            a = view_rows(x.at(i, 0), channels, 1)  # This reads the matrix transposed.
            b = view_rows(windows.at(i, 0) + column, self.blocks.cells, windows.row_stride)
            c = view_rows(sums.at(i, 0), channels, sums.row_stride)
            block.gradient_gemm.multiply(a, b, c, round_up(width, self.lanes), a_step=x.row_stride)
        return sums
