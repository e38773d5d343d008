"""Cuts a convolution's pixels into boxes that fit a cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from cnnctl.graph.expr import Expr
from cnnctl.graph.ops import Pair
from cnnctl.graph.tensor import Shape, unravel
from cnnctl.kernels.cpu.slides import Slides
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.sizes import ceil_div


@dataclass(frozen=True)
class Boxes:
    """A grid of equal boxes over (images, rows, columns) of cells. Those at the far edges may stick out."""

    extent: Shape
    grid: Shape

    @property
    def cells(self) -> int:
        return math.prod(self.extent)

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def shares(self, most: int) -> int:
        """Into how many runs of boxes to split the work, preferring runs of equal length."""
        options = range(min(self.count, most), min(self.count, most) // 2, -1)
        return min(
            options,
            key=lambda n: (n % 2 and n < self.count, ceil_div(self.count, n) * n // (self.count / 16)),
        )

    def of_share(self, k: Kernel, share: Expr, shares: int) -> Iterator[tuple[Expr, Expr]]:
        """Loops over one run. Gives each box's place in the run, and its number."""
        first, stop = share * self.count // shares, (share + 1) * self.count // shares
        with k.loop(self.count // shares if self.count % shares == 0 else stop - first) as i:
            yield i, first + i

    def corner(self, number: Expr) -> list[Expr]:
        return [cell * size for cell, size in zip(unravel(number, self.grid), self.extent)]


@functools.cache
def cut(cells: Shape, limit: int, slides: Slides, tile: Pair, staging: float, run: float) -> Boxes:
    """The boxes of at most `limit` cells that cost least. Here a cell is a `tile` of the slides' cells.

    In units of a cell's cost, `staging` is a staged pixel's and `run` that of a break in a row of cells.
    """

    def cost(extent: Shape) -> float:
        n, h, w = extent
        staged = n * heights[h] * widths[w]
        runs = 1 if (h, w) == cells[1:] else n if w == cells[2] else n * h
        loop_overheads = run * runs + 0.03 * limit
        return math.prod(map(ceil_div, cells, extent)) * (n * h * w + staging * staged + loop_overheads)

    images, rows, columns = (
        {ceil_div(size, parts) for parts in range(1, min(size, 512) + 1)} | {1} for size in cells
    )
    heights, widths = (
        {n: s.span(n * m) for n in sizes} for s, sizes, m in zip(slides, (rows, columns), tile)
    )
    options = [
        (n, h, w) for w in columns for h in rows if h * w <= limit for n in images if n * h * w <= limit
    ]
    extent = min(sorted(options), key=cost)
    return Boxes(extent, tuple(map(ceil_div, cells, extent)))
