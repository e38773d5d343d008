"""Depthwise convolution: each channel has its own filter, so lanes are channels and nothing is packed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from cnnctl.graph.expr import Expr, const
from cnnctl.graph.ops import Pair
from cnnctl.kernels.cpu.filter_pass import FilterPass
from cnnctl.kernels.cpu.loops import nest, pieces
from cnnctl.kernels.cpu.map_pass import MapPass
from cnnctl.kernels.cpu.slabs import Slab
from cnnctl.kernels.cpu.template import Work
from cnnctl.kernels.cpu.vectors import write_sums
from cnnctl.kernels.language import Pointer, Variable

Reader = Callable[[int, int], Expr]


def _reader(slab: Slab, corner: Pointer, lanes: int) -> Reader:
    """Loads a pixel near `corner` once, however many taps of neighbouring cells meet it."""
    return functools.cache(lambda y, x: slab.k.load(corner + slab.at(0, y, x).offset, lanes))


class Depthwise(MapPass):
    def core(self, work: Work) -> None:
        k, (rows, columns), (images, height, width) = work.k, self.slides, self.boxes.extent
        with k.routine(), nest(k, (images, height)) as (n, y):
            for c, lanes in work.result.channels.pieces(k, self.lanes):
                for x, cells in pieces(k, width, max(1, 4 // (rows.phases * columns.phases))):
                    read = _reader(work.source, work.source.at(n, y * rows.step, x * columns.step) + c, lanes)
                    sums = self._sums(work, read, c, lanes, cells)
                    for i, j in itertools.product(range(rows.phases), range(cells * columns.phases)):
                        target = work.result.at(n, y * rows.phases + i, x * columns.phases + j) + c
                        k.store(target, sums.get((i, j), 0), lanes)

    def _sums(self, work: Work, read: Reader, c: Expr, lanes: int, cells: int) -> dict[Pair, Expr]:
        rows, columns = self.slides
        sums: dict[Pair, Expr] = {}
        for (row, i, y), (phase, j, x) in itertools.product(rows.taps(), columns.taps()):
            weight = work.k.load(work.args.element(self.weight, (i, j, 0, c)), lanes)
            for cell in range(cells):
                place, term = (row, cell * columns.phases + phase), read(y, cell * columns.step + x) * weight
                sums[place] = sums[place] + term if place in sums else term
        return sums


class DepthwiseFilter(FilterPass):
    def core(self, work: Work, gradient: Pointer, adding: Expr) -> None:
        k, (rows, columns) = work.k, self.slides
        fitting = max(1, (self.target.registers - 4) // columns.kernel)  # rows of taps, as sums in registers
        with k.routine():
            for c, lanes in work.result.channels.pieces(k, self.lanes):
                for first, count in pieces(k, rows.kernel, fitting):
                    start = gradient + first * columns.kernel * self.tap_stride + c
                    sums = self._sums(work, first, count, c, lanes)
                    write_sums(
                        k, [(start + i * self.tap_stride, x, lanes) for i, x in enumerate(sums)], adding
                    )

    def _sums(self, work: Work, first: Expr, count: int, c: Expr, lanes: int) -> list[Variable]:
        """For so many rows of taps."""
        k, (rows, columns) = work.k, self.slides
        taps = list(itertools.product(range(count), range(columns.kernel)))
        sums = [k.variable(const(0, self.dtype), lanes) for _ in taps]
        with nest(k, self.boxes.extent) as (n, y, x):
            corner = work.source.at(n, y * rows.step + first * rows.dilation, x * columns.step) + c
            read, factor = _reader(work.source, corner, lanes), k.load(work.result.at(n, y, x) + c, lanes)
            for (i, j), total in zip(taps, sums):
                k.set(total, read(i * rows.dilation, j * columns.dilation) * factor + k.get(total))
        return sums
