"""Winograd convolution: transform tiles, run one matrix product per plane, transform back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property

from cnnctl.graph.expr import Expr
from cnnctl.graph.tensor import flat_offset
from cnnctl.kernels.cpu.filters import Filters
from cnnctl.kernels.cpu.loops import even_pieces, nest, pieces, round_up
from cnnctl.kernels.cpu.product import Tile, tile_rows
from cnnctl.kernels.cpu.recipe import Recipe
from cnnctl.kernels.cpu.slabs import Slab, spaced
from cnnctl.kernels.cpu.template import ConvTemplate, FilterPass, MapPass
from cnnctl.kernels.cpu.toom_cook import Matrix, Scheme, scheme
from cnnctl.kernels.cpu.transforms import Place, TileTransform
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer


def _transform(owner: ConvTemplate, pick: Callable[[Scheme], Matrix]) -> TileTransform:
    rows, columns = (pick(scheme(slide, cells)) for slide, cells in zip(owner.slides, owner.tile))
    return TileTransform(rows, columns)


class _Planes:
    """One matrix in scratch memory for each product of a tile."""

    def __init__(self, owner: ConvTemplate, k: Kernel, rows: int, width: int) -> None:
        self.count = math.prod(_transform(owner, lambda s: s.sources).outputs)
        self.row = spaced(round_up(width, owner.lanes), owner.dtype)
        line = 64 // owner.dtype.itemsize
        self.stride = (round_up(rows * self.row, line) // line | 1) * line  # odd, to spread over cache sets
        self.start = k.array("shared", owner.dtype, self.count * self.stride)

    def at(self, plane: Expr | int, row: Expr | int) -> Pointer:
        return self.start + plane * self.stride + row * self.row


def _tiles(
    owner: ConvTemplate, slab: Slab, steps: tuple[int, int]
) -> Iterator[tuple[Expr, Callable[[Expr], Place]]]:
    """Loops over a box's tiles. Gives each one's number, and its pixels from a given channel on."""
    with slab.k.routine(), nest(slab.k, owner.boxes.extent) as (n, y, x):
        corner = slab.at(n, y * steps[0], x * steps[1])
        yield (
            flat_offset(owner.boxes.extent, (n, y, x)),
            lambda c: lambda i, j: corner + c + slab.at(0, i, j).offset,
        )


def _transform_sources(
    owner: ConvTemplate, source: Slab, first: Expr | int, count: int, planes: _Planes
) -> None:
    """Whole vectors are transformed, whatever follows the last channel."""
    k, transform = source.k, _transform(owner, lambda s: s.sources)
    rows, columns = (slide.step * cells for slide, cells in zip(owner.slides, owner.tile))
    for tile, pixels in _tiles(owner, source, (rows, columns)):
        with k.loop(count, owner.lanes) as c:
            transform.apply(
                k, pixels(c + first), transform.to_planes(planes.at(0, tile) + c, planes.stride), owner.lanes
            )


class Winograd(MapPass):
    """Rows of each product are tiles. One panel at a time is multiplied and transformed back."""

    @cached_property
    def filters(self) -> Filters:
        return Filters(self, _transform(self, lambda s: s.filters))

    def preparations(self) -> list[Recipe]:
        return self.filters.recipes()

    def core(self, args: Arguments, source: Slab, result: Slab) -> None:
        k, count, back = args.kernel, self.boxes.cells, _transform(self, lambda s: s.results)
        windows, products = _Planes(self, k, count, self.sources), _Planes(self, k, count, self.panel)
        _transform_sources(self, source, 0, self.sources, windows)
        for group, offset, width in self.panels(k, result.channels):
            for first, depth, block in self.filters.blocks(
                args, group, result.channels.start + offset, width
            ):
                with k.loop(windows.count) as plane:
                    for row, rows in even_pieces(k, count, tile_rows(self.target, self.knobs.vectors)):
                        tile = Tile(k, rows, round_up(width, self.lanes), self.lanes, self.dtype)
                        a = [windows.at(plane, row + i) + first for i in range(rows)]
                        tile.multiply(a, 1, block + plane * self.filters.plane, self.panel, depth)
                        tile.store([products.at(plane, row + i) for i in range(rows)], first > 0)
            for number, pixels in _tiles(self, result, self.yields):
                for c, lanes in pieces(k, width, self.lanes):
                    back.apply(
                        k,
                        back.from_planes(products.at(0, number) + c, products.stride),
                        pixels(offset + c),
                        lanes,
                    )


class WinogradFilter(FilterPass):
    """The adjoint of the forward pass. Rows of each product are source channels, and its depth is tiles.

    Each box is transformed back at once: sums kept as planes would be four times as large as the gradient.
    """

    def core(self, source: Slab, result: Slab, gradient: Pointer, adding: Expr) -> None:
        k, count, depth = source.k, self.boxes.cells, min(self.knobs.depth, self.source_block)
        back = _transform(self, lambda s: s.filters.T)
        windows, products = _Planes(self, k, count, depth), _Planes(self, k, depth, self.panel)
        panels = self._transform_results(result)
        for first, channels in pieces(k, self.source_block, depth):
            _transform_sources(self, source, first, channels, windows)
            for offset, width in result.channels.pieces(k, self.panel):
                with k.loop(windows.count) as plane:
                    b = panels.at(plane, offset // self.panel * count)
                    for row, rows in even_pieces(k, channels, tile_rows(self.target, self.knobs.vectors)):
                        tile = Tile(k, rows, round_up(width, self.lanes), self.lanes, self.dtype)
                        a = [windows.at(plane, 0) + row + i for i in range(rows)]
                        tile.multiply(a, windows.row, b, panels.row, count)
                        tile.store([products.at(plane, row + i) for i in range(rows)])
                with k.routine(), k.loop(channels) as row:
                    for c, lanes in pieces(k, width, self.lanes):
                        taps = self.gradient_row(gradient, 0, first + row) + offset + c
                        sums = back.from_planes(products.at(0, row) + c, products.stride)
                        back.apply(k, sums, back.to_planes(taps, self.sources * self.results), lanes, adding)

    def _transform_results(self, result: Slab) -> _Planes:
        """Within a plane, each panel's tiles follow one another."""
        k, count, transform = result.k, self.boxes.cells, _transform(self, lambda s: s.results.T)
        planes = _Planes(self, k, round_up(self.block, self.panel) // self.panel * count, self.panel)
        for tile, pixels in _tiles(self, result, self.yields):
            with k.loop(self.block, self.lanes) as c:
                target = planes.at(0, c // self.panel * count + tile) + c % self.panel
                transform.apply(k, pixels(c), transform.to_planes(target, planes.stride), self.lanes)
        return planes
