"""Depthwise convolution, in which each channel has its own filter:

    y[pixel, c] = sum over taps of x[pixel + tap, c] * w[tap, c]

There is no sum over channels, so this is no GEMM. Each lane computes one channel, and nothing is packed. The
arithmetic takes about as long as the memory traffic, so the two must overlap, and nothing may be read twice.
A block is therefore a tall, narrow strip of one image, and the kernel moves down it one row at a time.

This file divides the work into blocks and chunks. `depthwise_rows.py` generates the loops within a block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cnnctl.graph.ops import Conv, Map, Store
from cnnctl.graph.tensor import Tensor, unravel
from cnnctl.kernels.cpu.conv.axis import count_cells
from cnnctl.kernels.cpu.conv.blocking import PixelBlocks
from cnnctl.kernels.cpu.conv.depthwise_rows import RowPipeline
from cnnctl.kernels.cpu.conv.filter_gradient_pass import split_gradient
from cnnctl.kernels.cpu.conv.scratch_tile import ChannelRange
from cnnctl.kernels.cpu.conv.template import ConvTemplate, Knobs
from cnnctl.kernels.cpu.stores import ReductionBuffer, split_reducing_stores
from cnnctl.kernels.cpu.target import CACHE_LINE, Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.sizes import balance_block_size, ceil_div
from cnnctl.kernels.spec import KernelSpec

# One row of a block, over a chunk's channels, is about this large. The line buffer and the prefetched rows of
# up to five feature maps then fit in the L1 cache together.
ROW_BYTES = 2 << 10
HALO_RATIO = 7  # A block is about this many times as large as its halo, which its neighbour reads as well.
WANTED_CHUNKS = 64
WANTED_PARTITIONS = 16  # With this many, the chunks divide evenly among 2, 4, 8 or 16 threads.
MIN_CHUNK_ELEMENTS = 1 << 14  # Less work than this does not pay for handing it to a thread.
MIN_CELLS_PER_TAP = 3  # Each partition writes a whole filter gradient, which must be small beside its pixels.


def count_row_cells(conv: Conv) -> int:
    """Choose the knob `cells`, which for this algorithm limits the width of a block."""
    g = conv.geometry
    cell_bytes = g.in_channels * g.stride[1] * conv.dtype.itemsize
    halo = (g.kernel[1] - 1) * g.dilation[1] // g.stride[1]
    return max(ROW_BYTES // cell_bytes, HALO_RATIO * max(halo, 1))


class DepthwiseConv(ConvTemplate):
    """Computes any one pass, or both backward passes together."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        super().__init__(conv, target, threads, knobs)
        self.partials: dict[Store, Tensor] = {}
        self.partial_gradients: list[Tensor] = []
        self.final_maps: list[Map] = []
        for each in conv.passes:
            if each.kind == "backward_filter":
                gradients, final_maps = split_gradient(each, self.partitions)
                self.partial_gradients.append(gradients)
            else:
                shape = (self.partitions, 1, 1, self.result_channels)
                self.partials, final_maps = split_reducing_stores(each.epilogue, shape)
            self.final_maps += final_maps

    def _plan_blocks(self) -> None:
        """Choose the blocks, their partitions and the ranges of channels, from the shape alone.

        The rows of an image are cut only if nothing else gives enough chunks, as in a batch of one.
        """
        g, channels, itemsize = self.conv.geometry, self.result_channels, self.dtype.itemsize
        images, height, width = cells = count_cells(self.conv, self.axes)
        wanted = max(1, min(WANTED_CHUNKS, math.prod(g.input_shape) // MIN_CHUNK_ELEMENTS))

        block_width = balance_block_size(width, self.knobs.cells)
        strips = images * ceil_div(width, block_width)
        fitting = ROW_BYTES // (block_width * g.stride[1] * itemsize)
        limit = min(fitting, channels // ceil_div(wanted, strips))
        self.results_per_chunk = balance_block_size(channels, limit, CACHE_LINE // itemsize)
        ranges = ceil_div(channels, self.results_per_chunk)

        halo = self.axes[0].count_window_pixels(1) - self.axes[0].step
        bands = ceil_div(wanted, 2 * strips * ranges)
        extent = (1, balance_block_size(height, max(ceil_div(height, bands), HALO_RATIO * halo)), block_width)
        self.blocks = PixelBlocks(extent, tuple(map(ceil_div, cells, extent)))

        most = min(wanted, WANTED_PARTITIONS * ceil_div(wanted, WANTED_PARTITIONS * ranges))
        if self.conv.passes[-1].kind == "backward_filter":
            most = min(most, math.prod(cells) // (MIN_CELLS_PER_TAP * math.prod(g.kernel)))
        self.partitions = self.blocks.choose_partitions(max(1, most))

    def build_specs(self) -> list[KernelSpec]:
        stores = () if self.conv.kind == "backward_filter" else self.conv.stores
        writes = [self.partials.get(store, store.target) for store in stores] + self.partial_gradients
        main = self.build_main_spec((self.results_per_chunk, self.results_per_chunk), self.conv.reads, writes)
        return [main, *self.build_final_specs(self.final_maps)]

    def trace(self, tensors: Sequence[Tensor]) -> Kernel:
        grid = (self.partitions, ceil_div(self.result_channels, self.results_per_chunk))
        k = Kernel(math.prod(grid))
        args = Arguments(k, tensors)
        partition, j = unravel(k.group, grid)
        channels = ChannelRange(self.result_channels, j * self.results_per_chunk, self.results_per_chunk)
        reductions = ReductionBuffer(args, self.partials, channels.length, self.lanes)
        pipeline = RowPipeline(self, args, channels, reductions)

        for _, number in self.blocks.loop_partition(k, partition, self.partitions):
            pipeline.run_block(number)

        for c, lanes in channels.loop_strips(k, self.lanes):
            reductions.flush(c, (partition, 0, 0, channels.start + c), lanes)
            for gradient in self.partial_gradients:
                with k.loop(math.prod(self.conv.geometry.kernel)) as tap:
                    row, column = unravel(tap, self.conv.geometry.kernel)
                    target = args.element(gradient, (partition, row, column, 0, channels.start + c))
                    k.store(target, k.load(pipeline.locate_tap_sum(c, tap), lanes))
        return k
