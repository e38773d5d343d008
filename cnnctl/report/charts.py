"""Lays out curves over epochs for inline SVG. Positions are percentages of a plot, from its top left."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cnnctl.tasks.scoring import is_share
from cnnctl.training.watcher import EpochMetrics

MAX_POINTS = 500
# These words of the metrics' names have a spelling of their own in prose.
SPELLINGS = {
    "ap": "AP", "dice": "Dice", "f1": "F1", "iou": "IoU", "mae": "MAE", "map": "mAP", "r2": "R²",
    "rmse": "RMSE", "50": "at 0.5", "75": "at 0.75",
}  # fmt: skip


@dataclass(frozen=True)
class Axis:
    """An axis whose ticks are round numbers."""

    ticks: list[float]

    @classmethod
    def around(cls, low: float, high: float, finest: float = 1e-30) -> Axis:
        """Return an axis that covers `low` to `high` in about five steps, each at least `finest`."""
        if low == high and finest < 1:  # A constant, such as a fixed learning rate, is shown above zero.
            low, high = min(low, 0), max(high, 0)
        rough = max((high - low) / 5, abs(high) / 10_000, finest) if high or low else max(finest, 0.2)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        return cls([step * i for i in range(first, max(math.ceil(high / step), first + 1) + 1)])

    def place(self, value: float) -> float:
        """Return the position of a value, as a percentage of the axis."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    best: float  # This is the position of the best epoch.


def format_metric_name(name: str) -> str:
    """Turn `map_50` into "mAP at 0.5", and an output's `area.rmse` into "RMSE of area"."""
    output, _, metric = name.rpartition(".")
    spelt = " ".join(SPELLINGS.get(word, word) for word in metric.split("_"))
    return f"{spelt} of {output}" if output else spelt


def make_charts(history: Sequence[EpochMetrics], best_epoch: int) -> list[Chart]:
    """Return charts of the losses, the validation metrics and the learning rate."""
    if not history:
        return []
    step = math.ceil(len(history) / MAX_POINTS)
    shown = history[::-step][::-1]  # Counting from the end keeps the last epoch.
    charts = (
        _lay_out_chart(title, keys, shown, best_epoch) for title, keys in _plan_charts(history[0]).items()
    )
    return [chart for chart in charts if chart]


def _plan_charts(metrics: EpochMetrics) -> dict[str, dict[str, str]]:
    """Map each chart's title to its lines, and each line's name to its metric. Percentages share a chart."""
    charts = {"Loss": {"training": "train_loss", "validation": "val_loss"}, "Validation scores": {}}
    for key in metrics:
        if key.startswith("val_") and key != "val_loss":
            name = format_metric_name(key.removeprefix("val_"))
            title = "Validation scores" if is_share(key) else f"Validation {name}"
            charts.setdefault(title, {})[name] = key
    return charts | {"Learning rate": {"at each epoch's end": "lr"}}


def _lay_out_chart(
    title: str, keys: dict[str, str], history: Sequence[EpochMetrics], best: int
) -> Chart | None:
    """Return None if none of the metrics has a value."""
    series = {name: points for name, key in keys.items() if (points := _list_points(history, key))}
    if not series:
        return None
    epochs, values = zip(*itertools.chain(*series.values()))
    x, y = Axis.around(min(*epochs, best), max(epochs), finest=1), Axis.around(min(values), max(values))
    lines = {}
    for name, points in series.items():
        lines[name] = [(x.place(epoch), 100 - y.place(value)) for epoch, value in points]
    as_percent = all(is_share(key) for key in keys.values())
    x_ticks = [(x.place(tick), f"{tick:,.0f}") for tick in x.ticks]
    y_ticks = [(100 - y.place(tick), f"{100 * tick:g}%" if as_percent else f"{tick:g}") for tick in y.ticks]
    return Chart(title, lines, x_ticks, y_ticks, x.place(best))


def _list_points(history: Sequence[EpochMetrics], key: str) -> list[tuple[float, float]]:
    pairs = ((line["epoch"], line.get(key)) for line in history)
    return [(epoch, value) for epoch, value in pairs if epoch and value is not None and math.isfinite(value)]
