"""Cache blocking: cuts a convolution's pixels into blocks, and groups those into partitions for threads."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from cnnctl.graph.expr import Expr
from cnnctl.graph.ops import Pair
from cnnctl.graph.tensor import Shape, unravel
from cnnctl.kernels.cpu.conv.axis import ConvAxes
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.sizes import ceil_div

MAX_BLOCKS_PER_AXIS = 512  # This bounds the search for a block's shape.
BLOCK_OVERHEAD = 0.03  # Starting a block costs about this fraction of computing the largest one allowed.


@dataclass(frozen=True)
class PixelBlocks:
    """A `grid` of equal blocks, each of `extent` cells along the axes (images, rows, columns).

    Blocks are numbered in row-major order. Those at the far edges may reach past the feature map.
    """

    extent: Shape
    grid: Shape

    @property
    def cells(self) -> int:
        """The number of cells in one block."""
        return math.prod(self.extent)

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def locate(self, number: Expr) -> list[Expr]:
        """Return the image, row and column of a block's first cell."""
        return [i * size for i, size in zip(unravel(number, self.grid), self.extent)]

    def choose_partitions(self, limit: int) -> int:
        """Choose into how many partitions, at most `limit`, to divide the blocks.

        Threads finish together if the count is even and the partitions are about equally long. Among such
        counts, the largest is taken.
        """

        def rank(partitions: int) -> tuple[bool, float]:
            is_odd = partitions % 2 == 1 and partitions < self.count
            padded_count = ceil_div(self.count, partitions) * partitions
            return is_odd, padded_count // (self.count / 16)  # An imbalance below 1/16 does not matter.

        most = min(self.count, limit)
        return min(range(most, most // 2, -1), key=rank)

    def find_first(self, partition: Expr, partitions: int) -> Expr:
        """Return the number of a partition's first block."""
        return partition * self.count // partitions

    def loop_partition(self, k: Kernel, partition: Expr, partitions: int) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a partition's blocks. Yield each block's index in the partition, and its number."""
        first, stop = self.find_first(partition, partitions), self.find_first(partition + 1, partitions)
        with k.loop(self.count // partitions if self.count % partitions == 0 else stop - first) as i:
            yield i, first + i


@functools.cache
def choose_pixel_blocks(
    cells: Shape, limit: int, axes: ConvAxes, winograd_tile: Pair, copy_cost: float, run_cost: float
) -> PixelBlocks:
    """Cut a grid of `cells` into the cheapest blocks that have at most `limit` cells each.

    Square blocks copy the fewest halo pixels, but wide blocks have longer contiguous runs, and blocks that
    divide the grid waste nothing at its edges. Computing one cell costs 1, copying one source pixel costs
    `copy_cost`, and starting a contiguous run costs `run_cost`.
    """
    images, rows, columns = map(_list_block_sizes, cells)
    source_heights = {h: axes[0].count_window_pixels(h * winograd_tile[0]) for h in rows}
    source_widths = {w: axes[1].count_window_pixels(w * winograd_tile[1]) for w in columns}

    def estimate_cost(extent: Shape) -> float:
        n, h, w = extent
        copied_pixels = n * source_heights[h] * source_widths[w]
        if (h, w) == cells[1:]:
            runs = 1  # Whole images follow one another in memory.
        elif w == cells[2]:
            runs = n
        else:
            runs = n * h
        overhead = run_cost * runs + BLOCK_OVERHEAD * limit
        blocks = math.prod(map(ceil_div, cells, extent))
        return blocks * (n * h * w + copy_cost * copied_pixels + overhead)

    areas = [(h, w) for h in rows for w in columns if h * w <= limit]
    candidates = [(n, h, w) for n in images for h, w in areas if n * h * w <= limit]
    extent = min(candidates, key=estimate_cost)
    return PixelBlocks(extent, tuple(map(ceil_div, cells, extent)))


def _list_block_sizes(size: int) -> list[int]:
    """List, in rising order, the smallest block size that cuts an axis into 1, 2, 3 and more blocks."""
    counts = range(1, min(size, MAX_BLOCKS_PER_AXIS) + 1)
    return sorted({1, *(ceil_div(size, count) for count in counts)})
