"""What all convolution kernels share: boxes, chunks, staging and draining."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.ops import Conv, Map, Pair, Store
from cnnctl.graph.tensor import Tensor, unravel
from cnnctl.kernels.cpu.boxes import cut
from cnnctl.kernels.cpu.loops import ceil_div, even_size
from cnnctl.kernels.cpu.maps import map_recipes
from cnnctl.kernels.cpu.recipe import Recipe
from cnnctl.kernels.cpu.slabs import Channels, Slab
from cnnctl.kernels.cpu.slides import slides
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer
from cnnctl.kernels.reductions import neutral, partial_results

MOST_SHARES = 64
LEAST_SHARE = 1 << 20  # floating-point operations


@dataclass(frozen=True)
class Knobs:
    """With the shape, these fix the order of every sum. The thread count does not enter into it."""

    cells: int  # in a box, at most
    vectors: int = 1  # across a register tile
    depth: int = 0  # source channels that one pass over a box takes
    repack: int = 0  # whether each box packs its own filters, which pays when they are large and boxes few
    rows: int = 1  # a Winograd tile's size
    columns: int = 1


class ConvTemplate(ABC):
    """A chunk is one share of the boxes and one block of channels."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        self.conv, self.target, self.threads, self.knobs = conv, target, threads, knobs
        self.dtype, self.lanes, self.groups = conv.dtype, target.lanes(conv.dtype), conv.geometry.groups
        self.panel = knobs.vectors * self.lanes
        self.slides, self.tile = slides(conv), (knobs.rows, knobs.columns)
        shapes = conv.geometry.shapes(conv.kind)
        # The feature maps on either side of the slides. The filter gradient reads both.
        self.source_shape, self.result_shape = shapes[0], shapes[1 if conv.kind == "backward_filter" else 2]
        self.sources, self.results = self.source_shape[3], self.result_shape[3]
        self.yields: Pair = (knobs.rows * self.slides[0].phases, knobs.columns * self.slides[1].phases)
        cells = (self.result_shape[0], *map(ceil_div, self.result_shape[1:3], self.yields))
        staging = (
            40 * math.prod(cells) * self.sources / (conv.geometry.flops + 80 * math.prod(self.result_shape))
        )
        self.boxes = cut(cells, knobs.cells, self.slides, self.tile, staging)
        self.most_shares = min(MOST_SHARES, ceil_div(conv.geometry.flops, LEAST_SHARE))

    @abstractmethod
    def recipes(self) -> list[Recipe]: ...

    def recipe(self, blocks: object, tensors: Sequence[Tensor], writes: Sequence[Tensor]) -> Recipe:
        key = f"{type(self).__name__} {self.knobs} {blocks}\n{self.conv.signature}"
        tensors = list(dict.fromkeys([*tensors, *writes]))
        return Recipe(key, lambda: self.trace(tensors), tensors, writes)

    @abstractmethod
    def trace(self, tensors: Sequence[Tensor]) -> Kernel: ...

    def finishing(self, maps: Sequence[Map]) -> list[Recipe]:
        return [recipe for op in maps for recipe in map_recipes(op, self.target)]

    def blocks_wanted(self, shares: int) -> int:
        """Into how many blocks to cut the channels, so that the threads finish together."""

        def cost(blocks: int) -> float:
            rounds = ceil_div(shares * blocks, self.threads)
            return (rounds + 0.1) / blocks * (1 + 12 * blocks / self.results)  # each block stages anew

        return 1 if self.conv.geometry.flops < 4 * LEAST_SHARE else min(range(1, self.threads + 1), key=cost)

    def panels(self, k: Kernel, results: Channels) -> Iterator[tuple[Expr, Expr, int]]:
        """Loops over a chunk's panels. Gives the group, the offset in its part of `results`, and the width."""
        each = self.results // self.groups
        own = results if self.groups == 1 else Channels(each, as_index(0), each)
        with k.loop(self.groups) as group:
            for offset, width in own.pieces(k, self.panel):
                yield group, offset, width

    def slabs(self, k: Kernel, sources: Channels, results: Channels) -> tuple[Slab, Slab]:
        images, *sides = self.boxes.extent
        spans = (slide.span(n * m) for slide, n, m in zip(self.slides, sides, self.tile))
        return (
            Slab(k, (images, *spans), sources, self.dtype, self.lanes),
            Slab(k, (images, *(n * m for n, m in zip(sides, self.yields))), results, self.dtype, self.lanes),
        )

    def staged_boxes(
        self, args: Arguments, source: Slab, share: Expr, shares: int
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """Stages each box of a share in turn. Gives its place in the share, and its first result pixel."""
        rows, columns = self.slides
        for place, (image, *cell) in self.boxes.of_share(args.kernel, share, shares):
            corner = (i * (m * s.step * s.pitch) + s.first for i, m, s in zip(cell, self.tile, self.slides))
            source.stage(
                args, self.conv.operands[0], self.source_shape, [image, *corner], (rows.pitch, columns.pitch)
            )
            yield place, [image, *(i * m for i, m in zip(cell, self.yields))]


class MapPass(ConvTemplate):
    """The forward pass or the data gradient: a feature map and filters in, a feature map out."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        super().__init__(conv, target, threads, knobs)
        self.weight: Tensor = conv.operands[1].attr
        self.shares = self.boxes.shares(self.most_shares)
        blocks = self.blocks_wanted(self.shares) if self.groups == 1 else 1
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
    def core(self, args: Arguments, source: Slab, result: Slab) -> None: ...

    def recipes(self) -> list[Recipe]:
        before = self.preparations()
        reads = self.conv.reads + [tensor for recipe in before for tensor in recipe.writes]
        writes = [self.parts.get(store, store.target) for store in self.conv.stores]
        return [*before, self.recipe(self.block, reads, writes), *self.finishing(self.finish)]

    def trace(self, tensors: Sequence[Tensor]) -> Kernel:
        grid = (self.shares, ceil_div(self.results, self.block))
        k = Kernel(math.prod(grid))
        args, (share, block) = Arguments(k, tensors), unravel(k.group, grid)
        channels = Channels(self.results, block * self.block, self.block)
        source, result = self.slabs(k, Channels(self.sources, as_index(0), self.sources), channels)
        totals = {store: args.element(part, (share, channels.start)) for store, part in self.parts.items()}
        for store, total in totals.items():
            for c, lanes in channels.pieces(k, self.lanes):
                k.store(total + c, neutral(store), lanes)
        for _, origin in self.staged_boxes(args, source, share, self.shares):
            self.core(args, source, result)
            result.drain(args, self.conv.epilogue, origin, totals)
        return k


class FilterPass(ConvTemplate):
    """The filter gradient: two feature maps in. Each share sums its boxes into a gradient of its own."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        super().__init__(conv, target, threads, knobs)
        self.gradient = conv.stores[0].target
        # Writing a share's gradient and reading it back costs as much as summing some ten pixels into it.
        pixels = math.prod(self.result_shape[:3]) // math.prod(self.tile)
        small = self.gradient.nbytes <= 1 << 18
        self.shares = self.boxes.shares(max(1, min(self.most_shares, pixels // (128 if small else 768))))
        self.source_block, self.block = self._blocks()
        whole = Store(self.gradient, conv.stores[0].value, "sum")
        (self.parts,), self.finish = partial_results([whole], (self.shares, *self.gradient.shape), conv.layer)

    def _blocks(self) -> Pair:
        """Halves the wider side until there is work for every thread and a box's slabs fit the cache."""
        sources, results = self.sources, self.results
        wanted = self.blocks_wanted(self.shares)
        while self.groups == 1:
            blocks = self.sources // sources * ceil_div(self.results, results)
            if blocks >= wanted and max(sources, results) <= 1024:
                break
            if sources > results and sources % (2 * self.lanes) == 0:
                sources //= 2
            elif results >= 2 * self.panel:
                results = even_size(self.results, ceil_div(results, 2), self.panel)
            else:
                break
        return sources, results

    @abstractmethod
    def core(self, source: Slab, result: Slab, gradient: Pointer, adding: Expr) -> None:
        """Write one box's gradient for the slabs' channels, or add it where `adding` holds."""

    def gradient_row(self, gradient: Pointer, tap: Expr | int, channel: Expr | int) -> Pointer:
        return gradient + (tap * (self.sources // self.groups) + channel) * self.results

    def recipes(self) -> list[Recipe]:
        main = self.recipe((self.source_block, self.block), self.conv.reads, [self.parts])
        return [main, *self.finishing(self.finish)]

    def trace(self, tensors: Sequence[Tensor]) -> Kernel:
        grid = (self.shares, self.sources // self.source_block, ceil_div(self.results, self.block))
        k = Kernel(math.prod(grid))
        args, (share, i, j) = Arguments(k, tensors), unravel(k.group, grid)
        sources = Channels(self.sources, i * self.source_block, self.source_block)
        source, result = self.slabs(k, sources, Channels(self.results, j * self.block, self.block))
        gradient = args.element(self.parts, (share, 0, 0, sources.start, result.channels.start))
        for place, origin in self.staged_boxes(args, source, share, self.shares):
            result.stage(args, self.conv.operands[1], self.result_shape, origin, (1, 1))
            self.core(source, result, gradient, place > 0)
        return k
