"""Rematerialization (gradient checkpointing): feature maps are evicted, and recomputed when they are needed.

A feature map is recomputed by the op that first produced it, cut down to that one store, so it has the same
bits. Sums, statistics and state are always kept. `eviction.py` decides which feature maps go.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from cnnctl.backends.base import Backend
from cnnctl.compiler.lowering import Lowering, count_workspace_bytes
from cnnctl.compiler.memory.channel_slices import find_wider_operands
from cnnctl.compiler.memory.eviction import FixedBytes, OpSummary, RecomputeSchedule, Simulator
from cnnctl.compiler.memory.in_place import find_overwritable
from cnnctl.compiler.memory.liveness import Lifetime, find_lifetimes, sum_live
from cnnctl.graph.ops import Conv, Op, find_elementwise_outputs
from cnnctl.graph.substitution import rename_tensors
from cnnctl.graph.tensor import Tensor
from cnnctl.graph.usedef import eliminate_dead_code

FLOPS_PER_BYTE = 32  # So many FLOPs take as long as moving a byte. It lies between a CPU's and a GPU's ratio.
MAX_EXTRA_WORK = 0.28  # This share of a step is a little less than one more forward pass.
MIN_SAVING = 0.02  # A schedule must lower the peak by this share to be worth more time.
MIN_EVICTED_SIZE = 1 / 256  # A tensor below this share of the largest one is never evicted.
BUDGETS_PER_SWEEP = 10


class ScheduleSearch:
    """Finds schedules that trade time for memory in a sequence of ops."""

    def __init__(self, ops: Sequence[Op], keep: Collection[Tensor], lowering: Lowering) -> None:
        lifetimes = find_lifetimes(ops, keep)
        evictable = _find_evictable(ops, lifetimes)
        fixed = [life for life in lifetimes if life.tensor not in evictable]
        workspaces = [count_workspace_bytes(op, lowering.lower([op])) for op in ops]

        def summarise(position: int, op: Op) -> OpSummary:
            reads = list(dict.fromkeys(tensor.root for tensor in op.reads if tensor.root in evictable))
            writes = [tensor for tensor in op.writes if tensor in evictable]
            overwritable, cost = find_overwritable(op, lowering.backend), _estimate_cost(op)
            return OpSummary(position, reads, writes, overwritable, workspaces[position], cost)

        summaries = [summarise(position, op) for position, op in enumerate(ops)]
        reruns = [
            summarise(s.position, _keep_stores(ops[s.position], s.writes)) for s in summaries if s.writes
        ]
        producers = {tensor: rerun for rerun in reruns for tensor in rerun.writes}
        self._simulator = Simulator(summaries, producers, _count_fixed_bytes(ops, fixed, lowering.backend))
        self._max_cost = MAX_EXTRA_WORK * sum(summary.cost for summary in summaries)

    @cached_property
    def pareto_front(self) -> list[RecomputeSchedule]:
        """The useful schedules, from the fastest, which evicts nothing, to the smallest."""
        unlimited = self.simulate(math.inf)
        assert unlimited
        largest_tensor = max(self._simulator.nbytes.values(), default=unlimited.peak)
        found = [unlimited, *self._sweep(unlimited.peak, largest_tensor)]
        lowest_peak = min(schedule.peak for schedule in found)
        found += self._sweep(1.15 * lowest_peak, 0.8 * lowest_peak)  # Look more closely around the best.
        front: list[RecomputeSchedule] = []
        for schedule in sorted(found, key=lambda schedule: (schedule.cost, schedule.peak)):
            if not front or schedule.peak < (1 - MIN_SAVING) * front[-1].peak:
                front.append(schedule)
        return front

    def simulate(self, budget: float) -> RecomputeSchedule | None:
        """Return a schedule that aims at `budget` bytes, or None if it would take too much extra work."""
        return self._simulator.simulate(budget, self._max_cost)

    def _sweep(self, high: float, low: float) -> list[RecomputeSchedule]:
        budgets = np.geomspace(high + 1, low + 1, BUDGETS_PER_SWEEP + 1)[1:]
        return [schedule for schedule in map(self.simulate, budgets) if schedule]


def rematerialize(ops: Sequence[Op], keep: Collection[Tensor], schedule: RecomputeSchedule) -> list[Op]:
    """Insert the schedule's reruns. Each rerun writes new tensors, and the ops after it read those."""
    reruns_before = defaultdict(list)
    for rerun in schedule.reruns:
        reruns_before[rerun.before].append(rerun)
    names: dict[Tensor, Tensor] = {}
    result: list[Op] = []
    for position, op in enumerate(ops):
        for rerun in reruns_before[position]:
            names.update((tensor, tensor.make_temporary()) for tensor in rerun.writes)
            result.append(rename_tensors(_keep_stores(ops[rerun.position], rerun.writes), names))
        result.append(rename_tensors(op, names))
    return eliminate_dead_code(result, keep)


