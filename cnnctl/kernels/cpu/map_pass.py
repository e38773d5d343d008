"""The frame of the forward pass and of the data gradient: a feature map and filters in, a feature map out."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence

from cnnctl.graph.expr import as_index
from cnnctl.graph.ops import Conv, Map, Store
from cnnctl.graph.tensor import Tensor, unravel
from cnnctl.kernels.cpu.lookahead import streamed
from cnnctl.kernels.cpu.loops import ceil_div, even_size
from cnnctl.kernels.cpu.recipe import Recipe
from cnnctl.kernels.cpu.slabs import Channels
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.cpu.template import ConvTemplate, Knobs, Work
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.reductions import neutral, partial_results


class MapPass(ConvTemplate):
    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        super().__init__(conv, target, threads, knobs)
        self.weight: Tensor = conv.operands[1].attr
        self.shares = self.boxes.shares(self.most_shares)
        blocks = self.blocks_wanted() if self.groups == 1 else 1
        self.block = even_size(self.results, ceil_div(self.results, blocks), self.panel)
        self.parts: dict[Store, Tensor] = {}
        self.finish: list[Map] = []
        if sums := [store for store in conv.stores if store.reduce]:
            parts, self.finish = partial_results(sums, (self.shares, self.results), conv.layer)
            self.parts = dict(zip(sums, parts))

    def preparations(self) -> list[Recipe]:
        """Kernels to run first. What they write is among the main kernel's arguments."""
        return []

    @abstractmethod
    def core(self, work: Work) -> None:
        """Fill the result slab."""

    def recipes(self) -> list[Recipe]:
        before = self.preparations()
        reads = self.conv.reads + [tensor for recipe in before for tensor in recipe.writes]
        writes = [self.parts.get(store, store.target) for store in self.conv.stores]
        return [*before, self.recipe(self.block, reads, writes), *self.finishing(self.finish)]

    def trace(self, tensors: Sequence[Tensor]) -> Kernel:
        grid, epilogue = (self.shares, ceil_div(self.results, self.block)), self.conv.epilogue
        k = Kernel(math.prod(grid))
        args, (share, block) = Arguments(k, tensors), unravel(k.group, grid)
        results = Channels(self.results, block * self.block, self.block)
        totals = {store: args.element(part, (share, results.start)) for store, part in self.parts.items()}
        for store, total in totals.items():
            for c, lanes in results.pieces(k, self.lanes):
                k.store(total + c, neutral(store), lanes)
        written = [store.target for store in epilogue.stores if not store.reduce]
        for _, box in self.boxes.of_share(k, share, self.shares):
            work = self.staged(args, box, Channels(self.sources, as_index(0), self.sources), results)
            drained = streamed(epilogue.formulas, epilogue.shape) + written
            work.result.announce(work.product.ahead, drained, self.result_corner(box))
            self.core(work)
            work.result.drain(args, epilogue, self.result_corner(box), totals)
        return k
