"""Simulates a step under a memory budget, to decide which feature maps to evict and recompute.

The rule resembles dynamic tensor rematerialization, but it runs ahead of time and so knows the future. When
memory runs out, the feature map with the lowest score is evicted:

    score = cost of recomputing it / (its bytes * the time until it is next needed)

The cost includes the evicted feature maps next to it, so those that are kept end up evenly spread.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cnnctl.graph.tensor import Tensor

STALE_SCORE = 1.05  # A queued score that has since grown by more than this factor is queued again.


@dataclass(frozen=True)
class OpSummary:
    """What the simulation needs to know of an op. It lists only the tensors that may be evicted."""

    position: int
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    overwritable: Sequence[Tensor]
    workspace: int
    cost: float


@dataclass(frozen=True)
class FixedBytes:
    """The live bytes of the tensors that cannot be evicted, at one op."""

    before: int  # The op's own results do not exist yet while its operands are recomputed.
    during: int
    unplaced_results: int  # So many of its results could still be stored over an evictable operand.


@dataclass(frozen=True)
class Rerun:
    """The op at `position` runs again just before the op at `before`, and stores only `writes`."""

    before: int
    position: int
    writes: Sequence[Tensor]


@dataclass(frozen=True)
class RecomputeSchedule:
    """The outcome of one simulation: its reruns, the peak of live bytes, and the cost of the reruns."""

    reruns: Sequence[Rerun]
    peak: int
    cost: float


class Simulator:
    """Holds what all the simulations of one step share.

    `producers` gives the op that would recompute each evictable tensor. `fixed_bytes` gives, for each
    position, the live bytes of all other tensors.
    """

    def __init__(
        self, ops: Sequence[OpSummary], producers: dict[Tensor, OpSummary], fixed_bytes: Sequence[FixedBytes]
    ) -> None:
        self.ops, self.producers, self.fixed_bytes = ops, producers, fixed_bytes
        self.nbytes = {tensor: tensor.nbytes for tensor in producers}
        self.uses: dict[Tensor, list[int]] = defaultdict(list)
        for op in ops:
            for tensor in op.reads:
                self.uses[tensor].append(op.position)
        self.children: dict[Tensor, list[Tensor]] = defaultdict(list)  # These are computed from the key.
        self.horizon: dict[Tensor, int] = {}  # The last use of a tensor or of any of its descendants.
        for tensor, producer in reversed(producers.items()):
            later = [self.horizon[child] for child in self.children[tensor]]
            self.horizon[tensor] = max([producer.position, *self.uses[tensor], *later])
            for source in producer.reads:
                self.children[source].append(tensor)

    def simulate(self, budget: float, max_cost: float) -> RecomputeSchedule | None:
        """Keep to `budget` bytes wherever that is possible. Return None if it costs more than `max_cost`."""
        simulation = _Simulation(self, budget)
        for op in self.ops:
            simulation.advance(op)
            if simulation.cost > max_cost:
                return None
        return RecomputeSchedule(simulation.reruns, simulation.peak, simulation.cost)


class _Simulation:
    def __init__(self, step: Simulator, budget: float) -> None:
        self.step, self.budget = step, budget
        self.now = self.used = self.peak = 0
        self.cost = 0.0
        self.reruns: list[Rerun] = []
        self.locks: Counter[Tensor] = Counter()  # How many ops of the current chain have yet to read each.
        self.queue: list[tuple[float, int, Tensor]] = []  # A heap of (score, ticket, tensor).
        self.resident: dict[Tensor, int] = {}  # Each tensor in memory, with the ticket of its newest entry.
        self.tickets = itertools.count()

    def advance(self, op: OpSummary) -> None:
        """Recompute the evicted operands of `op`, and then run it."""
        self.now, fixed = op.position, self.step.fixed_bytes[op.position]
        producers = (self.step.producers[tensor] for tensor in self._find_evicted_ancestors(op.reads))
        by_position = {producer.position: producer for producer in producers}
        chain = [by_position[position] for position in sorted(by_position)]
        self.locks = Counter(tensor for each in (*chain, op) for tensor in each.reads)
        for producer in chain:
            writes = [t for t in producer.writes if t not in self.resident and self._is_needed(t)]
            self._run(producer, writes, fixed.before, len(writes))
            self.reruns.append(Rerun(self.now, producer.position, writes))
            self.cost += producer.cost
        self._run(op, op.writes, fixed.during, fixed.unplaced_results)

    def _run(self, op: OpSummary, writes: Sequence[Tensor], fixed_bytes: int, results: int) -> None:
        """Allocate the results, evict what does not fit beside them, and free what is then dead.

        Up to `results` operands are overwritten. Dead ones come first. One that is still needed is
        overwritten only if nothing else makes room, and must then be recomputed like an evicted tensor.
        """
        nbytes = self.step.nbytes
        self.resident.update((tensor, -1) for tensor in writes)
        self.used += sum(nbytes[tensor] for tensor in writes)
        self.locks.subtract(op.reads)
        overwritable = [t for t in op.reads if t in op.overwritable and not self.locks[t]]
        overwritten = [t for t in overwritable if not self._is_needed(t)][:results]
        other_bytes = fixed_bytes + op.workspace - sum(nbytes[t] for t in overwritten)
        self._evict_until(self.budget - other_bytes, in_use={*op.reads, *writes})
        for tensor in [t for t in overwritable if t not in overwritten][: results - len(overwritten)]:
            if self.used + other_bytes > self.budget:
                overwritten.append(tensor)
                other_bytes -= nbytes[tensor]
        self.peak = max(self.peak, self.used + other_bytes)
        for tensor in (*op.reads, *writes):
            if tensor not in overwritten and self._is_needed(tensor):
                self._enqueue(tensor)
            else:
                self._free(tensor)

    def _evict_until(self, room: float, in_use: set[Tensor]) -> None:
        """Scores mostly rise as time passes, so only the head of the queue has its score computed again."""
        while self.used > room and self.queue:
            score, ticket, tensor = heapq.heappop(self.queue)
            if self.resident.get(tensor) != ticket or tensor in in_use or self.locks[tensor]:
                continue  # The entry is outdated, or the tensor's next reader will queue it again.
            if self._compute_score(tensor) > STALE_SCORE * score:
                self._enqueue(tensor)
            else:
                self._free(tensor)

    def _enqueue(self, tensor: Tensor) -> None:
        self.resident[tensor] = ticket = next(self.tickets)
        heapq.heappush(self.queue, (self._compute_score(tensor), ticket, tensor))

    def _free(self, tensor: Tensor) -> None:
        del self.resident[tensor]
        self.used -= self.step.nbytes[tensor]

    def _compute_score(self, tensor: Tensor) -> float:
        producers = self.step.producers
        ancestors = self._find_evicted_ancestors(producers[tensor].reads)
        descendants = self._find_evicted_descendants(tensor)
        cost = sum(producers[each].cost for each in (tensor, *ancestors, *descendants))
        idle_time = self._find_next_use([tensor, *descendants]) - self.now
        return cost / self.step.nbytes[tensor] / idle_time

    def _is_needed(self, tensor: Tensor) -> bool:
        """Whether a later op reads `tensor`, or reads an evicted tensor that is recomputed from it."""
        if self.locks[tensor] or self._find_next_use([tensor]) < math.inf:
            return True
        return self._find_next_use(self._find_evicted_descendants(tensor)) < math.inf

    def _find_next_use(self, tensors: Iterable[Tensor]) -> float:
        soonest = math.inf
        for tensor in tensors:
            uses = self.step.uses[tensor]
            if uses and uses[-1] > self.now:
                soonest = min(soonest, uses[bisect.bisect(uses, self.now)])
        return soonest

    def _find_evicted_ancestors(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Return what must be recomputed to have `tensors` in memory, including those that are evicted."""
        producers = self.step.producers
        return self._find_evicted(tensors, lambda tensor: producers[tensor].reads)

    def _find_evicted_descendants(self, tensor: Tensor) -> list[Tensor]:
        """Return the evicted tensors that will be recomputed from `tensor`."""
        step = self.step

        def list_children(parent: Tensor) -> list[Tensor]:
            return [
                c for c in step.children[parent] if step.producers[c].position < self.now < step.horizon[c]
            ]

        return self._find_evicted(list_children(tensor), list_children)

    def _find_evicted(
        self, start: Iterable[Tensor], neighbours: Callable[[Tensor], Iterable[Tensor]]
    ) -> list[Tensor]:
        """Return the tensors that can be reached from `start` without passing one that is in memory."""
        found: dict[Tensor, None] = {}
        stack = list(start)
        while stack:
            tensor = stack.pop()
            if tensor not in self.resident and tensor not in found:
                found[tensor] = None
                stack += neighbours(tensor)
        return list(found)
