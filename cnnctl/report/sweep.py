"""Renders a sweep's page: the trials' scores over time and over each setting, and a table of them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cnnctl.job import Job, dump_job
from cnnctl.job.sweep import Range, format_choice
from cnnctl.report.charts import Axis
from cnnctl.report.page import render_template
from cnnctl.sweeps.results import Sweep, Trial, format_value
from cnnctl.tasks.scoring import format_metric, is_share

FENCE = 3  # A score this many interquartile ranges beyond the worse quartile does not stretch the axis.
MAX_LOG_TICKS = 6

Ticks = list[tuple[float, str]]  # Each has its position, as a percentage of the axis, and its text.


class Dot(NamedTuple):
    x: float
    y: float
    trial: Trial
    is_off_scale: bool


@dataclass(frozen=True)
class TrialPlot:
    """The trials' scores over one quantity. Positions are percentages of the plot, from its top left."""

    ticks: Ticks
    dots: list[Dot]
    choices: Sequence[str] = ()  # If their names are too long for ticks, the choices are numbered.


class ScoreAxis:
    """The vertical axis of all plots. A few hopeless trials lie on its edge, so the good ones stay apart."""

    def __init__(self, trials: Sequence[Trial], metric: str, sign: int) -> None:
        scores = sign * np.array([trial.score for trial in trials if trial.score is not None])
        worse, better = np.percentile(scores, [25, 75])
        if better > worse:
            scores = scores[scores >= worse - FENCE * (better - worse)]
        self._axis, self._worst = Axis.around(min(sign * scores), max(sign * scores)), -sign * math.inf
        self.ticks: Ticks = [
            (self.place(tick), f"{100 * tick:g}%" if is_share(metric) else f"{tick:g}")
            for tick in self._axis.ticks
        ]

    def place(self, score: float) -> float:
        return 100 - self._axis.place(score)

    def make_dots(self, trials: Sequence[Trial], positions: Sequence[float]) -> list[Dot]:
        dots = []
        for trial, x in zip(trials, positions, strict=True):
            y = self.place(self._worst if trial.score is None else trial.score)
            dots.append(Dot(x, min(max(y, 0), 100), trial, not 0 <= y <= 100))
        return dots


def render_sweep(sweep: Sweep, job: Job) -> bytes:
    """Return the page. `job` is that of the best trial."""
    sign, trials = job.make_scorer().metrics[job.monitor], sweep.trials
    scores = ScoreAxis(trials, job.monitor, sign)
    keys = list(sweep.importances or sweep.spec.space)
    ranked = sorted(trials, key=lambda trial: trial.rank(sign), reverse=True)
    return render_template(
        "sweep.html",
        name=job.name,
        job=dump_job(job),
        sweep=sweep,
        keys=keys,
        ranked=ranked,
        score_ticks=scores.ticks,
        history=_plot_history(trials, scores),
        plots={key: _plot_setting(key, sweep.spec.space[key], trials, scores) for key in keys},
        format_score=lambda score: "-" if score is None else format_metric(job.monitor, score),
        format_value=format_value,
    )


def _plot_history(trials: Sequence[Trial], scores: ScoreAxis) -> TrialPlot:
    axis = Axis.around(0, trials[-1].number, finest=1)
    ticks = [(axis.place(tick), f"{tick:,.0f}") for tick in axis.ticks]
    return TrialPlot(ticks, scores.make_dots(trials, [axis.place(trial.number) for trial in trials]))


def _plot_setting(
    key: str, values: Range | tuple[Any, ...], trials: Sequence[Trial], scores: ScoreAxis
) -> TrialPlot:
    tried = [trial.settings[key] for trial in trials]
    if isinstance(values, Range):
        ticks, positions = _place_logarithms(values, tried) if values.log else _place_numbers(values, tried)
        return TrialPlot(ticks, scores.make_dots(trials, positions))

    used = {*map(format_choice, tried)}
    choices = {format_choice(each): format_value(each) for each in values if format_choice(each) in used}
    centres = {choice: round(100 * (index + 0.5) / len(choices), 2) for index, choice in enumerate(choices)}
    dots = scores.make_dots(trials, [centres[format_choice(value)] for value in tried])
    names = list(choices.values())
    if len(names) * (max(map(len, names)) + 1) <= 40:  # So many characters fit under a narrow plot.
        return TrialPlot(list(zip(centres.values(), names)), dots)
    numbered = [(x, str(number)) for number, x in enumerate(centres.values(), 1)]
    return TrialPlot(numbered[:: math.ceil(len(names) / 12)], dots, names)


def _place_numbers(values: Range, tried: Sequence[float]) -> tuple[Ticks, list[float]]:
    axis = Axis.around(values.low, values.high, finest=1 if isinstance(tried[0], int) else 1e-30)
    return [(axis.place(tick), f"{tick:g}") for tick in axis.ticks], [axis.place(value) for value in tried]


def _place_logarithms(values: Range, tried: Sequence[float]) -> tuple[Ticks, list[float]]:
    """The ticks are the powers of ten in the range or, if it holds fewer than two, its bounds."""
    low, high = math.log10(values.low), math.log10(values.high)
    powers = range(math.ceil(low), math.floor(high) + 1)
    ticks = [values.low, values.high]
    if len(powers) > 1:
        ticks = [10.0**power for power in powers[:: math.ceil(len(powers) / MAX_LOG_TICKS)]]
    axis = Axis([low, high])
    return (
        [(axis.place(math.log10(tick)), f"{tick:g}") for tick in ticks],
        [axis.place(math.log10(value)) for value in tried],
    )