def _keep_stores(op: Op, targets: Collection[Tensor]) -> Op:
    return op.with_stores([store for store in op.stores if store.target in targets])


def _estimate_cost(op: Op) -> float:
    """Estimate the time that `op` takes, in units of the time that moving one byte takes."""
    if isinstance(op, Conv):
        return (
            sum(tensor.nbytes for tensor in op.tensors) + len(op.passes) * op.geometry.flops / FLOPS_PER_BYTE
        )
    # A gather from the data set reads no more elements of it than the map has positions.
    positions = math.prod(op.shape)
    return sum((min(t.size, positions) if t.persistent else t.size) * t.dtype.itemsize for t in op.tensors)


def _count_fixed_bytes(ops: Sequence[Op], fixed: Sequence[Lifetime], backend: Backend) -> list[FixedBytes]:
    """Count the live bytes that cannot be evicted, at each position. An in-place result adds none."""
    before = sum_live([replace(life, first=life.first + 1) for life in fixed], len(ops))
    during = sum_live(fixed, len(ops))
    last_use = {life.tensor: life.last for life in fixed}
    counts = []
    for position, op in enumerate(ops):
        results = find_elementwise_outputs(op)
        operands = find_overwritable(op, backend)
        if backend.has_channel_slices:
            operands += find_wider_operands(op)
        dead = [tensor for tensor in operands if last_use.get(tensor) == position]
        saved = sum(math.prod(op.shape) * tensor.dtype.itemsize for tensor in dead[: len(results)])
        unplaced = max(0, len(results) - len(dead))
        counts.append(FixedBytes(int(before[position]), int(during[position]) - saved, unplaced))
    return counts


def _find_evictable(ops: Sequence[Op], lifetimes: Sequence[Lifetime]) -> set[Tensor]:
    """Return the large feature maps of the forward pass that can be recomputed.

    A feature map cannot be recomputed once a persistent tensor that it was computed from has changed.
    """
    min_bytes = MIN_EVICTED_SIZE * max((life.nbytes for life in lifetimes), default=0)
    last_use = {
        life.tensor: life.last for life in lifetimes if life.last < len(ops) and life.nbytes >= min_bytes
    }
    produced_at = {}
    for position, op in enumerate(ops[: _count_forward_ops(ops, lifetimes)]):
        if isinstance(op, Conv) and op.filter_gradient:
            continue  # Running it again would also repeat the filter gradient.
        for tensor in find_elementwise_outputs(op):
            if tensor in last_use and _is_feature_map(tensor):
                produced_at[tensor] = position
    end = max((last_use[tensor] for tensor in produced_at), default=0)
    state_writes = [(at, t) for at, op in enumerate(ops[:end]) for t in op.writes if t.root.persistent]

    def can_recompute(tensor: Tensor, position: int) -> bool:
        state = [source for source in _keep_stores(ops[position], [tensor]).reads if source.root.persistent]
        first_later = bisect.bisect_left(state_writes, position, key=lambda write: write[0])
        return not any(
            source.overlaps(target) for _, target in state_writes[first_later:] for source in state
        )

    return {tensor for tensor, position in produced_at.items() if can_recompute(tensor, position)}


def _count_forward_ops(ops: Sequence[Op], lifetimes: Sequence[Lifetime]) -> int:
    """The forward pass is taken to end at the last position where the most tensors are live."""
    counts = sum_live(lifetimes, len(ops), weight=lambda _: 1)
    return len(counts) - int(np.argmax(counts[::-1]))


def _is_feature_map(tensor: Tensor) -> bool:
    """Whether `tensor` holds more than one number for each channel."""
    return tensor.size > max(tensor.shape[-1:], default=1)
