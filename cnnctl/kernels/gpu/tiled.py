"""Convolutions of any geometry, as matrix products tiled through shared memory and registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, const
from cnnctl.graph.maths import clamp
from cnnctl.graph.ops import Conv, Map, Store
from cnnctl.graph.tensor import unravel
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.gpu.maps import map_recipes
from cnnctl.kernels.gpu.products import Element, Layout, products
from cnnctl.kernels.gpu.recipe import GpuRecipe, Limits
from cnnctl.kernels.language import Kernel, Pointer, Variable, shuffle
from cnnctl.kernels.reductions import partial_results
from cnnctl.kernels.sizes import ceil_div, round_up

LANES = 4
SKEW = 4  # elements between the lines of a panel, so that writing down a column meets many banks


@dataclass(frozen=True)
class Tile:
    """A group makes `rows` by `columns` results, `depth` terms at a time. All three are powers of two.

    With several `parts`, that many groups share the terms of each result, and a map adds them up.
    """

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    depth: int = 16
    parts: int = 1

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)

    def fits(self, limits: Limits, dtype: DType) -> bool:
        shared_bytes = (self.rows + self.columns + 2 * SKEW) * self.depth * dtype.itemsize
        return self.threads <= limits.threads and shared_bytes <= limits.shared_bytes


def tiled_recipes(conv: Conv, tile: Tile, limits: Limits) -> list[GpuRecipe]:
    template = _Tiled(conv, tile)
    groups = math.prod(template.grid)
    sizes = (groups, tile.threads, groups * (tile.rows + 8) * (tile.columns + 8) * template.chunk)
    recipe = GpuRecipe(f"{tile}\n{conv.signature}", template.trace, template.tensors, [template.out], *sizes)
    return [recipe, *(later for finish in template.finish for later in map_recipes(finish, limits))]


class _Panel:
    """`depth` lines of an operand in shared memory, each of `extent` rows (or, on the right, columns)."""

    def __init__(self, k: Kernel, dtype: DType, extent: int, depth: int, layout: Layout) -> None:
        self.k, self.extent, self.depth, self.layout = k, extent, depth, layout
        self.lanes = math.gcd(LANES, layout.run, depth if layout.along_depth else extent)
        self.memory = k.array("shared", dtype, depth * (extent + SKEW))

    def at(self, i: Expr, term: Expr) -> Pointer:
        return self.memory + (term * (self.extent + SKEW) + i)

    def _shares(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """The vectors that this thread copies, and whether it does: neighbours copy neighbouring memory."""
        count = self.extent * self.depth // self.lanes
        across = (self.depth if self.layout.along_depth else self.extent) // self.lanes
        for first in range(0, count, self.k.threads):
            place = self.k.thread + first
            line, along = place // across, place % across * self.lanes
            yield (line, along, place < count) if self.layout.along_depth else (along, line, place < count)

    def fetch(self, source: Pointer, element: Callable[[Expr, Expr], Element]) -> list[Variable]:
        k, fetched = self.k, []
        for i, term, copies in self._shares():
            offset, exists = element(i, term)
            fetched.append(k.variable(const(0, self.memory.array.dtype), self.lanes))
            with k.when(copies & exists):
                k.set(fetched[-1], k.load(source + offset, self.lanes))
        return fetched

    def fill(self, fetched: list[Variable]) -> None:
        for (i, term, copies), variable in zip(self._shares(), fetched):
            with self.k.when(copies):
                value = self.k.get(variable)
                if self.layout.along_depth:
                    for lane in range(self.lanes):
                        self.k.store(self.at(i, term + lane), shuffle(value, value, [lane]))
                else:
                    self.k.store(self.at(i, term), value)


class _Tiled:
    def __init__(self, conv: Conv, tile: Tile) -> None:
        self.conv, self.tile, self.products = conv, tile, products(conv)
        p, (self.out,) = self.products, conv.writes
        self.chunk = round_up(ceil_div(p.depth, tile.parts), tile.depth)
        parts = ceil_div(p.depth, self.chunk)
        # Groups that run together share the left operand, which is the larger.
        self.grid = (parts, ceil_div(p.rows, tile.rows), p.count, ceil_div(p.columns, tile.columns))
        self.finish: list[Map] = []
        if parts > 1:
            total = Store(self.out, conv.stores[0].value, "sum")
            (self.out,), self.finish = partial_results([total], (parts, *conv.shape), conv.layer)
        self.tensors = [*conv.reads, self.out]

    def trace(self) -> Kernel:
        p, tile, k = self.products, self.tile, Kernel(math.prod(self.grid), self.tile.threads)
        args, (part, row_tile, product, column_tile) = Arguments(k, self.tensors), unravel(k.group, self.grid)
        origins, first = (row_tile * tile.rows, column_tile * tile.columns), part * self.chunk
        depth = clamp(p.depth_of(product) - first, 0, self.chunk)
        extents = (tile.rows, tile.columns)
        panels = [_Panel(k, self.conv.dtype, n, tile.depth, layout) for n, layout in zip(extents, p.layouts)]
        sums = _Sums(k, tile, self.conv.dtype)

        def fetch(side: int, step: Expr) -> list[Variable]:
            def element(i: Expr, term: Expr) -> Element:
                i, term = origins[side] + i, step + term
                offset, exists = (p.left, p.right)[side](product, i, first + term)
                return Element(offset, exists & (i < (p.rows, p.columns)[side]) & (term < depth))

            return panels[side].fetch(args[self.conv.operands[side].attr], element)

        # One round more than there are steps: each multiplies the last while the next is on its way.
        with k.loop((depth + 2 * tile.depth - 1) // tile.depth) as i:
            fetched = [fetch(side, i * tile.depth) for side in (0, 1)]
            with k.when(i > 0):
                sums.add_products(*panels)
            k.barrier()
            for panel, values in zip(panels, fetched):
                panel.fill(values)
            k.barrier()

        for row, column, value in sums.results(math.gcd(p.columns, LANES)):
            row, column = origins[0] + row, origins[1] + column
            offset, exists = p.result(product, row, column)
            with k.when(exists & (row < p.rows) & (column < p.columns)):
                k.store(args[self.out] + (part * math.prod(self.conv.shape) + offset), value)
        return k


class _Sums:
    """A thread's results. Its vectors are spread over the tile, so that threads read neighbouring ones."""

    def __init__(self, k: Kernel, tile: Tile, dtype: DType) -> None:
        self.k, self.depth = k, tile.depth
        down, across = tile.rows // tile.thread_rows, tile.columns // tile.thread_columns
        self.height, self.width = min(LANES, tile.thread_rows), min(LANES, tile.thread_columns)
        y, x = unravel(k.thread, (down, across))
        self.rows = [y * self.height + i for i in range(0, tile.rows, down * self.height)]
        self.columns = [x * self.width + j for j in range(0, tile.columns, across * self.width)]
        cells = itertools.product(self.rows, range(self.height), self.columns)
        self.totals = {cell: k.variable(const(0, dtype), self.width) for cell in cells}

    def add_products(self, left: _Panel, right: _Panel) -> None:
        k = self.k
        with k.loop(self.depth) as term:
            a = {row: k.load(left.at(row, term), self.height) for row in self.rows}
            b = {column: k.load(right.at(column, term), self.width) for column in self.columns}
            for (row, lane, column), total in self.totals.items():
                k.set(total, k.get(total) + shuffle(a[row], a[row], [lane]) * b[column])

    def results(self, lanes: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Rows and columns in the tile, and the vectors of at most `lanes` that start there."""
        lanes = min(lanes, self.width)
        for (row, lane, column), total in self.totals.items():
            value = self.k.get(total)
            for j in range(0, self.width, lanes):
                yield row + lane, column + j, shuffle(value, value, range(j, j + lanes))
