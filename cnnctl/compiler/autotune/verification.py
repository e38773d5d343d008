"""Makes sure that no algorithm runs before it has given a correct result on this device.

A library's heuristic may suggest an engine that is too inaccurate for a shape. So may a run's record, if the
library has changed since. Each choice is therefore checked once, wherever it came from.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from cnnctl.backends.base import Algorithm
from cnnctl.compiler.autotune.benchmark import AlgorithmTrial, Benchmark, compile_benchmarks
from cnnctl.compiler.autotune.problems import ConvProblem
from cnnctl.compiler.autotune.selection import AlgorithmSelector
from cnnctl.compiler.autotune.validation import PLAIN_ALGORITHMS
from cnnctl.compiler.choices import Choice, Choices
from cnnctl.errors import RunError
from cnnctl.graph.fusion import Fusion


def verify_choices(selector: AlgorithmSelector, problems: Sequence[ConvProblem], choices: Choices) -> Choices:
    """Return the choices, with each inaccurate one replaced by the next in the heuristic's order."""
    if not selector.backend.searches_when_untuned:
        return choices  # All its algorithms are our own, and the tests check those.
    verified = dict(choices)
    fallbacks = {problem: _list_fallbacks(selector, problem) for problem in problems}
    pending = {problem: choices[problem.sites[0]] for problem in problems}
    while failed := _find_inaccurate(selector, pending):
        pending = {problem: next(fallbacks[problem]) for problem in failed}
        verified |= {site: choice for problem, choice in pending.items() for site in problem.sites}
    return verified


def _list_fallbacks(selector: AlgorithmSelector, problem: ConvProblem) -> Iterator[Choice]:
    """Yield each choice that the job allows, and raise an error if even more are asked for."""
    for candidate in selector.list_candidates(problem):
        choice = selector.choose_untimed(problem, candidate.algorithm)
        if problem.allows(choice.algorithm) and not selector.check(problem, choice):
            yield choice
    raise RunError(problem.explain_wrong_results())


def _find_inaccurate(selector: AlgorithmSelector, choices: Mapping[ConvProblem, Choice]) -> list[ConvProblem]:
    """Run each algorithm that has not passed yet on the bare convolution, and compare its result."""
    trials = {
        problem: AlgorithmTrial(replace(choice, fusion=Fusion.NONE), Fusion.NONE)
        for problem, choice in choices.items()
        if not _is_trusted(selector, problem, choice.algorithm)
    }
    if not trials:
        return []
    benchmarks = [Benchmark(selector.backend, problem.bare, [trial]) for problem, trial in trials.items()]
    runtime = compile_benchmarks(selector.backend, benchmarks)
    failed = []
    for (problem, trial), benchmark in zip(trials.items(), benchmarks):
        if benchmark.check(runtime):
            selector.cache.record_pass(problem, trial.choice.algorithm)
        else:
            failed.append(problem)
    return failed


def _is_trusted(selector: AlgorithmSelector, problem: ConvProblem, algorithm: Algorithm) -> bool:
    return algorithm.name in PLAIN_ALGORITHMS or selector.cache.has_passed(problem, algorithm)
