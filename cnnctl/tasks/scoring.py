"""Scores a whole network, which has one output or several."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from cnnctl.tasks.arrays import Array
from cnnctl.tasks.base import Outputs, Scores, Task

Batch = Mapping[str, Outputs]  # The keys are the names of the network's outputs.
SHARES = {"accuracy", "precision", "recall", "iou", "average_precision"}
SHARES |= {"mean_recall", "mean_iou", "mean_dice", "mean_ap", "mean_f1"}
SHARES |= {"map", "map_50", "map_75", "ap", "ap_50"}


def is_share(metric: str) -> bool:
    """Whether a metric is shown as a percentage. Its name may start with `val_` or with an output's name."""
    return metric.removeprefix("val_").rpartition(".")[2] in SHARES


def format_metric(metric: str, value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    if is_share(metric):
        return f"{value:.2%}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1e3 else format_number(value)


def format_number(value: float) -> str:
    """Show at least four digits. Large everyday numbers, such as prices, get no exponent."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


@dataclass(frozen=True)
class Scorer:
    """Computes the loss and the metrics of all outputs.

    With several outputs, a metric is called OUTPUT.METRIC, and `loss` is the weighted sum of their losses.
    """

    tasks: Mapping[str, Task]
    weights: Mapping[str, float]

    @property
    def metrics(self) -> dict[str, int]:
        """Map each metric to 1 if higher is better, or to -1 if lower is better."""
        directions = {"loss": -1}
        for output, task in self.tasks.items():
            for metric, direction in {"loss": -1, **task.metrics}.items():
                directions[self.name_metric(output, metric)] = direction
        return directions

    @property
    def monitor(self) -> str:
        """The metric that picks the best epoch by default."""
        first, *others = self.tasks.values()
        return "loss" if others else first.monitor

    def name_metric(self, output: str, metric: str) -> str:
        return f"{output}.{metric}" if len(self.tasks) > 1 else metric

    def measure(self, batches: Iterable[Batch], passes: int = 1) -> dict[str, Array]:
        """Return each of `metrics`, with a value for each pass over the data."""
        with closing(Scoreboard(self, passes)) as scoreboard:
            for batch in batches:
                scoreboard.add(batch)
            return scoreboard.measure()

    def score(self, batches: Iterable[Batch], count: int) -> Scores:
        """Return the metrics and the scores by class, for one pass over `count` samples."""
        with closing(Scoreboard(self)) as scoreboard:
            for batch in batches:
                scoreboard.add(batch)
            return scoreboard.score(count)


class Scoreboard:
    """The running state of a `Scorer`: each output's tally, and the loss of each sample."""

    def __init__(self, scorer: Scorer, passes: int = 1) -> None:
        self._scorer, self._passes = scorer, passes
        tasks = scorer.tasks
        self._tallies = {name: task.kind.start_tally(len(task.names), passes) for name, task in tasks.items()}
        self._losses: dict[str, list[Array]] = {name: [] for name in tasks}
        self._loss_weights: dict[str, list[Array]] = {name: [] for name in tasks}

    def add(self, batch: Batch) -> None:
        for name, (values, targets, losses, weights) in batch.items():
            assert targets is not None and losses is not None
            weights = np.ones(len(losses)) if weights is None else weights
            self._tallies[name].add(self._scorer.tasks[name].prepare_for_tally(values), targets)
            self._losses[name].append(losses.reshape(self._passes, -1))
            self._loss_weights[name].append(weights.reshape(self._passes, -1))

    def measure(self) -> dict[str, Array]:
        return self._measure(self._summarise())

    def score(self, count: int) -> Scores:
        summaries = self._summarise()
        metrics = {metric: float(values[0]) for metric, values in self._measure(summaries).items()}
        outputs = {}
        for name, task in self._scorer.tasks.items():
            own = {key: metrics[self._scorer.name_metric(name, key)] for key in ("loss", *task.metrics)}
            outputs[name] = Scores(count, own, task.score_classes(summaries[name]))
        return Scores(count, metrics, outputs=outputs) if len(outputs) > 1 else next(iter(outputs.values()))

    def close(self) -> None:
        for tally in self._tallies.values():
            tally.close()

    def _summarise(self) -> dict[str, Any]:
        return {name: task.summarise(self._tallies[name]) for name, task in self._scorer.tasks.items()}

    def _measure(self, summaries: Mapping[str, Any]) -> dict[str, Array]:
        scorer, metrics, total = self._scorer, dict[str, Array](), np.zeros(1)
        for name, task in scorer.tasks.items():
            weight = np.maximum(_sum_batches(self._loss_weights[name]), 1e-30)
            loss = _sum_batches(self._losses[name]) / weight
            for metric, values in {"loss": loss, **task.measure(summaries[name])}.items():
                metrics[scorer.name_metric(name, metric)] = values
            total = total + scorer.weights[name] * loss
        metrics.pop("loss", None)  # A single output's loss gives way to its weighted loss.
        return {"loss": total} | metrics


def _sum_batches(batches: list[Array]) -> Array:
    return np.asarray(np.concatenate(batches, axis=1).sum(axis=1, dtype=np.float64))
