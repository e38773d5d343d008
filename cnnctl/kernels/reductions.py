"""Two-stage reductions: each group of a launch writes a partial result, and then a map combines them.

No two groups write the same element. So no atomic operation is needed, and the order of a sum is fixed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cnnctl.graph.dtypes import is_float
from cnnctl.graph.expr import Expr, const
from cnnctl.graph.maths import maximum
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Shape, Tensor

LOWEST_INTEGER = 1 - 2**31  # In C, the literal for one less would have a wider type than int.


def make_identity(store: Store) -> Expr:
    """Return the value that a store's reduction starts from: 0 for a sum, the lowest for a maximum."""
    dtype = store.target.dtype.widened
    lowest = -math.inf if is_float(dtype) else LOWEST_INTEGER
    return const(0 if store.reduce == "sum" else lowest, dtype)


def combine(store: Store, total: Expr, value: Expr) -> Expr:
    """Return the running `total` of a store's reduction after one more `value`."""
    value = value.to(total.dtype)
    return total + value if store.reduce == "sum" else maximum(total, value)


def split_reduction(stores: Sequence[Store], shape: Shape, layer: str) -> tuple[list[Tensor], list[Map]]:
    """Return a tensor for each store's partial results, and a list with the map that combines them.

    `shape` is the shape of the stores' targets, except that each reduced axis has the number of partial
    results. If there is only one, and no target has a narrow type, the targets themselves serve and the list
    is empty.
    """
    size = math.prod(shape)
    if all(s.target.size == size and s.target.dtype is s.target.dtype.widened for s in stores):
        return [store.target.view(shape) for store in stores], []
    partials = [Tensor(shape, store.target.dtype.widened, layer) for store in stores]
    is_split = stores[0].target.size < size  # If not, the map only converts the type.
    final_stores = tuple(
        Store(store.target, partial.over(shape), store.reduce if is_split else None)
        for store, partial in zip(stores, partials)
    )
    return partials, [Map(shape, final_stores, layer)]
