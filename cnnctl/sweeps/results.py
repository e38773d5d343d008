"""What a sweep has found."""

from __future__ import annotations

import json
import math
import statistics
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from cnnctl.job.loader import dump_yaml
from cnnctl.job.sweep import SweepSpec, format_choice
from cnnctl.sweeps.folder import SweepFolder
from cnnctl.training.run import Run

State = Literal["complete", "pruned", "diverged", "failed"]


@dataclass(frozen=True)
class Trial:
    """One of a sweep's finished trials."""

    number: int  # Trials count from 1.
    settings: dict[str, Any]
    state: State
    score: float | None  # A pruned trial has the score that it had reached.
    loss: float | None = None  # This is the validation loss that goes with the score.
    fold_scores: list[float] = field(default_factory=list)
    epochs: int = 0  # This counts the epochs of all folds.
    seconds: float = 0
    reason: str | None = None  # This says why it diverged or failed.

    @property
    def spread(self) -> float | None:
        """The sample standard deviation of the folds' scores."""
        return statistics.stdev(self.fold_scores) if len(self.fold_scores) > 1 else None

    def rank(self, sign: int) -> tuple[float, ...]:
        """A better trial ranks higher. `sign` is -1 if a lower score is better.

        On a small validation set many trials have the same accuracy, so the loss breaks ties.
        """
        score = -math.inf if self.score is None else sign * self.score
        return self.state == "complete", score, -(self.loss or 0), -self.number


@dataclass(frozen=True)
class Sweep:
    """A finished sweep."""

    folder: Path
    best: Trial
    run: Run  # This is the run of the best settings. It alone has test scores.
    trials: list[Trial] = field(repr=False)
    importances: dict[str, float] = field(repr=False)  # They add up to 1. A few trials give none.
    spec: SweepSpec = field(repr=False)

    @property
    def best_job(self) -> Path:
        return SweepFolder(self.folder).best_job

    def describe_states(self) -> str:
        states = Counter(trial.state for trial in self.trials)
        return ", ".join(f"{count:,} {state}" for state, count in states.most_common())

    def to_json(self) -> dict[str, Any]:
        return {
            "best": asdict(self.best),
            "trials": [asdict(trial) for trial in self.trials],
            "metric": self.run.monitor,
            "importances": self.importances,
            "test": self.run.test,
            "job": str(self.best_job),
            "run": str(self.run),
        }


def format_value(value: Any) -> str:
    """Show a setting briefly, as a job file would have it."""
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, str):
        return value
    return dump_yaml([json.loads(format_choice(value))], is_one_line=True).strip()[1:-1]
