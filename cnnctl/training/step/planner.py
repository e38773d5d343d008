"""Chooses the algorithms and the memory level of a step. Planning allocates and compiles nothing."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cnnctl.backends.base import Backend
from cnnctl.backends.host import HostBackend
from cnnctl.compiler.autotune.verification import verify_choices
from cnnctl.compiler.choices import Choices
from cnnctl.compiler.compilation import Compilation
from cnnctl.compiler.planner import PoolPlanner
from cnnctl.compiler.program import Plan, UnfusedProgram
from cnnctl.errors import InputError
from cnnctl.graph.builder import Precision
from cnnctl.job import Job, MemorySpec
from cnnctl.training.step.algorithms import create_selector, read_pins
from cnnctl.training.step.program import Step, find_full_batch_norm
from cnnctl.units import format_bytes

# Level 3 aims to fill only this share of the free memory, because checkpoints and other programs need some.
USABLE_SHARE = 0.85


class MemoryShortage(InputError):
    """A plan does not fit the device's free memory, or the job's limit."""


@dataclass(frozen=True)
class StepPlans:
    """The plans of a training step and of its validation, which take turns in one memory pool."""

    backend: Backend
    choices: Choices
    step: Plan
    validation: Plan
    features: Plan | None  # It computes the cached outputs of frozen layers, if there are any.
    memory_level: int
    device_bytes: int  # This is all the device memory that they need, apart from the data set.


class StepPlanner:
    """Plans one step for any choice of convolution algorithms."""

    def __init__(self, step: Step, backend: Backend) -> None:
        self._step, self._memory = step, step.job.memory
        self.backend = backend
        parts = (step, step.validation, step.feature_cache)
        self.compilation = Compilation([part.program for part in parts if part], backend)
        self.selector = create_selector(step.job, backend, step.precision)
        self.problems = self.compilation.find_problems(read_pins(step.job, self.compilation.convs))
        self.default_choices = self.selector.select_all(self.problems, {})
        uploaded = [] if isinstance(backend, HostBackend) else step.constants
        self._free = max(0, backend.free_bytes() - sum(tensor.nbytes for tensor in uploaded))
        self._pool_planners: dict[frozenset[object], PoolPlanner] = {}

    def plan(self, preferred: Choices | None = None) -> StepPlans:
        """Plan with the preferred algorithms where the job allows them, and elsewhere with the defaults."""
        choices = self.selector.select_all(self.problems, preferred) if preferred else self.default_choices
        pool = self._get_pool_planner(choices)
        level, limit = _select_level(self._memory, pool, self._free)
        plans = pool.plan(level, limit)
        features = plans[2] if self._step.feature_cache else None
        return StepPlans(
            self.backend, choices, plans[0], plans[1], features, level, pool.count_device_bytes(plans)
        )

    def count_bytes_at(self, level: int, plans: StepPlans | None = None) -> int:
        """Return the device memory that these plans, or the default ones, would need at a memory level."""
        plans = plans or self.plan()
        if level == plans.memory_level:
            return plans.device_bytes
        pool = self._get_pool_planner(plans.choices)
        return pool.count_device_bytes(pool.plan(level, self._memory.limit))

    def describe_shortage(self, plans: StepPlans) -> str | None:
        """If the plans do not fit, say what they need, what is free, and which setting would fit."""
        problem = _describe_shortage(plans.device_bytes, self._memory, self.backend, self._free)
        return problem and f"{problem} {self._suggest_remedy(plans)}"

    def require_room(self, plans: StepPlans) -> None:
        if shortage := self.describe_shortage(plans):
            raise MemoryShortage(shortage)

    def _get_pool_planner(self, choices: Choices) -> PoolPlanner:
        key: frozenset[object] = frozenset(choices.items())
        if key not in self._pool_planners:
            self._pool_planners[key] = self.compilation.create_planner(choices, self._step.constants)
        return self._pool_planners[key]

    def _suggest_remedy(self, plans: StepPlans) -> str:
        room = _count_room(self._memory, self._free)
        for level in range(plans.memory_level + 1, 4):
            needed = self.count_bytes_at(level, plans)
            if needed <= room:
                return f"With memory.level={level} it needs {format_bytes(needed, math.ceil)}."
        if norm := find_full_batch_norm(self._step.job):
            return f"A full batch cannot be sliced because of {norm!r}. Give train.batch_size a number."
        return self._suggest_micro_batch(plans.device_bytes, room)

    def _suggest_micro_batch(self, needed: int, room: int) -> str:
        job, rows = self._step.job, self._step.batching.rows
        while rows > 1:
            # Memory shrinks no faster than the number of rows, so that must shrink at least in proportion.
            rows = max(1, min(rows // 2, rows * room // needed))
            train = job.train.model_copy(update={"micro_batch": rows})
            smaller = Step(job.model_copy(update={"train": train}), self._step.data, self.backend)
            needed = StepPlanner(smaller, self.backend).plan().device_bytes
            if needed <= room:
                return f"With train.micro_batch={rows} it needs {format_bytes(needed, math.ceil)}."
        least = format_bytes(needed, math.ceil)
        return f"Even one sample at a time needs {least}: use a smaller model or data.size."


def plan_inference(program: UnfusedProgram, job: Job, backend: Backend, precision: Precision) -> Plan:
    """Plan a trained model. The job's pins are ignored, since this device may not have those algorithms."""
    free = backend.free_bytes()
    compilation = Compilation([program], backend)
    selector, problems = create_selector(job, backend, precision), compilation.find_problems({})

    def plan(choices: Choices) -> Plan:
        pool = compilation.create_planner(choices)
        plans = pool.plan(*_select_level(job.memory, pool, free))
        if shortage := _describe_shortage(pool.count_device_bytes(plans), job.memory, backend, free):
            raise MemoryShortage(shortage)
        return plans[0]

    choices = selector.select_all(problems, {})
    unchecked = plan(choices)  # This comes first, because a batch that does not fit cannot be checked either.
    verified = verify_choices(selector, problems, choices)
    return unchecked if verified == choices else plan(verified)


def _select_level(memory: MemorySpec, pool: PoolPlanner, free: int) -> tuple[int, int | None]:
    """Return the memory level that a job's setting comes to, and the limit to plan for."""
    if memory.level != "auto":
        return memory.level, memory.limit
    if pool.count_device_bytes(pool.plan(2)) <= _count_room(memory, free):
        return 2, None
    return 3, _count_room(memory, int(USABLE_SHARE * free))


def _count_room(memory: MemorySpec, free: int) -> int:
    return min(free, memory.limit or free)


def _describe_shortage(needed: int, memory: MemorySpec, backend: Backend, free: int) -> str | None:
    room = _count_room(memory, free)
    if needed <= room:
        return None
    size = format_bytes(room, math.floor)
    available = f"memory.limit allows {size}" if room < free else f"{size} are free"
    return f"The job needs {format_bytes(needed, math.ceil)} on {backend.name}, and {available}."
