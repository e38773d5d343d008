"""The formula that concatenates tensors, by default along their channels, and how passes recognise it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from cnnctl.graph.expr import Expr, indices
from cnnctl.graph.maths import clamp, where
from cnnctl.graph.ops import Map, Op
from cnnctl.graph.tensor import Shape, Tensor


def list_starts(parts: Sequence[Tensor], axis: int = -1) -> list[int]:
    """Return the index along `axis` at which each part begins in the concatenation."""
    return list(accumulate((part.shape[axis] for part in parts[:-1]), initial=0))


def compute_joined_shape(parts: Sequence[Tensor], axis: int = -1) -> Shape:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return tuple(shape)


def concatenate(parts: Sequence[Tensor], axis: int = -1) -> Expr:
    """Return the formula of the concatenation at the current position."""
    position, starts = indices(compute_joined_shape(parts, axis)), list_starts(parts, axis)

    def read(part: Tensor, start: int) -> Expr:
        # Every part is read, so the index is clamped to stay inside each of them.
        inside = list(position)
        inside[axis] = clamp(position[axis] - start, 0, part.shape[axis] - 1)
        return part.at(*inside)

    result, *others = map(read, parts, starts)
    for value, start in zip(others, starts[1:]):
        result = where(position[axis] < start, result, value)
    return result


def is_concatenation(op: Op) -> bool:
    """Whether all that `op` does is to store the concatenation of `op.reads`, in that order."""
    if not isinstance(op, Map) or len(op.stores) != 1 or len(op.shape) != 4 or len(op.reads) < 2:
        return False
    (store,), parts = op.stores, op.reads
    fits = all(x.shape[:-1] == op.shape[:3] and x.dtype is store.target.dtype for x in parts)
    return fits and store.target.shape == op.shape and store.value is concatenate(parts)
