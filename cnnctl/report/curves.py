"""Lays out precision-recall curves and reliability plots, which `templates/curves.html` draws.

Positions are percentages of a plot, measured from its top left.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cnnctl.data.samples import Array
from cnnctl.tasks.metrics import Calibration

CURVES = 10  # A chart has this many colours for its curves.
STEPS = 200  # A longer curve is thinned to this many steps.


@dataclass(frozen=True)
class Curve:
    name: str
    average_precision: float
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class ReliabilityBin:
    """The answers whose probabilities fall into one interval."""

    left: float
    width: float
    count: int
    share: float  # This is the bin's share of all answers.
    probability: float  # This is the mean probability of its answers.
    frequency: float  # This share of its answers was right.


def make_pr_chart(
    curves: Mapping[str, tuple[Array, Array]], average_precisions: Mapping[str, float]
) -> list[Curve]:
    """Lay out the first `CURVES` curves. Each is given as rising recalls, and the precision at each."""
    names = list(curves)[:CURVES]
    return [Curve(name, average_precisions[name], _lay_out_steps(*curves[name])) for name in names]


def _lay_out_steps(recall: Array, precision: Array) -> list[tuple[float, float]]:
    """A precision holds from the recall before it up to its own, so the area is the average precision."""
    stride = max(1, math.ceil(len(recall) / STEPS))
    ends, heights = 100 * recall[::-stride][::-1], 100 - 100 * precision[::-stride][::-1]
    x, y = np.concatenate([[0], ends.repeat(2)])[:-1], heights.repeat(2)
    return list(zip(x.round(2).tolist(), y.round(2).tolist()))


def make_reliability_plot(calibration: Calibration) -> list[ReliabilityBin]:
    """Return the bins that hold any answers."""
    width, total = 100 / calibration.BINS, int(calibration.counts.sum())
    sums = zip(calibration.counts.tolist(), calibration.probabilities.tolist(), calibration.hits.tolist())
    return [
        ReliabilityBin(index * width, width, count, count / total, probabilities / count, hits / count)
        for index, (count, probabilities, hits) in enumerate(sums)
        if count
    ]
