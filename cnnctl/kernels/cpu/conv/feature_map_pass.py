"""The outer loops of the forward pass and the data gradient, which both produce a feature map.

for each chunk (a partition of the blocks, and a range of result channels), in parallel:
    for each block in the partition:
        run the prologue, compute, and run the epilogue
    write the epilogue's reductions, such as batch norm statistics, as this partition's partial results
combine the partial results in a second kernel
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.ops import Conv
from cnnctl.graph.tensor import Shape, Tensor, unravel
from cnnctl.kernels.cpu.conv.scratch_tile import ChannelRange
from cnnctl.kernels.cpu.conv.template import Block, ConvTemplate, Knobs
from cnnctl.kernels.cpu.prefetch import find_feature_maps
from cnnctl.kernels.cpu.stores import ReductionBuffer, should_bypass_cache, split_reducing_stores
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.sizes import ceil_div
from cnnctl.kernels.spec import KernelSpec


class FeatureMapPass(ConvTemplate):
    """A forward pass or a data gradient. An algorithm subclasses this and implements `compute`."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        super().__init__(conv, target, threads, knobs)
        self.weight: Tensor = conv.operands[1].attr
        self.partitions = self.choose_partitions()
        self.cut_channels()
        partial_shape = (self.partitions, 1, 1, self.result_channels)
        self.partials, self.final_maps = split_reducing_stores(conv.epilogue, partial_shape)

    def choose_partitions(self) -> int:
        return self.blocks.choose_partitions(self.max_partitions)

    @abstractmethod
    def compute(self, block: Block) -> None:
        """Convolve the block's source tile with the filters, and fill its result tile."""

    def build_packing_specs(self) -> list[KernelSpec]:
        """Return the kernels that prepare the filters. The main kernel gets what they write as arguments."""
        return []

    def build_specs(self) -> list[KernelSpec]:
        packing = self.build_packing_specs()
        reads = self.conv.reads + [tensor.root for spec in packing for tensor in spec.writes]
        main = self.build_main_spec(
            (self.sources_per_chunk, self.results_per_chunk), reads, self.list_writes()
        )
        return [*packing, main, *self.build_final_specs(self.final_maps)]

    def list_writes(self) -> list[Tensor]:
        """List the tensors that the main kernel writes."""
        return [self.partials.get(store, store.target) for store in self.conv.stores]

    @property
    def grid(self) -> Shape:
        return self.partitions, ceil_div(self.result_channels, self.results_per_chunk)

    def locate_chunk(self, k: Kernel) -> Sequence[Expr]:
        """Return the numbers of the running chunk's partition and of its range of channels."""
        return unravel(k.group, self.grid)

    def trace(self, tensors: Sequence[Tensor]) -> Kernel:
        k = Kernel(math.prod(self.grid))
        args = Arguments(k, tensors)
        partition, j = self.locate_chunk(k)
        first_source = j * self.sources_per_chunk if self.groups > 1 else as_index(0)
        sources = ChannelRange(self.source_channels, first_source, self.sources_per_chunk)
        results = ChannelRange(self.result_channels, j * self.results_per_chunk, self.results_per_chunk)
        reductions = ReductionBuffer(args, self.partials, self.results_per_chunk, self.lanes)

        for _, number in self.blocks.loop_partition(k, partition, self.partitions):
            block = self.start_block(args, number, sources, results)
            position = self.locate_result(number)
            block.result.prefetch(block.gemm.prefetcher, self.find_epilogue_tensors(), position)
            self.compute(block)
            block.result.run_epilogue(args, self.conv.epilogue, position, reductions)

        for c, lanes in results.loop_strips(k, self.lanes):
            reductions.flush(c, (partition, 0, 0, results.start + c), lanes)
        return k

    def find_epilogue_tensors(self) -> list[Tensor]:
        """Return the feature maps that the epilogue reads or writes through the cache."""
        epilogue = self.conv.epilogue
        written = [store.target for store in epilogue.stores if not store.reduce]
        cached = [tensor for tensor in written if not should_bypass_cache(epilogue, tensor, self.lanes)]
        return find_feature_maps(epilogue.formulas, epilogue.shape) + cached
