"""A GEMM microkernel for Intel's Advanced Matrix Extensions (AMX), with an emulation of each instruction.

AMX has eight *tile registers*, each of up to 16 rows of 16 words. One `tdpbf16ps` adds A @ B to C, where A
and B hold pairs of bfloat16 numbers and C holds float32 sums. The microkernel keeps 2x2 tiles of C in
registers, so that it loads only one tile for each multiplication:

             B0    B1
      A0  [  C00   C01  ]
      A1  [  C10   C11  ]

The emulations follow the pseudocode in Intel's Software Developer's Manual.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, as_index, const
from cnnctl.kernels.bfloat16 import split_pair
from cnnctl.kernels.language import Kernel, Pointer

SIDE = 16  # A tile has this many words in a row, and at most this many rows.
WORD_BYTES = 4
TILES_PER_SIDE = 2
C_TILES, A_TILES, B_TILES = ((0, 1), (2, 3)), (4, 5), (6, 7)
TILE_COUNT = 8
# The configuration holds the palette, then the bytes in a row of each tile, and then the rows of each tile.
CONFIGURATION = struct.Struct("<B15x8H16x8B8x")
ROW_COUNTS_OFFSET = 48
PALETTE = 1


class TileRegisters:
    """Records the instructions of AMX. The emulation keeps the registers in scratch memory."""

    def __init__(self, k: Kernel) -> None:
        self.k = k
        self._configuration = k.array("shared", DType.uint8, CONFIGURATION.size)
        self._emulated = k.array("shared", DType.float32, TILE_COUNT * SIDE * SIDE)

    @contextlib.contextmanager
    def configure(self, height: int) -> Iterator[None]:
        """Give the tiles of A and C `height` rows inside the block, and release the registers after it."""
        rows = [SIDE if tile in B_TILES else height for tile in range(TILE_COUNT)]
        for offset, byte in enumerate(CONFIGURATION.pack(PALETTE, *[SIDE * WORD_BYTES] * TILE_COUNT, *rows)):
            self.k.store(self._configuration + offset, byte)
        with self._call("ldtilecfg", self._configuration):
            pass  # The other emulations read the configuration where it lies.
        yield
        with self._call("tilerelease"):
            pass

    def zero(self, tile: int) -> None:
        with self._call("tilezero", tile), self._loop_rows(tile) as row:
            self.k.store(self._locate(tile, row), 0, SIDE)

    def load(self, tile: int, start: Pointer, stride: int) -> None:
        """Fill a tile from rows that lie `stride` words apart."""
        stride_bytes = as_index(stride * WORD_BYTES)
        with self._call("tileloadd64", tile, start, stride_bytes), self._loop_rows(tile) as row:
            self.k.store(self._locate(tile, row), self.k.load(start + row * stride, SIDE))

    def store(self, tile: int, start: Pointer, stride: int) -> None:
        stride_bytes = as_index(stride * WORD_BYTES)
        with self._call("tilestored64", tile, start, stride_bytes), self._loop_rows(tile) as row:
            self.k.store(start + row * stride, self.k.load(self._locate(tile, row), SIDE))

    def multiply_add(self, c: int, a: int, b: int) -> None:
        """Add A @ B to C. The products of the pairs' first numbers are summed apart from the second ones'."""
        k = self.k
        with self._call("tdpbf16ps", c, a, b), self._loop_rows(c) as row:
            sums = [k.variable(const(0, DType.float32), SIDE) for _ in range(2)]
            with self._loop_rows(b) as d:
                a_pair, b_pairs = k.load(self._locate(a, row) + d), k.load(self._locate(b, d), SIDE)
                for total, x, y in zip(sums, split_pair(a_pair), split_pair(b_pairs)):
                    k.set(total, x * y + k.get(total))
            target = self._locate(c, row)
            k.store(target, k.load(target, SIDE) + (k.get(sums[0]) + k.get(sums[1])))

    def _call(self, name: str, *arguments: int | Pointer | Expr) -> contextlib.AbstractContextManager[None]:
        """Record an instruction, and open its emulation. An integer is the number of a tile."""
        typed = [const(each, DType.uint8) if isinstance(each, int) else each for each in arguments]
        return self.k.intrinsic(f"llvm.x86.{name}", "amx-bf16", typed)

    def _loop_rows(self, tile: int) -> contextlib.AbstractContextManager[Expr]:
        return self.k.loop(self.k.load(self._configuration + ROW_COUNTS_OFFSET + tile))

    def _locate(self, tile: int, row: Expr) -> Pointer:
        return self._emulated + (tile * SIDE + row) * SIDE


class TileMicrokernel:
    """Generates the code for `rows` by `columns` tiles of C, whose sums start at zero."""

    def __init__(self, registers: TileRegisters, rows: int, columns: int) -> None:
        self.registers, self.columns = registers, columns
        self.sums = [tiles[:columns] for tiles in C_TILES[:rows]]
        for tiles in self.sums:
            for tile in tiles:
                registers.zero(tile)

    def multiply_add(
        self, a: Sequence[Pointer], a_stride: int, b: Pointer, b_stride: int, depth: int
    ) -> None:
        """Add A @ B. `a` has the start of each row of tiles, and `depth` is a multiple of 16 pairs."""
        registers = self.registers
        with registers.k.loop(depth, SIDE) as d:
            for j in range(self.columns):
                registers.load(B_TILES[j], b + d * b_stride + j * SIDE, b_stride)
            for a_tile, start, tiles in zip(A_TILES, a, self.sums):
                registers.load(a_tile, start + d, a_stride)
                for b_tile, c_tile in zip(B_TILES, tiles):
                    registers.multiply_add(c_tile, a_tile, b_tile)

    def store(self, c: Sequence[Pointer], stride: int) -> None:
        """Write whole tiles to C. `c` has the start of each row of tiles."""
        for start, tiles in zip(c, self.sums):
            for j, tile in enumerate(tiles):
                self.registers.store(tile, start + j * SIDE, stride)
