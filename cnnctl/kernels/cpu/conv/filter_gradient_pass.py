"""The outer loops of the filter gradient, which runs in parallel by split-K.

    dw[tap, i, o] = sum over all images and pixels of x[pixel + tap, i] * dy[pixel, o]

As a GEMM, this has a small output and a very long K axis, the pixels. So K is split: each partition of the
pixel blocks sums into a gradient of its own, and a second kernel adds those up in a fixed order.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

from cnnctl.graph.expr import Expr
from cnnctl.graph.ops import Conv, Map, Store
from cnnctl.graph.tensor import Tensor, unravel
from cnnctl.kernels.cpu.conv.scratch_tile import ChannelRange
from cnnctl.kernels.cpu.conv.template import Block, ConvTemplate, Knobs
from cnnctl.kernels.cpu.prefetch import find_feature_maps
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer
from cnnctl.kernels.reductions import split_reduction
from cnnctl.kernels.sizes import ceil_div
from cnnctl.kernels.spec import KernelSpec

MAX_CACHED_GRADIENT_BYTES = 256 << 10
# More partitions than are enough must each do so many flops for each element of their partial gradient.
ENOUGH_PARTITIONS = 16
MIN_COST_PER_ELEMENT = 2048
# These limits keep a block's two scratch tiles in the cache.
MAX_CHUNK_CHANNELS = 1024
MAX_CELL_ELEMENTS = 8192  # This counts a chunk's channels times the pixels of a Winograd tile.


def choose_split_k(template: ConvTemplate, gradient: Tensor) -> int:
    """Choose into how many partitions to split the sum over the pixels.

    Each partition writes a whole partial gradient. To repay that, it must sum enough products for each
    element, and even more if the gradient does not fit in the cache. The number of threads plays no part, so
    it cannot change the sum.
    """
    min_terms = 128 if gradient.nbytes <= MAX_CACHED_GRADIENT_BYTES else 768
    g = template.conv.geometry
    cells = math.prod(g.output_shape[:3]) // math.prod(template.winograd_tile)
    terms = cells * template.products_per_cell // math.prod(g.kernel)
    cheap = max(ENOUGH_PARTITIONS, template.cost // (gradient.size * MIN_COST_PER_ELEMENT))
    return template.blocks.choose_partitions(max(1, min(template.max_partitions, terms // min_terms, cheap)))


def split_gradient(conv: Conv, partitions: int) -> tuple[Tensor, list[Map]]:
    """Return a tensor with a filter gradient for each partition, and the maps that add those up."""
    gradient, value = conv.stores[0].target, conv.stores[0].value
    total, shape = Store(gradient, value, "sum"), (partitions, *gradient.shape)
    (partial_gradients,), final_maps = split_reduction([total], shape, conv.layer)
    return partial_gradients, final_maps


class FilterGradientPass(ConvTemplate):
    """A filter gradient. An algorithm subclasses this and implements `compute`."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        super().__init__(conv, target, threads, knobs)
        self.tap_stride = self.sources_per_group * self.result_channels  # The gradient's layout is HWIO.
        self.partitions = choose_split_k(self, conv.stores[0].target)
        limit = min(MAX_CHUNK_CHANNELS, MAX_CELL_ELEMENTS // math.prod(self.winograd_tile))
        self.cut_channels(splits_sources=True, limit=limit)
        self.partial_gradients, self.final_maps = split_gradient(conv, self.partitions)

    @abstractmethod
    def compute(self, block: Block, gradient: Pointer, accumulate: Expr) -> None:
        """Compute one block's part of the gradient from its source tile (x) and its result tile (dy).

        `gradient` points to the first tap's element for the tiles' first channels. The values are added to
        those in memory if `accumulate` is true when the kernel runs, and else they replace them.
        """

    def build_specs(self) -> list[KernelSpec]:
        chunk_channels = (self.sources_per_chunk, self.results_per_chunk)
        main = self.build_main_spec(chunk_channels, self.conv.reads, [self.partial_gradients])
        return [main, *self.build_final_specs(self.final_maps)]

    def trace(self, tensors: Sequence[Tensor]) -> Kernel:
        # With groups, a chunk's result channels decide its source channels.
        source_ranges = 1 if self.groups > 1 else self.source_channels // self.sources_per_chunk
        grid = (self.partitions, source_ranges, ceil_div(self.result_channels, self.results_per_chunk))
        k = Kernel(math.prod(grid))
        args, dy = Arguments(k, tensors), self.conv.operands[1]
        partition, i, j = unravel(k.group, grid)
        first_source = (j if self.groups > 1 else i) * self.sources_per_chunk
        sources = ChannelRange(self.source_channels, first_source, self.sources_per_chunk)
        results = ChannelRange(self.result_channels, j * self.results_per_chunk, self.results_per_chunk)
        corner = (partition, 0, 0, i * self.sources_per_chunk, results.start)
        gradient = args.element(self.partial_gradients, corner)

        for index, number in self.blocks.loop_partition(k, partition, self.partitions):
            block = self.start_block(args, number, sources, results)
            block.result.run_prologue(args, dy, self.result_shape, self.locate_result(number))
            if self.has_next_block:
                dy_tensors = find_feature_maps([dy], self.result_shape)
                block.result.prefetch(block.gemm.prefetcher, dy_tensors, self.locate_result(number + 1))
            self.compute(block, gradient, accumulate=index > 0)
        return k
