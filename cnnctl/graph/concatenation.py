"""The formula that concatenates feature maps along their channels, and how passes recognise it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from cnnctl.graph.expr import Expr, indices
from cnnctl.graph.maths import clamp, where
from cnnctl.graph.ops import Map, Op
from cnnctl.graph.tensor import Tensor


def list_starts(parts: Sequence[Tensor]) -> list[int]:
    """Return the channel of the concatenation at which each part begins."""
    return list(accumulate((part.shape[-1] for part in parts[:-1]), initial=0))


def concatenate(parts: Sequence[Tensor]) -> Expr:
    """Return the formula of the concatenation at the current position."""
    *pixel, c = indices((*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)))
    starts = list_starts(parts)
    # Every part is read, so the channel is clamped to stay inside each of them.
    result, *others = (x.at(*pixel, clamp(c - start, 0, x.shape[-1] - 1)) for x, start in zip(parts, starts))
    for value, start in zip(others, starts[1:]):
        result = where(c < start, result, value)
    return result


def is_concatenation(op: Op) -> bool:
    """Whether all that `op` does is to store the concatenation of `op.reads`, in that order."""
    if not isinstance(op, Map) or len(op.stores) != 1 or len(op.shape) != 4 or len(op.reads) < 2:
        return False
    (store,), parts = op.stores, op.reads
    fits = all(x.shape[:-1] == op.shape[:3] and x.dtype is store.target.dtype for x in parts)
    return fits and store.target.shape == op.shape and store.value is concatenate(parts)
