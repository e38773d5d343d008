"""Curves over epochs, laid out for inline SVG. Places are percentages of the plot, from its top left."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cnnctl.tasks.scoring import is_share
from cnnctl.training.watcher import EpochMetrics

MOST_POINTS = 500


@dataclass(frozen=True)
class Axis:
    """From one round number to another."""

    ticks: list[float]

    @classmethod
    def around(cls, low: float, high: float, finest: float = 1e-30) -> Axis:
        rough = max((high - low) / 5, abs(high) / 10_000, finest) if high or low else max(finest, 0.2)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        return cls([step * i for i in range(first, max(math.ceil(high / step), first + 1) + 1)])

    def place(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    best: float  # the place of the best epoch


def charts_of(history: Sequence[EpochMetrics], best_epoch: int) -> list[Chart]:
    """The losses, the task's own validation metrics, and the learning rate."""
    own = [key for key in (history[0] if history else ()) if key.startswith("val_") and key != "val_loss"]
    names = {key: key.removeprefix("val_").replace("_", " ") for key in own}
    wanted = {
        "Loss": {"training": "train_loss", "validation": "val_loss"},
        "Validation scores": {names[key]: key for key in own if is_share(key)},
        **{f"Validation {names[key]}": {names[key]: key} for key in own if not is_share(key)},
        "Learning rate": {"at each epoch's end": "lr"},
    }
    shown = history[:: -max(1, math.ceil(len(history) / MOST_POINTS))][::-1]
    charts = (_chart(title, keys, shown, best_epoch) for title, keys in wanted.items())
    return [chart for chart in charts if chart]


def _chart(title: str, keys: dict[str, str], history: Sequence[EpochMetrics], best: int) -> Chart | None:
    series = {name: points for name, key in keys.items() if (points := _points(history, key))}
    if not series:
        return None
    epochs, values = zip(*(point for points in series.values() for point in points))
    x, y = Axis.around(min(*epochs, best), max(epochs), finest=1), Axis.around(min(values), max(values))
    as_percent = all(is_share(key) for key in keys.values())
    return Chart(
        title,
        {name: [(x.place(a), 100 - y.place(b)) for a, b in points] for name, points in series.items()},
        [(x.place(tick), f"{tick:,.0f}") for tick in x.ticks],
        [(100 - y.place(tick), f"{100 * tick:g}%" if as_percent else f"{tick:g}") for tick in y.ticks],
        x.place(best),
    )


def _points(history: Sequence[EpochMetrics], key: str) -> list[tuple[float, float]]:
    pairs = ((line["epoch"], line.get(key)) for line in history)
    return [(epoch, value) for epoch, value in pairs if epoch and value is not None and math.isfinite(value)]
