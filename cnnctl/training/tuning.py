"""Tunes a job's step: searches for the fastest algorithms, and confirms them by timing the whole step."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from cnnctl.backends.base import Executable
from cnnctl.compiler.autotune.benchmark import AlgorithmTrial
from cnnctl.compiler.autotune.search import SearchResult, search, search_briefly
from cnnctl.compiler.autotune.verification import verify_choices
from cnnctl.compiler.choices import Choices
from cnnctl.training.step.executor import LocalExecutor
from cnnctl.training.step.planner import StepPlanner, StepPlans
from cnnctl.training.step.program import Step
from cnnctl.training.step.timing import choose_steps_per_round, time_steps
from cnnctl.training.step.trainer import Trainer
from cnnctl.training.storage.checkpoint import Arrays
from cnnctl.training.watcher import Watcher

BRIEF_SECONDS = 5  # The budget of the search that an untuned run makes on a device with a poor heuristic.
MIN_ROUNDS, MAX_ROUNDS = 3, 9  # The whole step is timed so many times with each set of algorithms.
ROUNDS_SECONDS = 4  # Once the rounds have taken this long, the smaller number is enough.


@dataclass(frozen=True)
class TuningOutcome:
    plans: StepPlans  # They have the algorithms that were stored.
    results: list[SearchResult]
    seconds_before: float  # The time of one step with the heuristic's algorithms.
    seconds_after: float


def tune(step: Step, planner: StepPlanner, weights: Arrays, watcher: Watcher) -> TuningOutcome:
    """Time every candidate, whatever the cache holds, and store the winners for later runs."""
    results = search(planner.selector, planner.problems, step.job.tune.budget, watcher.searched)
    default = planner.plan(_collect_choices(results, lambda result: result.default))
    tuned = planner.plan(_collect_choices(results, lambda result: result.winner))
    if shortage := planner.describe_shortage(tuned):
        watcher.note(
            "The fastest algorithms do not fit in memory, so the default ones stay. Setting tune.workspace "
            f"may help. {shortage}"
        )
        tuned = default
    before, after = _compare_steps(step, default, tuned, weights)
    if after > before:  # A kernel that is timed alone finds the caches warmer than it does in a step.
        tuned, after = default, before
    with planner.selector.cache.lock():
        for problem in planner.problems:
            planner.selector.cache.save_winner(problem, tuned.choices[problem.sites[0]])
    return TuningOutcome(tuned, results, before, after)


def choose_algorithms(planner: StepPlanner, recorded: Choices, budget: float, watcher: Watcher) -> StepPlans:
    """Plan with a run's recorded algorithms or, for a new run, with the best that can be found quickly."""
    selector, choices = planner.selector, planner.default_choices
    if recorded:
        choices = selector.select_all(planner.problems, recorded)
    elif planner.backend.searches_when_untuned:
        _fill_cache(planner, min(BRIEF_SECONDS, budget), watcher)
        # Another process may have stored winners too, since the planner was made.
        choices = selector.select_all(planner.problems, {})
    plans = verify_algorithms(planner, choices)
    if recorded and plans.choices != choices:
        watcher.note("Some of the run's convolution algorithms are inaccurate here, so others replace them.")
    planner.require_room(plans)
    return plans


def verify_algorithms(planner: StepPlanner, choices: Choices) -> StepPlans:
    """Plan with these algorithms, but replace any that is inaccurate on this device."""
    allowed = planner.selector.select_all(planner.problems, choices)
    return planner.plan(verify_choices(planner.selector, planner.problems, allowed))


def _fill_cache(planner: StepPlanner, seconds: float, watcher: Watcher) -> None:
    """Store a winner for each problem that has none, after a brief search.

    Timings vary, so two searches may not agree. Only one process therefore searches at a time, and it never
    replaces a winner. Runs that start together then use the same algorithms, and give the same bits.
    """
    selector, cache = planner.selector, planner.selector.cache
    if all(map(cache.load_winner, planner.problems)):
        return
    with cache.lock():
        untuned = [problem for problem in planner.problems if not cache.load_winner(problem)]
        if not untuned:
            return
        watcher.note("Timing convolution algorithms. This happens only once for these shapes.")
        # A problem that the search does not reach keeps the heuristic's choice, in later runs too. Checking
        # those first also compiles the reference kernels, which leaves the budget to the contenders.
        choices = verify_choices(selector, untuned, selector.select_all(untuned, {}))
        winners = search_briefly(selector, untuned, seconds, watcher.searched)
        for problem in untuned:
            cache.save_winner(problem, winners.get(problem, choices[problem.sites[0]]))


def _collect_choices(results: list[SearchResult], pick: Callable[[SearchResult], AlgorithmTrial]) -> Choices:
    return {site: pick(result).choice for result in results for site in result.problem.sites}


def _compare_steps(step: Step, default: StepPlans, tuned: StepPlans, weights: Arrays) -> tuple[float, float]:
    """Return the shortest time of a step with each set of plans. The two take turns on one set of buffers."""
    executor = LocalExecutor(step, tuned, other_plans=[default.step])
    trainer = Trainer(step, executor)
    trainer.start(weights)
    executables = [executor.executable]
    if default.choices != tuned.choices:
        executables.insert(0, step.link(executor.runtime, default.step))
    time_steps(trainer, 1)  # The first step touches all memory, so it is slow.
    count = choose_steps_per_round(trainer, time_steps(trainer, 1))

    def time_executable(executable: Executable) -> float:
        executor.executable = executable
        return time_steps(trainer, count)

    rounds: list[list[float]] = []
    deadline = time.monotonic() + ROUNDS_SECONDS
    while len(rounds) < (MAX_ROUNDS if time.monotonic() < deadline else MIN_ROUNDS):
        rounds.append([time_executable(executable) for executable in executables])
    return min(times[0] for times in rounds), min(times[-1] for times in rounds)
