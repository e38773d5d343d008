"""The arithmetic that the metrics of several tasks share."""

from __future__ import annotations

import numpy as np

from cnnctl.tasks.arrays import Array


def ratio_or_none(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def mean_ratio(parts: Array, wholes: Array) -> Array:
    """Average parts / wholes along the last axis. Ratios whose whole is zero are left out."""
    ratios = parts / np.maximum(wholes, 1)
    return np.asarray(ratios.sum(axis=-1) / np.maximum(np.count_nonzero(wholes, axis=-1), 1))


def count_outcomes(answers: Array, targets: Array, classes: int) -> Array:
    """Count, in each row, how often each class is the target, the answer, and both.

    The arguments are shaped (rows, cases), and the result (3, rows, classes). A case whose target is no
    class, such as an ignored pixel, is not counted.
    """
    rows, bins = len(answers), classes + 1
    first_bins = np.arange(rows)[:, None] * bins
    answers, targets = np.where(targets < classes, answers, classes), np.minimum(targets, classes)
    correct = np.where(answers == targets, targets, classes)
    counts = [
        np.bincount((first_bins + labels).ravel(), minlength=rows * bins)
        for labels in (targets, answers, correct)
    ]
    return np.reshape(counts, (3, rows, bins))[..., :classes]


def average_precision(scores: Array, truth: Array) -> Array:
    """Compute average precision along the last axis, as scikit-learn does.

    For each positive case, take the precision among all cases that score at least as high. The result is
    the mean of those precisions, or 0 if no case is positive.
    """
    result = np.zeros(scores.shape[:-1])
    for index in np.ndindex(result.shape):
        all_scores, positives = np.sort(scores[index]), np.sort(scores[index][truth[index]])
        true_positives = len(positives) - positives.searchsorted(positives)
        predicted = len(all_scores) - all_scores.searchsorted(positives)
        result[index] = (true_positives / predicted).sum() / max(len(positives), 1)
    return result


def trace_precision_recall(scores: Array, truth: Array) -> tuple[Array, Array]:
    """Return the recall and the precision with each positive case's score as the threshold, highest first.

    These are the points of scikit-learn's `precision_recall_curve` at which the recall rises.
    """
    all_scores, positives = np.sort(scores), np.sort(scores[truth])
    thresholds = np.unique(positives)[::-1]
    true_positives = len(positives) - positives.searchsorted(thresholds)
    predicted = len(scores) - all_scores.searchsorted(thresholds)
    return true_positives / len(positives), true_positives / predicted


class Calibration:
    """Compares probabilities with how often they come true, in bins of equal width.

    As in scikit-learn's `calibration_curve`, a probability on the edge of two bins belongs to the lower one.
    """

    BINS = 15

    def __init__(self) -> None:
        self.counts = np.zeros(self.BINS, np.int64)
        self.probabilities = np.zeros(self.BINS)  # This is the sum of each bin's probabilities.
        self.hits = np.zeros(self.BINS, np.int64)  # So many of each bin's probabilities came true.

    def add(self, probabilities: Array, came_true: Array) -> None:
        bins = np.linspace(0, 1, self.BINS + 1)[1:-1].searchsorted(probabilities)
        self.counts += np.bincount(bins, minlength=self.BINS)
        self.probabilities += np.bincount(bins, probabilities, self.BINS)
        self.hits += np.bincount(bins[came_true], minlength=self.BINS)

    @property
    def error(self) -> float:
        """The expected calibration error: the bins' |frequency - mean probability|, weighted by count."""
        return float(abs(self.hits - self.probabilities).sum() / max(self.counts.sum(), 1))
