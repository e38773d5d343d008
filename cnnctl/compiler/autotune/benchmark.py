"""Checks the candidates for one convolution against a plain algorithm, and then times them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cnnctl.backends.base import Algorithm, Backend, Executable, Launch, Unsupported
from cnnctl.compiler.autotune.neighbourhood import FusedNeighbourhood, Neighbourhood
from cnnctl.compiler.autotune.problems import ConvProblem
from cnnctl.compiler.autotune.validation import (
    PLAIN_ALGORITHMS,
    DeviceComparison,
    get_tolerance,
    make_random_pattern,
)
from cnnctl.compiler.choices import Choice, find_usable_fusion
from cnnctl.compiler.fusion.saved_operands import build_saving_map
from cnnctl.compiler.lowering import lower_with_copies
from cnnctl.compiler.memory.liveness import find_lifetimes
from cnnctl.compiler.memory.pool import allocate_by_lifetime, allocate_separately
from cnnctl.compiler.program import Plan
from cnnctl.compiler.runtime import Runtime
from cnnctl.graph.expr import Expr
from cnnctl.graph.fusion import Fusion
from cnnctl.graph.ops import Map
from cnnctl.graph.substitution import rename_tensors
from cnnctl.graph.tensor import Tensor

ROUNDS_SECONDS = 0.25  # Once the rounds have taken this long, two of them are enough.
CONTENDER = 1.35  # A candidate that is this many times slower than the best is not timed again.


class Effort(NamedTuple):
    """How carefully candidates are timed."""

    rounds: int
    min_seconds: float  # A faster kernel is run several times in a row.


THOROUGH, BRIEF = Effort(6, 2e-3), Effort(4, 5e-4)


@dataclass(eq=False)
class AlgorithmTrial:
    """What is known about one candidate. It becomes a row in the results of `cnnctl tune`."""

    choice: Choice
    fused: Fusion  # The part of the choice's fusion that the timed convolution makes use of.
    status: str = "success"  # The others are those that `cnnctl tune` prints, and "out_of_time".
    reason: str = ""
    workspace: int | None = None
    is_checked: bool = False
    own_seconds: float = math.inf  # The shortest time of the convolution, its copies and its epilogue.
    prologue_seconds: float = 0  # Its share of the maps that store the operands that it does not fuse.
    # If other candidates also compute the filter gradient, this gives the best time for doing that apart.
    time_filter_gradient: Callable[[], float] = field(default=lambda: 0, repr=False)

    @property
    def seconds(self) -> float:
        """The time of the whole neighbourhood, by which candidates are compared."""
        return self.own_seconds + self.prologue_seconds + self.time_filter_gradient()


class Benchmark:
    """A problem's typical neighbourhood on tensors of its own, with a plan for each trial."""

    def __init__(
        self,
        backend: Backend,
        problem: ConvProblem,
        trials: Sequence[AlgorithmTrial],
        effort: Effort = THOROUGH,
    ) -> None:
        self._backend, self._bare, self._effort = backend, problem.convs[0], effort
        original = problem.typical.conv
        self._conv = conv = rename_tensors(original, {t: t.make_temporary() for t in original.tensors})
        self._neighbourhood = Neighbourhood(conv, self._bare.narrowest)
        # One stored operand serves all the passes that evaluate it, so each of them pays a share of its map.
        counts = problem.owner.operand_counts
        self._shares = {
            new: 1 / max(1, counts[old]) for old, new in zip(original.all_operands, conv.all_operands)
        }
        self._splits = {trial: self._neighbourhood.split(trial.choice.fusion) for trial in trials}

        expected = {tensor: tensor.make_temporary() for tensor in conv.writes}
        self._comparisons = {tensor: DeviceComparison(tensor, other) for tensor, other in expected.items()}
        comparing = [comparison.op for comparison in self._comparisons.values()]
        reference, stored = self._lower_reference(expected)
        stored += [operand for split in self._splits.values() for operand in split.stored_operands]
        prologues = {operand: self._neighbourhood.prologue_maps[operand] for operand in stored}
        self._lifetimes = find_lifetimes([conv, *comparing, *prologues.values()], ())
        self._offsets = allocate_separately(self._lifetimes)

        self._prologues = {operand: self._plan(self._lower_maps([op])) for operand, op in prologues.items()}
        self._reference = self._plan(reference)
        self._compare = self._plan(self._lower_maps(comparing))
        self._candidates = {
            t: self._plan(self._lower(s, t.choice.algorithm)) for t, s in self._splits.items()
        }
        self.plans = [*self._prologues.values(), self._reference, self._compare, *self._candidates.values()]

    def _lower_maps(self, ops: Sequence[Map]) -> list[Launch]:
        return [launch for op in ops for launch in self._backend.lower_map(op)]

    def _lower(self, split: FusedNeighbourhood, algorithm: Algorithm) -> list[Launch]:
        return lower_with_copies(self._backend, split.conv, algorithm) + self._lower_maps(split.epilogue)

    def _lower_reference(self, expected: Mapping[Tensor, Tensor]) -> tuple[list[Launch], list[Expr]]:
        """Return launches that compute the `expected` results, and the operands that they need stored."""
        launches, stored = [], []
        for conv in self._conv.passes:
            conv = rename_tensors(conv, expected)
            algorithm = self._find_plain_algorithm(self._neighbourhood.split(Fusion.NONE, conv))
            fusion = find_usable_fusion(self._backend, self._bare, algorithm) & ~Fusion.FILTER_GRADIENT
            # Where fusion has to earn its place, a fused kernel must not be the judge of its own results.
            is_fused = conv.kind == self._bare.kind and self._backend.fuses_untimed
            split = self._neighbourhood.split(fusion if is_fused else Fusion.NONE, conv)
            launches += self._lower(split, algorithm)
            stored += split.stored_operands
            if conv.saved_operand and not split.conv.saved_operand:
                launches += self._lower_maps([build_saving_map(conv)])
        return launches, stored

    def _find_plain_algorithm(self, unfused: FusedNeighbourhood) -> Algorithm:
        preferred, general = map(Algorithm, PLAIN_ALGORITHMS)
        try:
            lower_with_copies(self._backend, unfused.conv, preferred)
        except Unsupported:
            return general
        return preferred

    def _plan(self, launches: list[Launch]) -> Plan:
        """All plans keep the tensors that they share at the same offsets, with their workspace behind."""
        end = sum(life.nbytes for life in self._lifetimes)
        workspace = [life for life in find_lifetimes(launches, ()) if life.tensor not in self._offsets]
        offsets = {tensor: end + offset for tensor, offset in allocate_by_lifetime(workspace).items()}
        return Plan(launches, self._offsets | offsets)

    def run(self, runtime: Runtime, deadline: float = math.inf) -> None:
        """Fill in the status and the times of each trial. No new one starts after the deadline."""
        executables = self.check(runtime, deadline)
        self._time_prologues(runtime)
        self._time_in_rounds(executables, deadline)

    def check(self, runtime: Runtime, deadline: float = math.inf) -> dict[AlgorithmTrial, Executable]:
        """Compare each new trial's result with the reference's, and return those that are right."""
        for seed, tensor in enumerate(self._conv.reads):
            runtime.write_repeated(tensor, make_random_pattern(self._conv, tensor, seed))
        for plan in (*self._prologues.values(), self._reference):
            runtime.link(plan).run()
        compare = runtime.link(self._compare)
        compare.run()  # This clears the results for the first candidate.
        self._backend.synchronize()
        executables = {}
        for trial, plan in self._candidates.items():
            if not trial.is_checked and time.monotonic() > deadline:
                trial.status = "out_of_time"
                continue
            executables[trial] = runtime.link(plan)
            if not trial.is_checked:
                trial.own_seconds = self._time(executables[trial], 1)
                compare.run()
                self._check(trial, runtime)
        return {trial: each for trial, each in executables.items() if trial.status == "success"}

    def _time_prologues(self, runtime: Runtime) -> None:
        """Charge each candidate for the maps that store the operands that it does not fuse."""
        seconds = {}
        for operand, plan in self._prologues.items():
            executable = runtime.link(plan)
            seconds[operand] = self._time(executable, 1)
            for _ in range(self._effort.rounds // 2):
                seconds[operand] = self._improve_time(executable, seconds[operand])
        for trial, split in self._splits.items():
            trial.prologue_seconds = sum(seconds[each] * self._shares[each] for each in split.stored_operands)

    def _check(self, trial: AlgorithmTrial, runtime: Runtime) -> None:
        split = self._splits[trial]
        written = set(split.conv.writes).union(*(op.writes for op in split.epilogue))
        error = max(c.read_relative_error(runtime) for t, c in self._comparisons.items() if t in written)
        trial.is_checked = True
        if error > get_tolerance(self._bare, trial.choice.algorithm):
            trial.status, trial.reason = "inaccurate", f"its relative error is {error:.1e}"

    def _time_in_rounds(self, executables: Mapping[AlgorithmTrial, Executable], deadline: float) -> None:
        """Time the candidates in turns, so that a busy moment slows all alike. The shortest time counts."""
        started = time.perf_counter()
        for number in range(self._effort.rounds):
            is_late = time.perf_counter() - started > ROUNDS_SECONDS or time.monotonic() > deadline
            if number >= 2 and is_late:
                return
            # All run in the first round, because the checked run may have waited for a driver to compile.
            slack = {0: math.inf, 1: self._effort.min_seconds}.get(number, 0)
            cutoff = CONTENDER * min((trial.seconds for trial in executables), default=0) + slack
            for trial, executable in executables.items():
                if trial.seconds <= cutoff:
                    trial.own_seconds = self._improve_time(executable, trial.own_seconds)

    def _improve_time(self, executable: Executable, best: float) -> float:
        return min(best, self._time(executable, math.ceil(self._effort.min_seconds / best)))

    def _time(self, executable: Executable, count: int) -> float:
        started = time.perf_counter()
        executable.run(count)
        self._backend.synchronize()
        return (time.perf_counter() - started) / count


def compile_benchmarks(backend: Backend, benchmarks: Sequence[Benchmark]) -> Runtime:
    """Allocate one pool for all the benchmarks, and compile all their kernels at once, in parallel."""
    plans = [plan for benchmark in benchmarks for plan in benchmark.plans]
    runtime = Runtime(backend, plans)
    backend.link([launch for plan in plans for launch in plan.launches], runtime.address)
    return runtime
