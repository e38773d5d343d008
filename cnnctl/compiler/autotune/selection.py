"""Selects an algorithm and its fusion for each convolution pass, without compiling or timing anything.

A run's own record comes first, then the winner in the tuning cache, and then the back end's heuristic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cnnctl.backends.base import Algorithm, Backend, Unsupported
from cnnctl.compiler.autotune.cache import TuningCache
from cnnctl.compiler.autotune.neighbourhood import Neighbourhood
from cnnctl.compiler.autotune.problems import ConvProblem
from cnnctl.compiler.choices import Choice, Choices, find_usable_fusion
from cnnctl.compiler.lowering import count_workspace_bytes, lower_with_copies
from cnnctl.errors import InputError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.fusion import Fusion
from cnnctl.units import format_bytes

MATH_TYPES = ("fma", "tensor_core", "tensor_core_converted")  # Allowing one also allows those before it.
MAX_REASONS = 4  # An error message lists no more rejected algorithms than this.


@dataclass(frozen=True)
class AlgorithmLimits:
    """What a job's `tune` section allows an algorithm to do."""

    workspace: int | None = None
    deterministic: bool = True
    math_type: str = "tensor_core"


@dataclass(frozen=True)
class Rejection:
    """Why a choice is ruled out for a problem. `status` is one of the words that `cnnctl tune` prints."""

    status: str
    reason: str


class AlgorithmSelector:
    """Makes the choices for one device, precision and set of limits."""

    def __init__(self, backend: Backend, storage: DType, limits: AlgorithmLimits) -> None:
        self.backend, self.limits = backend, limits
        self.cache = TuningCache(backend.identity, f"{storage.name} {limits}")
        self._rejections: dict[tuple[ConvProblem, Choice], Rejection | None] = {}

    def select_all(self, problems: Sequence[ConvProblem], recorded: Choices) -> Choices:
        choices: Choices = {}
        for problem in problems:
            known = next((recorded[site] for site in problem.sites if site in recorded), None)
            choices |= dict.fromkeys(problem.sites, self.select(problem, known))
        return choices

    def select(self, problem: ConvProblem, recorded: Choice | None = None) -> Choice:
        for choice in (recorded, self.cache.load_winner(problem)):
            if choice and problem.allows(choice.algorithm) and not self.check(problem, choice):
                return choice
        return self._select_by_heuristic(problem)

    def list_candidates(self, problem: ConvProblem) -> list[Choice]:
        """List the algorithms with their default knobs and all their fusion, the heuristic's choice first.

        A pinned name is added if it is missing, because a back end may accept names that it does not list.
        """
        algorithms = self.backend.list_algorithms(problem.convs[0])
        if problem.pin and not any(map(problem.allows, algorithms)):
            algorithms = [*algorithms, Algorithm(problem.pin.name)]
        choices = [Choice(algorithm, self.find_fusion(problem, algorithm)) for algorithm in algorithms]
        return list(dict.fromkeys([self.choose_untimed(problem, algorithms[0]), *choices]))

    def list_contenders(self, problem: ConvProblem) -> list[Choice]:
        """List what a brief search times: the current choice, and then those that may beat it."""
        algorithms = filter(problem.allows, self.backend.list_contenders(problem.convs[0]))
        others = [Choice(algorithm, self.find_fusion(problem, algorithm)) for algorithm in algorithms]
        return list(dict.fromkeys([self.select(problem), *others]))

    def find_fusion(self, problem: ConvProblem, algorithm: Algorithm) -> Fusion:
        """Return all that `algorithm` may fuse. That leaves out a filter gradient with another pin."""
        fusion = find_usable_fusion(self.backend, problem.convs[0], algorithm)
        if Fusion.FILTER_GRADIENT in fusion and not all(
            p.allows(algorithm) for p in problem.filter_gradients
        ):
            return fusion & ~Fusion.FILTER_GRADIENT
        return fusion

    def check(self, problem: ConvProblem, choice: Choice) -> Rejection | None:
        """Return the reason why the back end or the job's limits rule out `choice`, if they do."""
        if (problem, choice) not in self._rejections:
            self._rejections[problem, choice] = self._find_rejection(problem, choice)
        return self._rejections[problem, choice]

    def _find_rejection(self, problem: ConvProblem, choice: Choice) -> Rejection | None:
        try:
            lower_with_copies(self.backend, problem.convs[0], choice.algorithm)
        except Unsupported as reason:
            return Rejection("unsupported", str(reason))
        if missing := choice.fusion & ~self.find_fusion(problem, choice.algorithm):
            return Rejection("unsupported", f"it cannot fuse: {', '.join(missing.to_names())}")
        if (limit := self.limits.workspace) is not None:
            needed = max(self.count_workspace(each, choice) for each in problem.neighbourhoods)
            if needed > limit:
                need, room = format_bytes(needed, math.ceil), format_bytes(limit, math.floor)
                return Rejection("over_limit", f"it needs {need}, and tune.workspace is {room}")
        return self._check_arithmetic(choice.algorithm)

    def count_workspace(self, neighbourhood: Neighbourhood, choice: Choice) -> int:
        conv = neighbourhood.split(choice.fusion).conv
        launches = lower_with_copies(self.backend, conv, choice.algorithm)
        return count_workspace_bytes(conv, launches) + self.backend.count_scratch_bytes(launches)

    def _select_by_heuristic(self, problem: ConvProblem) -> Choice:
        if not problem.pin and self.limits.workspace is None:
            # The back end promises that its first choice works, and checking that would slow every start.
            first = self.backend.list_contenders(problem.convs[0])[0]
            if not self._check_arithmetic(first):
                return self.choose_untimed(problem, first)
        reasons = []
        for choice in (each for each in self.list_candidates(problem) if problem.allows(each.algorithm)):
            if choice.algorithm.name in self.backend.tuned_only and not problem.pin:
                continue
            rejection = self.check(problem, choice)
            if rejection is None:
                return self.choose_untimed(problem, choice.algorithm)
            reasons.append(f"{choice.algorithm.name}: {rejection.reason}")
        raise InputError(self._explain_refusal(problem, "; ".join(reasons[:MAX_REASONS])))

    def choose_untimed(self, problem: ConvProblem, algorithm: Algorithm) -> Choice:
        """Return the algorithm with the fusion that it gets if nothing has been timed."""
        may_fuse = self.backend.fuses_untimed or problem.pin
        return Choice(algorithm, self.find_fusion(problem, algorithm) if may_fuse else Fusion.NONE)

    def _check_arithmetic(self, algorithm: Algorithm) -> Rejection | None:
        if self.limits.deterministic and not algorithm.deterministic:
            return Rejection("not_allowed", "tune.deterministic is true")
        if MATH_TYPES.index(algorithm.math_type) > MATH_TYPES.index(self.limits.math_type):
            return Rejection("not_allowed", f"tune.math_type is {self.limits.math_type}")
        return None

    def _explain_refusal(self, problem: ConvProblem, reasons: str) -> str:
        layer, kind = problem.sites[0]
        subject = f"the {kind} pass of {layer}"
        if problem.pin is None:
            return f"no algorithm may run {subject} ({reasons}). Raise tune.workspace, or remove it."
        usable = [c.algorithm.name for c in self.list_candidates(problem) if not self.check(problem, c)]
        remedy = f"Choose from {', '.join(usable)}" if usable else "Loosen the job's tune section"
        return (
            f"{problem.pin.origin}{subject} cannot use its algorithm on {self.backend.name} ({reasons}). "
            f"{remedy}, or pin passes one by one, as in algorithm: {{forward: NAME}}."
        )
