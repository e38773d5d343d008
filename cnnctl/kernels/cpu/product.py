"""The matrix product that every convolution but the depthwise one is made of."""

from __future__ import annotations

from collections.abc import Sequence

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import NEVER, Expr, const
from cnnctl.kernels.cpu.loops import ceil_div, pieces
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.cpu.vectors import write_sums
from cnnctl.kernels.language import Kernel, Pointer

MOST_ROWS = 12
MOST_SCATTERED_ROWS = 8  # rows that are not evenly spaced each need an address register


def tile_rows(target: Target, vectors: int, scattered: bool = False) -> int:
    """How many rows of sums fit in registers, beside a row of B and one element of A."""
    return min((target.registers - vectors - 1) // vectors, MOST_SCATTERED_ROWS if scattered else MOST_ROWS)


def tile_widths(target: Target, columns: int, dtype: DType) -> list[int]:
    """Vectors per row of a tile, for a result with so many columns, best first."""
    total = ceil_div(columns, target.lanes(dtype))
    usual = (2, 3) if target.registers < 32 else (4, 3, 2)
    # A last panel of one vector loads as often as it multiplies.
    return sorted({min(v, total): None for v in usual}, key=lambda v: (total % v == 1, total % v != 0))


class Tile:
    """A few rows and `width` columns of A @ B, held in registers.

    Rows of B are read in whole vectors, so they must be padded; what the padding holds does not matter.
    """

    def __init__(self, k: Kernel, rows: int, width: int, lanes: int, dtype: DType) -> None:
        self.k, self.width, self.lanes = k, width, lanes
        self.columns = range(0, width, lanes)
        self.sums = [[k.variable(const(0, dtype), lanes) for _ in self.columns] for _ in range(rows)]

    def multiply(self, a: Sequence[Pointer], a_step: int, b: Pointer, b_step: int, depth: int) -> None:
        """Add `depth` terms. `a` gives each row's first element."""
        for start, count in pieces(self.k, depth, depth if depth <= 4 else 2):
            for d in range(count):
                self._add([row + (start + d) * a_step for row in a], b + (start + d) * b_step)

    def _add(self, a: Sequence[Pointer], b: Pointer) -> None:
        k = self.k
        row_of_b = [k.load(b + column, self.lanes) for column in self.columns]
        for element, sums in zip(a, self.sums):
            factor = k.load(element)
            for total, part in zip(sums, row_of_b):
                k.set(total, factor * part + k.get(total))

    def store(self, c: Sequence[Pointer], adding: Expr = NEVER) -> None:
        """Write each row, on top of what is there where `adding` holds."""
        cells = [
            (row + column, total, min(self.lanes, self.width - column))
            for row, sums in zip(c, self.sums)
            for column, total in zip(self.columns, sums)
        ]
        write_sums(self.k, cells, adding)
