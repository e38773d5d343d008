"""Tensors: a shape and a type, with no values. Feature maps are (batch, height, width, channels)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, as_index, indices, node

Shape = tuple[int, ...]


@dataclass(eq=False, repr=False)
class Tensor:
    """A dense row-major array.

    A persistent tensor has a buffer of its own that outlives the step. Any other is written by one op
    and lives in the pool. A view shares the elements of its `base`, from `offset` on.
    """

    shape: Shape
    dtype: DType
    name: str = ""
    persistent: bool = False
    base: Tensor | None = None
    offset: int = 0
    constant: bool = False  # persistent, and never written once a plan that reads it has been linked

    def __repr__(self) -> str:
        return f"{self.name}<{self.dtype.name} {'x'.join(map(str, self.shape))}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def root(self) -> Tensor:
        """The tensor that owns the storage."""
        return self if self.base is None else self.base.root

    @property
    def start(self) -> int:
        """Where the elements start among the root's."""
        return 0 if self.base is None else self.base.start + self.offset

    @property
    def byte_offset(self) -> int:
        return self.start * self.dtype.itemsize

    def overlaps(self, other: Tensor) -> bool:
        """Parameters share their buffers, so roots alone do not tell."""
        return self.root is other.root and -self.size < self.start - other.start < other.size

    def view(self, shape: Shape, offset: int = 0) -> Tensor:
        assert offset + math.prod(shape) <= self.size
        return Tensor(shape, self.dtype, self.name, base=self, offset=offset)

    def move_into(self, home: Tensor, offset: int) -> None:
        """Become a view of `home`. This is how parameters and their gradients join flat buffers."""
        assert self.base is None and self.dtype is home.dtype and offset + self.size <= home.size
        self.base, self.offset = home, offset

    def at(self, *position: Value) -> Expr:
        """The element at `position`, which must lie inside: clamp it and mask the value with `where`.

        As in NumPy's broadcasting, leading indices and those of one-element axes are ignored.
        """
        own = position[len(position) - len(self.shape) :] if len(position) > len(self.shape) else position
        assert len(own) == len(self.shape), f"{self} indexed by {position}"
        args = tuple(as_index(i if size > 1 else 0) for i, size in zip(own, self.shape))
        return node("load", self.dtype.widened, args, self)

    def over(self, shape: Sequence[int]) -> Expr:
        """The element at the current position of an op that runs over `shape`."""
        return self.at(*indices(shape))


def flat_offset(shape: Sequence[int], position: Sequence[Value]) -> Expr:
    offset = as_index(0)
    for size, i in zip(shape, position):
        offset = offset * size + i
    return offset


def unravel(offset: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The position whose `flat_offset` this is."""
    return tuple(offset // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
