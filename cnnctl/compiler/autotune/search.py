"""Finds the fastest algorithm and fusion for each convolution pass, by timing the candidates.

Every candidate is timed on the same work: the convolution, and the maps around it that some algorithm could
fuse. A candidate pays for the maps that it leaves unfused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cnnctl.compiler.autotune.benchmark import (
    BRIEF,
    THOROUGH,
    AlgorithmTrial,
    Benchmark,
    Effort,
    compile_benchmarks,
)
from cnnctl.compiler.autotune.budget import Budget
from cnnctl.compiler.autotune.problems import ConvProblem
from cnnctl.compiler.autotune.selection import AlgorithmSelector
from cnnctl.compiler.choices import Choice, get_site
from cnnctl.errors import RunError
from cnnctl.graph.fusion import Fusion

MARGIN = 0.95  # A challenger must take less than this share of the default's time, to rule out noise.
REFINED_ALGORITHMS = 2  # So many of the fastest algorithms are tried with other knobs.
MAX_SLOWDOWN = 2  # Other knobs will not rescue an algorithm that is this many times slower than the best.
# For ranking problems before any is timed: a launch takes about as long as moving this many bytes, and a byte
# as long as this many operations.
BYTES_PER_LAUNCH, FLOPS_PER_BYTE = 10**7, 100
# The fastest candidate that fuses anything is also tried without each of these.
EPILOGUES = Fusion.EPILOGUE | Fusion.REDUCTION
LEFT_UNFUSED = (Fusion.PROLOGUE, EPILOGUES, Fusion.FILTER_GRADIENT, ~Fusion.NONE)

Report = Callable[[int, int], None]  # It receives the rounds that are done, and the most that there can be.


@dataclass
class SearchResult:
    problem: ConvProblem
    trials: list[AlgorithmTrial] = field(default_factory=list)  # The heuristic's order, and then variants.
    filter_gradient: SearchResult | None = None  # It is set if some candidate computes that pass as well.

    @property
    def eligible(self) -> list[AlgorithmTrial]:
        return [t for t in self.trials if t.status == "success" and self.problem.allows(t.choice.algorithm)]

    @property
    def default(self) -> AlgorithmTrial:
        """The heuristic's choice or, if that failed its check, the next in the heuristic's order."""
        if not self.eligible:
            raise RunError(self.problem.explain_wrong_results())
        return self.eligible[0]

    @property
    def winner(self) -> AlgorithmTrial:
        default = self.default
        fastest = min(self.eligible, key=lambda trial: trial.seconds)
        return fastest if fastest.seconds < MARGIN * default.seconds else default


def search(
    selector: AlgorithmSelector, problems: Sequence[ConvProblem], seconds: float, report: Report
) -> list[SearchResult]:
    """Time every algorithm at its default knobs, with all its fusion, however long that takes.

    Then time other knobs and less fusion, until `seconds` have passed.
    """
    budget, results = Budget(seconds), _create_results(problems)
    total = 2 * len(results)
    report(0, total)
    first_round = [(result, selector.list_candidates(result.problem)) for result in results.values()]
    _time_batch(selector, first_round, THOROUGH, lambda done: report(done, total))
    _refine(selector, list(results.values()), budget, THOROUGH, report)
    return [results[problem] for problem in problems]


def search_briefly(
    selector: AlgorithmSelector, problems: Sequence[ConvProblem], seconds: float, report: Report
) -> dict[ConvProblem, Choice]:
    """Time the contenders of as many problems as `seconds` allow, the costliest first, and then refine them.

    Return the winners. A problem has none if its turn never came, or if all its contenders were inaccurate.
    """
    budget, done = Budget(seconds), 0
    results = _create_results(sorted(problems, key=_estimate_cost, reverse=True))
    report(done, 2 * len(results))
    for batch in budget.split(list(results.values())):
        first_round = [(result, selector.list_contenders(result.problem)) for result in batch]
        _time_batch(selector, first_round, BRIEF, deadline=budget.deadline)
        done += len(batch)
        report(done, 2 * len(results))
    _refine(selector, list(results.values()), budget, BRIEF, report)
    return {problem: results[problem].winner.choice for problem in problems if results[problem].eligible}


def _estimate_cost(problem: ConvProblem) -> float:
    """Return a number that grows roughly as the problem's share of a step does."""
    conv = problem.convs[0]
    moved = sum(tensor.nbytes for tensor in conv.tensors)
    return len(problem.convs) * (BYTES_PER_LAUNCH + moved + conv.geometry.flops / FLOPS_PER_BYTE)


