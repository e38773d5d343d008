"""Symbolic tensors, which have a shape and a type but no values. Feature maps are NHWC."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import NEVER, Expr, Value, as_index, indices, node, where
from cnnctl.graph.maths import clamp

Shape = tuple[int, ...]


@dataclass(eq=False, repr=False)
class Tensor:
    """A dense row-major array.

    A persistent tensor has a buffer of its own that outlives the step. Any other tensor is a temporary,
    which lives in the memory pool. A view shares the elements of its `base`, starting at `offset`.

    A channel slice is the one kind of view that is not dense: its pixels lie `pitch` elements apart.
    """

    shape: Shape
    dtype: DType
    name: str = ""
    persistent: bool = False
    base: Tensor | None = None
    offset: int = 0
    constant: bool = False  # It is persistent, and is not written after a plan that reads it is linked.
    is_moved: bool = False  # It began as a tensor of its own, and has moved into a flat buffer.
    pitch: int = 0  # It is 0 for every tensor but a channel slice.

    def __repr__(self) -> str:
        return f"{self.name}<{self.dtype.name} {'x'.join(map(str, self.shape))}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def storage_shape(self) -> Shape:
        """The shape by which a position turns into an offset from the first element."""
        return (*self.shape[:-1], self.pitch) if self.pitch else self.shape

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, with any that lie between them."""
        return math.prod(self.storage_shape) - (self.pitch and self.pitch - self.shape[-1])

    @property
    def root(self) -> Tensor:
        """The tensor that owns the storage."""
        return self if self.base is None else self.base.root

    @property
    def origin(self) -> Tensor:
        """The tensor of which this is a view. Unlike `root`, it tells the members of a flat buffer apart."""
        return self if self.base is None or self.is_moved else self.base.origin

    @property
    def start(self) -> int:
        """The index of the first element within the root."""
        return 0 if self.base is None else self.base.start + self.offset

    @property
    def byte_offset(self) -> int:
        return self.start * self.dtype.itemsize

    def overlaps(self, other: Tensor) -> bool:
        """Whether the two share an element. Parameters have one root, yet do not overlap."""
        return self.root is other.root and -self.span < self.start - other.start < other.span

    def view(self, shape: Shape, offset: int = 0) -> Tensor:
        assert offset + math.prod(shape) <= self.size and (not self.pitch or shape == self.shape)
        return Tensor(shape, self.dtype, self.name, base=self, offset=offset, pitch=self.pitch)

    def slice_channels(self, first: int, count: int) -> Tensor:
        """Return a view of some channels. Only a back end that `has_channel_slices` can take it."""
        assert first + count <= self.shape[-1]
        shape, pitch = (*self.shape[:-1], count), self.storage_shape[-1]
        return Tensor(shape, self.dtype, self.name, base=self, offset=first, pitch=pitch)

    def make_temporary(self) -> Tensor:
        """Return a new temporary tensor with the same shape, type and name."""
        return Tensor(self.shape, self.dtype, self.name)

    def move_into(self, home: Tensor, offset: int) -> None:
        """Become a view of `home`. This is how parameters and their gradients join flat buffers."""
        assert self.base is None and self.dtype is home.dtype and offset + self.size <= home.size
        self.base, self.offset, self.is_moved = home, offset, True

    def at(self, *position: Value) -> Expr:
        """Load the element at `position`.

        The position must lie inside the tensor. If it may not, clamp it and mask the value with `where`. As
        in NumPy's broadcasting, extra leading indices and the indices of one-element axes are ignored.
        """
        own = position[len(position) - len(self.shape) :] if len(position) > len(self.shape) else position
        assert len(own) == len(self.shape), f"{self} indexed by {position}"
        args = tuple(as_index(i if size > 1 else 0) for i, size in zip(own, self.shape))
        return node("load", self.dtype.widened, args, self)

    def over(self, shape: Sequence[int]) -> Expr:
        """Load the element at the current position of an op that runs over `shape`."""
        return self.at(*indices(shape))


def is_elementwise(load: Expr, shape: Shape) -> bool:
    """Whether, in an op over `shape`, the load reads its tensor at the op's own position or broadcasts it."""
    tensor = load.attr
    broadcasts = all(own in (1, size) for own, size in zip(tensor.shape[::-1], shape[::-1]))
    return broadcasts and len(tensor.shape) <= len(shape) and load is tensor.over(shape)


def load_or_zero(tensor: Tensor, position: Sequence[Expr], is_valid: Expr = ~NEVER) -> Expr:
    """Load an element. The result is zero where the position is outside the tensor or `is_valid` is false."""
    for i, size in zip(position, tensor.shape):
        is_valid &= (i >= 0) & (i < size)
    clamped = [clamp(i, 0, size - 1) for i, size in zip(position, tensor.shape)]
    return where(is_valid, tensor.at(*clamped), 0)


def flat_offset(shape: Sequence[int], position: Sequence[Value]) -> Expr:
    """Return the row-major offset of `position` in an array of `shape`."""
    offset = as_index(0)
    for size, i in zip(shape, position):
        offset = offset * size + i
    return offset


def unravel(offset: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """Return the position at a row-major offset. This is the inverse of `flat_offset`."""
    return tuple(offset // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
