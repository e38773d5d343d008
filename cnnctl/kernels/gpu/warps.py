"""What tensor cores add to the kernel language: instructions that the 32 threads of a warp run together.

They work on words that each hold two neighbouring 16-bit floats. Of an 8 by 8 block, thread t of the warp
has the word at line t // 4 and elements 2 * (t % 4) and the next. All threads must reach each instruction.
"""

from __future__ import annotations

from dataclasses import dataclass

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, node
from cnnctl.kernels.language import Kernel, Pointer, Read, Write

WARP, BLOCK = 32, 8


@dataclass(frozen=True)
class BlocksRead(Read):
    transposed: bool


class WarpKernel(Kernel):
    def load_words(self, pointer: Pointer, count: int) -> Expr:
        """Pairs of halves as they lie. Nothing is converted, so nothing waits for the load."""
        return self._read(pointer, DType.uint32, count)

    def store_words(self, pointer: Pointer, words: Expr) -> None:
        self._block.append(Write(pointer, words, words.lanes))

    def load_blocks(self, line: Pointer, transposed: bool) -> Expr:
        """A word of each of four blocks in shared memory. Thread t points to line t % 8 of block t // 8."""
        result = node("name", DType.uint32, attr=self._name("v"), lanes=4)
        self._block.append(BlocksRead(result, line, transposed))
        return result


def multiply_add(dtype: DType, left: Expr, right: Expr, total: Expr) -> Expr:
    """PTX's mma.m16n8k16: adds to 16 by 8 sums the product of 16 by 16 and 16 by 8 halves.

    `left` has the blocks of rows by terms, rows changing first, and `right` the two of columns by terms.
    `total` has a pair of float32 from each of its two blocks.
    """
    return node("mma", DType.float32, (left, right, total), dtype, lanes=4)