def _refine(
    selector: AlgorithmSelector, results: list[SearchResult], budget: Budget, effort: Effort, report: Report
) -> None:
    """Time other knobs and less fusion. The problems that take the most time in a step come first."""
    timed = [result for result in results if result.eligible]
    timed.sort(key=lambda result: result.winner.seconds * len(result.problem.convs), reverse=True)
    done = len(results)
    for batch in budget.split(timed):
        variants = [(each, _list_other_knobs(selector, each) + _list_less_fusion(each)) for each in batch]
        _time_batch(selector, variants, effort, deadline=budget.deadline)
        done += len(batch)
        report(done, 2 * len(results))


def _create_results(problems: Sequence[ConvProblem]) -> dict[ConvProblem, SearchResult]:
    """If a problem can take over a filter gradient, search that one first, to learn what it would save."""
    results: dict[ConvProblem, SearchResult] = {}
    for problem in problems:
        filter_gradient = None
        if conv := problem.typical.conv.filter_gradient:
            other = problem.owner.by_site[get_site(conv)]
            filter_gradient = results.setdefault(other, SearchResult(other))
        results.setdefault(problem, SearchResult(problem, filter_gradient=filter_gradient))
    return results


def _list_other_knobs(selector: AlgorithmSelector, result: SearchResult) -> list[Choice]:
    """List the untried knobs of the fastest algorithms."""
    variants = []
    for trial in _rank_contenders(result)[:REFINED_ALGORITHMS]:
        for algorithm in selector.backend.list_variants(result.problem.convs[0], trial.choice.algorithm):
            variants.append(Choice(algorithm, selector.find_fusion(result.problem, algorithm)))
    tried = {trial.choice for trial in result.trials}
    return [variant for variant in dict.fromkeys(variants) if variant not in tried]


def _list_less_fusion(result: SearchResult) -> list[Choice]:
    """List the fastest candidate that fuses anything, with parts of its neighbourhood left unfused."""
    best = next((trial for trial in _rank_contenders(result) if trial.fused), None)
    if best is None:
        return []
    by_effect = {best.fused: best.choice}
    for left_out in LEFT_UNFUSED:
        choice = replace(best.choice, fusion=best.choice.fusion & ~left_out)
        by_effect.setdefault(result.problem.typical.find_fused(choice.fusion), choice)
    return list(by_effect.values())[1:]


def _rank_contenders(result: SearchResult) -> list[AlgorithmTrial]:
    ranked = sorted(result.eligible, key=lambda trial: trial.seconds)
    return [trial for trial in ranked if trial.seconds < MAX_SLOWDOWN * ranked[0].seconds]


def _time_batch(
    selector: AlgorithmSelector,
    batch: Sequence[tuple[SearchResult, list[Choice]]],
    effort: Effort,
    report: Callable[[int], None] = lambda done: None,
    deadline: float = math.inf,
) -> None:
    """Add a trial to each result for each of its choices. Their kernels all compile together."""
    benchmarks = []
    for result, choices in batch:
        # The trials to beat are timed again, as the machine may be busier or quieter by now.
        to_beat = dict.fromkeys([result.default, result.winner] if result.trials else [])
        trials = [_create_trial(selector, result, choice) for choice in choices]
        result.trials += trials
        if runnable := [trial for trial in trials if trial.status == "success"]:
            benchmarks.append(Benchmark(selector.backend, result.problem, [*to_beat, *runnable], effort))
    if benchmarks:
        runtime = compile_benchmarks(selector.backend, benchmarks)
        for done, benchmark in enumerate(benchmarks, 1):
            benchmark.run(runtime, deadline)
            report(done)
    for result, _ in batch:
        result.trials = [trial for trial in result.trials if trial.status != "out_of_time"]
        if result.eligible:
            selector.cache.record_pass(result.problem, result.default.choice.algorithm)
            selector.cache.record_pass(result.problem, result.winner.choice.algorithm)


def _create_trial(selector: AlgorithmSelector, result: SearchResult, choice: Choice) -> AlgorithmTrial:
    problem, apart = result.problem, result.filter_gradient
    trial = AlgorithmTrial(choice, problem.typical.find_fused(choice.fusion))
    if apart and Fusion.FILTER_GRADIENT not in trial.fused:
        trial.time_filter_gradient = lambda: apart.winner.seconds if apart.eligible else 0
    if rejection := selector.check(problem, choice):
        trial.status, trial.reason = rejection.status, rejection.reason
    if trial.status != "unsupported":
        trial.workspace = selector.count_workspace(problem.typical, choice)
    return trial
