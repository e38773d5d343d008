"""Feature maps as matrices in scratch memory, with one row for each pixel."""

from __future__ import annotations

from typing import NamedTuple

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value
from cnnctl.kernels.language import Kernel, Pointer


class Pixels(NamedTuple):
    """Consecutive pixels of a feature map, numbered through all its images. There are at most `limit`."""

    first: Expr
    length: Expr
    limit: int


class Matrix(NamedTuple):
    """A matrix whose rows lie `stride` elements apart."""

    start: Pointer
    stride: int

    @classmethod
    def allocate(cls, k: Kernel, dtype: DType, rows: int, stride: int) -> Matrix:
        return cls(k.array("shared", dtype, rows * stride), stride)

    def at(self, row: Value, column: Value = 0) -> Pointer:
        return self.start + row * self.stride + column

    def from_column(self, column: Value) -> Matrix:
        """Return the part of the matrix that starts at this column."""
        return Matrix(self.start + column, self.stride)
