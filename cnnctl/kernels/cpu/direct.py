"""Direct convolution, for any geometry: a matrix product whose A operand is read in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.tensor import Shape, unravel
from cnnctl.kernels.cpu.filters import Filters
from cnnctl.kernels.cpu.loops import even_pieces, even_size, nest
from cnnctl.kernels.cpu.product import Tile, tile_rows
from cnnctl.kernels.cpu.recipe import Recipe
from cnnctl.kernels.cpu.slabs import Slab
from cnnctl.kernels.cpu.slides import Slide
from cnnctl.kernels.cpu.template import ConvTemplate, FilterPass, MapPass
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer


class Lattice:
    """Addresses that are linear in each of some axes, numbered in row-major order."""

    def __init__(self, start: Pointer, shape: Shape, strides: Shape) -> None:
        self.start, self.shape, self.strides = start, [1], [strides[-1]]
        for size, stride in zip(shape, strides):
            if size > 1 and (self.shape[-1] == 1 or self.strides[-1] == size * stride):
                self.shape[-1], self.strides[-1] = self.shape[-1] * size, stride
            elif size > 1:
                self.shape, self.strides = [*self.shape, size], [*self.strides, stride]

    def at(self, number: Expr) -> Pointer:
        position = unravel(number, self.shape) if len(self.shape) > 1 else [number]
        return self.start + sum(i * stride for i, stride in zip(position, self.strides))

    def in_line(self, rows: int) -> bool:
        """Whether tiles of so many rows each stay within the last axis."""
        return len(self.shape) == 1 or self.shape[-1] % rows == 0

    def rows(self, first: Expr, count: int, in_line: bool) -> list[Pointer]:
        if in_line or len(self.shape) == 1:
            return [self.at(first) + i * self.strides[-1] for i in range(count)]
        return [self.at(first + i) for i in range(count)]

    def lines(self, k: Kernel) -> Iterator[tuple[Expr, Pointer]]:
        """Loops over all axes but the last. Gives each line's first number and address."""
        with k.loop(math.prod(self.shape), self.shape[-1]) as first:
            yield first, self.at(first)


def pixel_lattice(slab: Slab, start: Pointer, cells: Shape, steps: tuple[int, int]) -> Lattice:
    _, height, width = slab.extent
    strides = (height * width, steps[0] * width, steps[1])
    return Lattice(start, cells, tuple(stride * slab.stride for stride in strides))


def tiles(
    owner: ConvTemplate, k: Kernel, a: Lattice, width: int
) -> Iterator[tuple[Tile, Callable[[Lattice], list[Pointer]]]]:
    """Loops over register tiles down the rows of A. Gives each, and a way to find its rows in a lattice."""
    total, vectors = math.prod(a.shape), owner.knobs.vectors
    most = tile_rows(owner.target, vectors)
    rows = even_size(a.shape[-1], most)
    aligned = len(a.shape) > 1 and a.in_line(rows) and rows * vectors >= 10
    if not aligned:
        rows = most if len(a.shape) == 1 else tile_rows(owner.target, vectors, scattered=True)
    for first, count in even_pieces(k, total, rows):

        def find(lattice: Lattice, first: Expr = first, count: int = count) -> list[Pointer]:
            return lattice.rows(first, count, total % rows == 0 and lattice.in_line(rows))

        yield Tile(k, count, width, owner.lanes, owner.dtype), find


class Direct(MapPass):
    """Rows of the product are pixels. A strided data gradient is one product for each phase."""

    @cached_property
    def filters(self) -> Filters:
        return Filters(self)

    def preparations(self) -> list[Recipe]:
        return self.filters.recipes()

    def core(self, args: Arguments, source: Slab, result: Slab) -> None:
        k, filters, (rows, columns) = args.kernel, self.filters, self.slides
        for group, offset, width in self.panels(k, result.channels):
            for first, depth, block in filters.blocks(args, group, result.channels.start + offset, width):
                with nest(k, (rows.phases, columns.phases)) as phase:
                    start = source.start + group * filters.sources + first
                    a = pixel_lattice(source, start, self.boxes.extent, (rows.step, columns.step))
                    start = result.at(0, *phase) + group * filters.results + offset
                    c = pixel_lattice(result, start, self.boxes.extent, (rows.phases, columns.phases))
                    for tile, find in tiles(self, k, a, width):
                        self.multiply(tile, source, find(a), block, depth, phase)
                        tile.store(find(c), first > 0)

    def multiply(
        self, tile: Tile, source: Slab, a: list[Pointer], block: Pointer, depth: int, phase: list[Expr]
    ) -> None:
        rows, columns = self.slides
        # Where a row of taps is contiguous in both operands, it is one run. That is what few channels need.
        joined = (
            not columns.backward and columns.dilation == 1 and depth == source.stride == self.filters.depth
        )
        for i, y in _meetings(tile.k, rows, phase[0]):
            for j, x in [(as_index(0), as_index(0))] if joined else _meetings(tile.k, columns, phase[1]):
                b = block + (i * columns.kernel + j) * self.filters.plane
                window = [pixel + source.at(0, y, x).offset for pixel in a]
                tile.multiply(window, 1, b, self.panel, depth * columns.kernel if joined else depth)


def _meetings(k: Kernel, slide: Slide, phase: Expr) -> Iterator[tuple[Expr, Expr]]:
    with k.loop(slide.kernel) as tap:
        meets, pixel = slide.meeting(phase, tap)
        with k.when(meets):
            yield tap, pixel


class DirectFilter(FilterPass):
    """Rows of the product are taps and source channels, and its depth is the box's pixels."""

    def core(self, source: Slab, result: Slab, gradient: Pointer, adding: Expr) -> None:
        rows, columns = self.slides
        pixels = pixel_lattice(source, source.start, self.boxes.extent, (rows.step, columns.step))
        strides = (rows.dilation * source.extent[2] * source.stride, columns.dilation * source.stride, 1)
        self.multiply(pixels, strides, result, gradient, adding)

    def multiply(
        self, pixels: Lattice, strides: Shape, result: Slab, gradient: Pointer, adding: Expr
    ) -> None:
        """`strides` lead from a pixel to its window's rows, columns and channels."""
        k, kernel = result.k, self.conv.geometry.kernel
        shape, plane = (*kernel, self.source_block // self.groups), self.sources // self.groups * self.results
        for group, offset, width in self.panels(k, result.channels):
            column = group * (self.results // self.groups) + offset
            a = Lattice(pixels.start + group * shape[2], shape, strides)
            c = Lattice(gradient + column, shape, (kernel[1] * plane, plane, self.results))
            for tile, find in tiles(self, k, a, width):
                for target in find(c):
                    k.prefetch(target)
                for first, line in pixels.lines(k):
                    b = result.start + first * result.stride + column
                    run = [start + line.offset for start in find(a)]
                    tile.multiply(run, pixels.strides[-1], b, result.stride, pixels.shape[-1])
                tile.store(find(c), adding)
