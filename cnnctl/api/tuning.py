"""Tunes a job, and lists the time of every algorithm for every convolution pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cnnctl.api.arguments import JobLike, Overrides, as_job
from cnnctl.compiler.autotune.benchmark import AlgorithmTrial
from cnnctl.compiler.autotune.search import SearchResult
from cnnctl.compiler.choices import Choices
from cnnctl.graph.ops import Geometry
from cnnctl.training import tuning
from cnnctl.training.parallel.placement import make_one_worker_job
from cnnctl.training.preparation import prepare
from cnnctl.training.summary import JobSummary, summarise_job
from cnnctl.training.watcher import Watcher

PASSES = ("forward", "backward_data", "backward_filter")


@dataclass(frozen=True)
class CandidateTable:
    """The candidates for one pass of the layers that share a shape, fastest first."""

    layers: list[str]
    kind: str
    geometry: Geometry
    rows: list[dict[str, Any]]
    untuned_ms: float  # This is the time of the heuristic's choice.


@dataclass(frozen=True)
class Tuning:
    """The times that `tune` has measured."""

    summary: JobSummary = field(repr=False)
    tables: list[CandidateTable] = field(repr=False)
    step_ms_before: float  # This step has the algorithms that the heuristic chooses.
    step_ms_after: float

    def to_json(self) -> list[dict[str, Any]]:
        rows = []
        for table in self.tables:
            for layer in table.layers:
                rows += [{"layer": layer, "pass": table.kind} | row for row in table.rows]
        order = _number_layers(self.summary, [row["layer"] for row in rows])
        return sorted(rows, key=lambda row: (order[row["layer"]], PASSES.index(row["pass"])))


def tune(job: JobLike, overrides: Overrides = (), *, watcher: Watcher | None = None) -> Tuning:
    """Time every algorithm for every convolution pass, and store the winners, which `train` then uses."""
    watcher = watcher or Watcher()
    step, planner, weights = prepare(make_one_worker_job(as_job(job, overrides), watcher), watcher)
    planner.require_room(planner.plan())
    outcome = tuning.tune(step, planner, weights, watcher)
    summary, choices = summarise_job(step, outcome.plans), outcome.plans.choices
    order = _number_layers(summary, [layer for layer, _ in choices])
    tables = [_make_table(result, choices, order) for result in outcome.results]
    tables.sort(key=lambda table: (order[table.layers[0]], PASSES.index(table.kind)))
    return Tuning(summary, tables, 1000 * outcome.seconds_before, 1000 * outcome.seconds_after)


def _number_layers(summary: JobSummary, tuned: list[str]) -> dict[str, int]:
    """Number the network's layers in order, and then any other tuned names, such as an optimizer's GEMMs."""
    names = [layer.name for layer in summary.layers] + tuned
    return {name: number for number, name in enumerate(dict.fromkeys(names))}


def _make_table(result: SearchResult, choices: Choices, order: dict[str, int]) -> CandidateTable:
    sites, conv = result.problem.sites, result.problem.convs[0]
    trials = sorted(result.trials, key=lambda trial: (trial.status != "success", trial.seconds))
    rows = [_describe_trial(trial, trial.choice == choices[sites[0]]) for trial in trials]
    layers = sorted((layer for layer, _ in sites), key=lambda layer: order[layer])
    return CandidateTable(layers, conv.kind, conv.geometry, rows, 1000 * result.default.seconds)


def _describe_trial(trial: AlgorithmTrial, chosen: bool) -> dict[str, Any]:
    algorithm = trial.choice.algorithm
    return {
        "algo": algorithm.name,
        "knobs": dict(algorithm.knobs),
        "fusion": trial.fused.to_names(),
        "status": trial.status,
        "reason": trial.reason or None,
        "time_ms": 1000 * trial.seconds if trial.status == "success" else None,
        "memory": trial.workspace,
        "determinism": "deterministic" if algorithm.deterministic else "non_deterministic",
        "math_type": algorithm.math_type,
        "chosen": chosen,
    }
