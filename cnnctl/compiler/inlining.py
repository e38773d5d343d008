"""Substitutes a tensor's formula into its readers, where that is cheaper than storing it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, evaluated_at, walk
from cnnctl.graph.ops import Conv, Map, Op, Store
from cnnctl.graph.tensor import Tensor

# Costs are in vector instructions per element.
COSTS = {"const": 0, "div": 4, "sqrt": 4, "exp": 16, "log": 20, "tanh": 20, "erf": 24, "sin": 40, "cos": 40}
CHEAP = 32  # hidden behind the time that memory takes
LARGEST = 200  # bounds the size of a kernel, however long a chain of layers is


@dataclass(frozen=True)
class Use:
    reader: Op
    repeats: float  # how often the reader would evaluate each element; infinite where it cannot


def inlined(ops: Sequence[Op], keep: Collection[Tensor], into_convolutions: bool) -> list[Op]:
    """Stores that lose all their readers stay in place, for pruning."""
    uses: dict[Tensor, list[Use]] = defaultdict(list)
    for op in ops:
        for tensor, repeats in _repeats(op, into_convolutions):
            uses[tensor.root].append(Use(op, repeats if tensor.base is None else math.inf))
    last_written = {t.root: place for place, op in enumerate(ops) for t in op.writes if t.root.persistent}
    places = {op: place for place, op in enumerate(ops)}
    kept = {tensor.root for tensor in keep}

    offers: dict[Op, dict[Tensor, Expr]] = defaultdict(dict)
    result = []
    for place, original in enumerate(ops):
        op = _substituted(original, offers.pop(original, {}))
        result.append(op)
        for store in op.stores if isinstance(op, Map) else ():
            if store.reduce or store.target.base is not None or store.target.persistent:
                continue
            # State that the formula reads may be overwritten before a later reader runs.
            writes = (last_written.get(tensor.root, -1) for tensor in _sources(store.value))
            deadline = (
                len(ops) if all(written < place for written in writes) else _next_write(ops, place, store)
            )
            candidates = [
                u if places[u.reader] <= deadline else Use(u.reader, math.inf) for u in uses[store.target]
            ]
            for use in _takers(store, candidates, store.target in kept):
                offers[use.reader][store.target] = store.value.to(store.target.dtype.widened)
    return result


def _next_write(ops: Sequence[Op], start: int, store: Store) -> int:
    sources = {tensor.root for tensor in _sources(store.value)}
    return next(p for p in range(start, len(ops)) if any(t.root in sources for t in ops[p].writes))


def _takers(store: Store, uses: list[Use], kept: bool) -> list[Use]:
    """The readers that should evaluate the formula themselves."""
    cost = sum(COSTS.get(e.op, 1) for e in walk([store.value], skip=lambda e: e.dtype is DType.index))
    # In units of the tensor itself, rounded so that per-channel operands count for nothing.
    traffic = round(sum(tensor.nbytes for tensor in _sources(store.value)) / store.target.nbytes)
    if cost <= CHEAP and traffic <= 1:
        return [use for use in uses if use.repeats <= 4]
    if kept or any(use.repeats > 1 for use in uses):
        return []
    if cost <= CHEAP:
        return uses if len(uses) == 1 or (len(uses) == 2 and traffic <= 2) else []
    return uses if len(uses) == 1 and cost <= LARGEST and isinstance(uses[0].reader, Map) else []


def _sources(formula: Expr) -> set[Tensor]:
    return {expr.attr for expr in walk([formula]) if expr.op == "load"}


def _repeats(op: Op, into_convolutions: bool) -> Iterator[tuple[Tensor, float]]:
    if isinstance(op, Map):
        for tensor, count in Counter(load.attr for load in op.loads).items():
            yield tensor, count * math.prod(op.shape) / tensor.size
    else:
        first, second = (operand.attr for operand in op.operands)
        yield first, 1 if into_convolutions else math.inf
        yield second, 1 if into_convolutions and op.kind == "backward_filter" else math.inf


def _substituted(op: Op, formulas: dict[Tensor, Expr]) -> Op:
    def change(expr: Expr) -> Expr:
        if expr.op == "load" and expr.attr in formulas:
            return evaluated_at([formulas[expr.attr]], expr.args)[0]
        return expr

    if isinstance(op, Conv):
        return replace(op, operands=(change(op.operands[0]), change(op.operands[1])))
    return op.rewritten(change) if formulas else op
