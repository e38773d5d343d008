"""Producer-consumer fusion: an op evaluates a tensor's formula itself, and the tensor is never stored.

If the consumer is a convolution, the formula becomes its prologue. This is how a batch norm and its ReLU are
applied while the next convolution loads its input.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cnnctl.compiler.fusion.context import FusionContext
from cnnctl.compiler.fusion.depthwise import is_pointwise
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, list_loads, walk
from cnnctl.graph.fusion import Fusion, classify_prologue, reduces_only_per_channel
from cnnctl.graph.ops import ROLES, Conv, Exchange, Map, Op, Store
from cnnctl.graph.substitution import substitute
from cnnctl.graph.tensor import Tensor
from cnnctl.graph.usedef import UseDef

# Costs are in vector instructions for each element. A primitive that is not listed costs 1.
COSTS = {
    "const": 0, "div": 4, "sqrt": 4, "sigmoid": 14, "exp": 16, "log": 20, "tanh": 16, "erf": 24, "sin": 40,
    "cos": 40, "gelu": 28, "gelu_derivative": 44,
}  # fmt: skip
CHEAP_COST = 32  # This much arithmetic hides behind the time that the memory accesses take.
MAX_SHARED_COST = 24  # A map with other stores stays, so only this much of its work may be done again.
MAX_COST = 200  # This bounds the size of a kernel, however long a chain of layers is.
MAX_REPEATS = 4  # A consumer may evaluate a cheap formula this many times for each element.


class Use(NamedTuple):
    """One consumer's use of a tensor."""

    position: int
    repeats: float  # How often the consumer would evaluate each element. It is infinite if it cannot.


def fuse_producers_into_consumers(ops: Sequence[Op], context: FusionContext) -> list[Op]:
    """Inline formulas where that is cheaper than storing them. Unread stores remain, as dead code."""
    cost_model = _CostModel(ops, context)
    to_inline: dict[int, list[Store]] = defaultdict(list)  # The key is the position of the consumer.
    result: list[Op] = []
    for position, original in enumerate(ops):
        op = substitute(original, to_inline.pop(position, ()))
        result.append(op)
        if isinstance(op, Map):
            for store in op.stores:
                for use in cost_model.choose_uses(store, position):
                    to_inline[use.position].append(store)
    return result


class _CostModel:
    """Decides which consumers inline a formula, from its arithmetic and from the bytes that it reads."""

    def __init__(self, ops: Sequence[Op], context: FusionContext) -> None:
        self._ops, self._context = ops, context
        self._usedef = UseDef(ops)
        self._kept = {tensor.origin for tensor in context.keep}
        self._repeats = [_count_repeats(op) for op in ops]

    def choose_uses(self, store: Store, position: int) -> list[Use]:
        """Return the uses that should evaluate the formula of `store`, which the op at `position` holds."""
        target = store.target
        if store.reduce or target.origin is not target or target.persistent:
            return []
        sources = {load.attr for load in list_loads([store.value])}
        uses = self._find_uses(store, deadline=self._find_next_write(sources, position))
        removes_store = target not in self._kept and all(use.repeats <= 1 for use in uses)
        is_only_store = len(self._ops[position].stores) == 1
        moves_whole_map = removes_store and len(uses) == 1 and is_only_store
        successor = self._ops[uses[0].position] if moves_whole_map else None

        cost = estimate_cost(store.value)
        if cost > (CHEAP_COST if is_only_store else MAX_SHARED_COST):
            is_evaluated_once = isinstance(successor, Map) or is_pointwise(successor)
            return uses if is_evaluated_once and cost <= MAX_COST else []
        if not isinstance(successor, Map) and self._suits_epilogue(position, sources):
            return []
        return _choose_by_traffic(target, sources, uses, removes_store)

    def _find_uses(self, store: Store, deadline: float) -> list[Use]:
        """A consumer cannot inline a tensor that it reads through a view, or after the `deadline`."""
        uses = []
        for position in self._usedef.readers(store.target):
            for read, repeats in self._repeats[position]:
                if read.origin is store.target:
                    can_inline = (
                        read is store.target and position <= deadline and self._can_evaluate(position, store)
                    )
                    uses.append(Use(position, repeats if can_inline else math.inf))
        return uses

    def _can_evaluate(self, position: int, store: Store) -> bool:
        """Whether the op at `position` can evaluate this formula. A convolution's algorithm decides that."""
        consumer = self._ops[position]
        if not isinstance(consumer, Conv):
            return True
        allowed = self._context.allowed(consumer)
        if Fusion.PROLOGUE not in allowed:
            return False
        return Fusion.GATHER in allowed or classify_prologue(store.value, store.target.shape) in allowed

    def _find_next_write(self, tensors: set[Tensor], position: int) -> float:
        """Return the first position from `position` on at which one of `tensors` is overwritten."""
        first = math.inf
        for tensor in tensors:
            writers = self._usedef.writers(tensor)
            if writers and writers[-1] >= position:
                first = min(first, writers[bisect.bisect_left(writers, position)])
        return first

    def _suits_epilogue(self, position: int, sources: set[Tensor]) -> bool:
        """Whether a convolution could store a map's value in place of its own, which costs no traffic."""
        op = self._ops[position]
        computed = [tensor for tensor in sources if self._usedef.writers(tensor)]
        if not (computed and isinstance(op, Map) and reduces_only_per_channel(op)):
            return False
        latest = max(computed, key=lambda tensor: self._usedef.writers(tensor)[-1])
        producer = self._ops[self._usedef.writers(latest)[-1]]
        if not (isinstance(producer, Conv) and Fusion.EPILOGUE in self._context.allowed(producer)):
            return False
        return latest.shape == op.shape and len(self._usedef.readers(latest)) == 1


def _count_repeats(op: Op) -> list[tuple[Tensor, float]]:
    """Return each tensor that `op` reads, with how often `op` would evaluate each element of it."""
    if isinstance(op, Exchange):
        return [(tensor, math.inf) for tensor in op.reads]
    if isinstance(op, Map):
        loads = Counter(load.attr for load in op.loads)
        return [(tensor, count * math.prod(op.shape) / tensor.size) for tensor, count in loads.items()]
    repeats: dict[Tensor, float] = {}
    for conv in op.passes:
        for operand, role in zip(conv.operands, ROLES[conv.kind]):
            # A filter must stay a plain load. A feature map is evaluated about once for each element.
            repeats[operand.attr] = max(repeats.get(operand.attr, 1), math.inf if role == "w" else 1)
    return list(repeats.items())


def estimate_cost(formula: Expr) -> int:
    """Index arithmetic is free, as it mostly leaves the inner loop."""
    nodes = walk([formula], skip=lambda expr: expr.dtype is DType.index)
    return sum(COSTS.get(expr.op, 1) for expr in nodes)


def _choose_by_traffic(
    target: Tensor, sources: set[Tensor], uses: list[Use], removes_store: bool
) -> list[Use]:
    """Inline a cheap formula if that moves no more bytes than storing and loading `target` does."""
    # The unit is the size of the target. Rounding makes per-channel operands count for nothing.
    traffic = round(sum(tensor.nbytes for tensor in sources) / target.nbytes)
    if traffic <= 1:
        return [use for use in uses if use.repeats <= MAX_REPEATS]
    saves_bytes = len(uses) == 1 or (len(uses) == 2 and traffic <= 2)
    return uses if removes_store and saves_bytes else []
