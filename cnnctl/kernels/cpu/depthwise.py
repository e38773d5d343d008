"""Depthwise convolution: each channel has its own filter, so lanes are channels and nothing is packed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from cnnctl.graph.expr import Expr, const
from cnnctl.kernels.cpu.loops import nest, pieces
from cnnctl.kernels.cpu.slabs import Slab
from cnnctl.kernels.cpu.template import FilterPass, MapPass
from cnnctl.kernels.cpu.vectors import write_sums
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Pointer


def _reader(slab: Slab, corner: Pointer, lanes: int) -> Callable[[int, int], Expr]:
    """Loads a pixel near `corner` once, however many taps of neighbouring cells meet it."""
    return functools.cache(lambda y, x: slab.k.load(corner + slab.at(0, y, x).offset, lanes))


class Depthwise(MapPass):
    def core(self, args: Arguments, source: Slab, result: Slab) -> None:
        k, (rows, columns), (images, height, width) = args.kernel, self.slides, self.boxes.extent
        with nest(k, (images, height)) as (n, y):
            for c, lanes in result.channels.pieces(k, self.lanes):
                for x, cells in pieces(k, width, max(1, 4 // (rows.phases * columns.phases))):
                    read = _reader(source, source.at(n, y * rows.step, x * columns.step) + c, lanes)
                    sums = self._sums(args, read, c, lanes, cells)
                    for i, j in itertools.product(range(rows.phases), range(cells * columns.phases)):
                        target = result.at(n, y * rows.phases + i, x * columns.phases + j) + c
                        k.store(target, sums.get((i, j), 0), lanes)

    def _sums(
        self, args: Arguments, read: Callable[[int, int], Expr], c: Expr, lanes: int, cells: int
    ) -> dict[tuple[int, int], Expr]:
        rows, columns = self.slides
        sums: dict[tuple[int, int], Expr] = {}
        for (row, i, y), (phase, j, x) in itertools.product(rows.taps(), columns.taps()):
            weight = args.kernel.load(args.element(self.weight, (i, j, 0, c)), lanes)
            for cell in range(cells):
                place, term = (row, cell * columns.phases + phase), read(y, cell * columns.step + x) * weight
                sums[place] = sums[place] + term if place in sums else term
        return sums


class DepthwiseFilter(FilterPass):
    def core(self, source: Slab, result: Slab, gradient: Pointer, adding: Expr) -> None:
        k, (rows, columns) = source.k, self.slides
        at_once = max(
            1, (self.target.registers - 4) // columns.kernel
        )  # rows of taps whose sums fit registers
        for c, lanes in result.channels.pieces(k, self.lanes):
            for first, count in pieces(k, rows.kernel, at_once):
                taps = list(itertools.product(range(count), range(columns.kernel)))
                sums = {tap: k.variable(const(0, self.dtype), lanes) for tap in taps}
                with nest(k, self.boxes.extent) as (n, y, x):
                    corner = source.at(n, y * rows.step + first * rows.dilation, x * columns.step) + c
                    read, factor = _reader(source, corner, lanes), k.load(result.at(n, y, x) + c, lanes)
                    for (i, j), total in sums.items():
                        k.set(total, read(i * rows.dilation, j * columns.dilation) * factor + k.get(total))
                targets = {
                    (i, j): self.gradient_row(gradient, (first + i) * columns.kernel + j, 0) + c
                    for i, j in taps
                }
                write_sums(k, [(targets[tap], total, lanes) for tap, total in sums.items()], adding)
