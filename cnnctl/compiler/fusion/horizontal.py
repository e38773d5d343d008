"""Horizontal fusion: a map is merged into an earlier op over the same shape, called its host.

The merged op reads shared operands once, and passes the host's results on in registers. If the host is a
convolution, the map becomes its epilogue. This is where batch norm's statistics are fused: the map that sums
x and x * x (see `graph/moments.py`) is merged into the convolution that produces x.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cnnctl.compiler.fusion.context import FusionContext
from cnnctl.graph.fusion import classify_epilogue, reduces_only_per_channel
from cnnctl.graph.ops import Conv, Exchange, Map, Op, Store
from cnnctl.graph.substitution import substitute
from cnnctl.graph.usedef import UseDef

MAX_STORES = 8  # More stores in one kernel would run out of registers.


def fuse_horizontally(ops: Sequence[Op], context: FusionContext) -> list[Op]:
    """Merge each map into the earliest op that can host it."""
    fused = UseDef()
    for op in ops:
        position = _find_host(fused, op, context) if isinstance(op, Map) else None
        if position is None:
            fused.append(op)
        else:
            host = fused.ops[position]
            stores = substitute(op, _list_forwarded_stores(host)).stores
            fused.replace(position, host.with_stores(host.stores + stores))
    return fused.to_list()


def _find_host(earlier: UseDef, op: Map, context: FusionContext) -> int | None:
    """Return the position of a host for `op`: the last writer or reader of one of its large operands."""
    # The map cannot move above a write of a tensor that it touches, or above a read of one that it writes.
    hazards = [*map(earlier.writers, op.tensors), *map(earlier.readers, op.writes)]
    earliest = max((chain[-1] for chain in hazards if chain), default=0)
    large = [tensor for tensor in op.reads if tensor.size >= math.prod(op.shape)]
    chains = [*map(earlier.writers, large), *map(earlier.readers, large)]
    for position in sorted({chain[-1] for chain in chains if chain}):
        if position >= earliest and _can_host(earlier.ops[position], op, context):
            return position
    return None


def _can_host(host: Op, op: Map, context: FusionContext) -> bool:
    if isinstance(host, Exchange) or host.shape != op.shape or len(host.stores) + len(op.stores) > MAX_STORES:
        return False
    if not {t.origin for t in host.tensors}.isdisjoint(t.origin for t in op.writes):
        return False
    # Of the host's results, the map may read only the elements that are computed at the same position.
    produced = {tensor.origin for tensor in host.writes}
    dependent_loads = {load for load in op.loads if load.attr.origin in produced}
    if not dependent_loads <= {store.target.over(host.shape) for store in _list_forwarded_stores(host)}:
        return False
    if isinstance(host, Conv):
        return bool(dependent_loads) and _can_be_epilogue(host, op, context)
    return len({host.reduced_shape, op.reduced_shape} - {None}) <= 1


def _can_be_epilogue(conv: Conv, op: Map, context: FusionContext) -> bool:
    is_allowed = classify_epilogue(op) in context.allowed(conv)
    return conv.kind != "backward_filter" and reduces_only_per_channel(op) and is_allowed


def _list_forwarded_stores(host: Op) -> list[Store]:
    """Return the stores whose values a merged map can take from the host's registers."""
    return [store for store in host.stores if not store.reduce]
