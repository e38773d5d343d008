"""Plans programs at each memory level, and counts the device memory that the plans need.

The levels differ only in where tensors lie and in how often they are computed, so all give the same bits.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

from cnnctl.compiler.fusion.saved_operands import split_saved_operands
from cnnctl.compiler.lowering import Lowering
from cnnctl.compiler.memory.rematerialization import ScheduleSearch
from cnnctl.compiler.pipeline import assign_layouts, build_plan
from cnnctl.compiler.program import Plan, Program
from cnnctl.graph.tensor import Tensor

LEVELS = (1, 2, 3)
BUDGET_SHARES = (1, 0.98, 0.95, 0.9)  # A schedule aims a little below a limit, as a pool has some gaps.


class ProgramPlanner:
    """Makes the plans of one program, each when it is first needed."""

    def __init__(self, program: Program, lowering: Lowering) -> None:
        self._program, self._lowering = assign_layouts(program, lowering), lowering

    @cached_property
    def separate(self) -> Plan:
        """The plan at level 1, where every tensor has bytes of its own."""
        return build_plan(self._program, self._lowering, share_memory=False)

    @cached_property
    def pooled(self) -> Plan:
        """The plan at level 2, where tensors share bytes according to their lifetimes."""
        return build_plan(self._program, self._lowering)

    @cached_property
    def smallest(self) -> Plan:
        """The smallest plan at level 3. Gaps in the pool can undo a small saving, so two are compared."""
        schedules = self._search.pareto_front[1:][-2:]
        plans = [build_plan(self._evictable, self._lowering, schedule=schedule) for schedule in schedules]
        return min([self.pooled, *plans], key=lambda plan: plan.pool_bytes)

    def plan_within(self, pool_bytes: int) -> Plan:
        """Return the fastest plan at level 3 whose pool fits `pool_bytes`, or the smallest if none does."""
        if self.pooled.pool_bytes <= pool_bytes:
            return self.pooled
        front = self._search.pareto_front
        if pool_bytes < front[-1].peak:
            return self.smallest
        aimed = [self._search.simulate(pool_bytes * share) for share in BUDGET_SHARES]
        fitting = [schedule for schedule in (*aimed, *front) if schedule and schedule.peak <= pool_bytes]
        for schedule in sorted(fitting, key=lambda schedule: schedule.cost):
            plan = build_plan(self._evictable, self._lowering, schedule=schedule)
            if plan.pool_bytes <= pool_bytes:
                return plan
        return self.smallest

    @cached_property
    def _evictable(self) -> Program:
        """The program for level 3. A saved operand can be recomputed only if a map of its own stores it."""
        return replace(self._program, body=split_saved_operands(self._program.body))

    @cached_property
    def _search(self) -> ScheduleSearch:
        return ScheduleSearch(self._evictable.body, self._program.outputs, self._lowering)


class PoolPlanner:
    """Plans several programs that take turns in one pool, such as the training step and validation.

    The tensors in `dataset` are left out of every count of bytes.
    """

    def __init__(
        self, programs: Sequence[Program], lowering: Lowering, dataset: Collection[Tensor] = ()
    ) -> None:
        self._backend, self._dataset = lowering.backend, set(dataset)
        self._planners = [ProgramPlanner(program, lowering) for program in programs]
        self._level_3_plans: dict[int | None, list[Plan]] = {}
        self._bytes_outside_pool: dict[tuple[Plan, ...], int] = {}

    def plan(self, level: int, limit: int | None = None) -> list[Plan]:
        """Return a plan for each program. Level 3 recomputes as little as it can to stay within `limit`."""
        if level < 3:
            return [planner.separate if level == 1 else planner.pooled for planner in self._planners]
        if limit not in self._level_3_plans:
            self._level_3_plans[limit] = self._plan_level_3(limit)
        return self._level_3_plans[limit]

    def count_device_bytes(self, plans: Sequence[Plan]) -> int:
        return self._count_bytes_outside_pool(plans) + max(plan.pool_bytes for plan in plans)

    def _plan_level_3(self, limit: int | None) -> list[Plan]:
        """Return the smallest plans if there is no limit, or if the limit cannot be met."""
        if limit is not None:
            plans = self._plan_within(limit - self._count_bytes_outside_pool(self.plan(2)))
            if self.count_device_bytes(plans) <= limit:
                return plans
        return self._plan_within(0)

    def _plan_within(self, pool_bytes: int) -> list[Plan]:
        """The pool is shared, so a program may use as much of it as an earlier program needs anyway."""
        plans = []
        for planner in self._planners:
            plans.append(planner.plan_within(pool_bytes))
            pool_bytes = max(pool_bytes, plans[-1].pool_bytes)
        return plans

    def _count_bytes_outside_pool(self, plans: Sequence[Plan]) -> int:
        """Count the persistent buffers and the back end's scratch memory."""
        key = tuple(plans)
        if key not in self._bytes_outside_pool:
            buffers = {tensor for plan in plans for tensor in plan.persistent} - self._dataset
            scratch = max(self._backend.count_scratch_bytes(plan.kernels) for plan in plans)
            self._bytes_outside_pool[key] = sum(tensor.nbytes for tensor in buffers) + scratch
        return self._bytes_outside_pool[key]
