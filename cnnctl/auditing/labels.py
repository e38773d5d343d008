"""Finds the labels that out-of-fold predictions contradict.

A probe that has not seen a sample cannot have learnt its wrong label. A class is doubted only as far as both
the image itself and the frequencies of the classes speak against it. Otherwise a rare class, such as a
defect, would be doubted wherever the probe cannot tell it from a common one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cnnctl.auditing.ridge import OutOfFoldRidge
from cnnctl.data.samples import Array
from cnnctl.tasks import Classification, MultiLabel, Regression, Task
from cnnctl.tasks.regression import measure_columns
from cnnctl.tasks.scoring import format_number

FOLDS = 5
LEAST_CLASS_SIZE = 5  # A class with fewer samples is neither doubted nor suggested.
LEAST_LOG_ODDS = 2.0  # A class is listed if the odds against it exceed e ** 2, which is about 7 to 1.
LEAST_DEVIATIONS = 4.0  # A value is listed if it is this many standard deviations of the errors away.
NOISE = 0.02  # Calibration assumes that this share of the labels is random, so that those do not decide it.
TINY = 1e-6


class Doubts(NamedTuple):
    """The doubtful labels of one output."""

    samples: Array
    scores: Array  # These are log odds for classes, and standard deviations for values.
    suggestions: list[str]
    summary: str  # This says how well the probe does, which tells how far it can be trusted.
    is_checked: bool = True


def check_labels(task: Task, features: Array, read_targets: Callable[[], Array], folds: Array) -> Doubts:
    """Check one output's labels, if they describe whole images as the features do."""
    checks: dict[str, Callable[[Any, Array, Array, Array], Doubts]] = {
        "classification": check_classes,
        "multi_label": check_flags,
        "regression": check_values,
    }
    if task.type not in checks:
        return _skip(f"For {task.type}, look for wrong ones among the worst answers in a run's report.")
    if folds.max() < FOLDS - 1:
        return _skip(f"That needs {FOLDS} different images, or groups of them.")
    return checks[task.type](task, features, read_targets(), folds)


def check_classes(task: Classification, features: Array, y: Array, folds: Array) -> Doubts:
    """Use linear discriminant analysis, which is ridge regression on one-hot targets with other scales."""
    classes = np.flatnonzero(np.bincount(y) >= LEAST_CLASS_SIZE)
    (checked,) = np.nonzero(np.isin(y, classes))
    if len(classes) < 2 or np.ptp(folds[checked]) == 0:
        return _skip(f"That needs two classes with at least {LEAST_CLASS_SIZE} different images each.")
    labels, indices = classes.searchsorted(y[checked]), np.arange(len(classes))
    ridge = OutOfFoldRidge(
        features if len(checked) == len(y) else features[checked],
        lambda samples: np.asarray(labels[samples, None] == indices, np.float32),
        folds[checked],
    )

    def compute_evidence(samples: Array) -> tuple[Array, Array]:
        """Return each class's log likelihood, up to a temperature, and the log of its frequency."""
        shares = ridge.means[ridge.folds[samples]].clip(TINY)
        evidence = (ridge.predict(samples) - ridge.explained[ridge.folds[samples]] / (2 * shares)) / shares
        return np.where(shares > TINY, evidence, -np.inf), np.log(shares)

    scale = _fit_scale(*compute_evidence(ridge.subsample), labels[ridge.subsample])
    odds, rivals, agreed = np.empty(len(labels)), np.empty(len(labels), int), 0
    for block in ridge.list_blocks(np.arange(len(labels))):
        (evidence, priors), own = compute_evidence(block), (np.arange(len(block)), labels[block])
        agreed += ((scale * evidence + priors).argmax(axis=1) == labels[block]).sum()
        # If a class lies wholly in one fold, nothing is known of it there, and so it is not doubted.
        given = np.where(np.isfinite(evidence[own]), evidence[own], np.finfo(np.float32).max ** 0.5)
        against = scale * (evidence - given[:, None]) + np.minimum(priors - priors[own][:, None], 0)
        against[own] = -np.inf
        odds[block], rivals[block] = np.logaddexp.reduce(against, axis=1), against.argmax(axis=1)

    summary = (
        f"The probe agrees with {agreed / len(labels):.1%} of the labels. "
        f"Always naming the commonest class would agree with {np.bincount(labels).max() / len(labels):.1%}."
    )
    if unchecked := len(y) - len(checked):
        summary += (
            f" Classes of under {LEAST_CLASS_SIZE} images were not checked, which is {unchecked:,} in all."
        )
    (listed,) = np.nonzero(odds > LEAST_LOG_ODDS)
    return Doubts(checked[listed], odds[listed], [task.names[c] for c in classes[rivals[listed]]], summary)


def check_flags(task: MultiLabel, features: Array, y: Array, folds: Array) -> Doubts:
    """Decide on each class by itself. A sample has the score of its most doubtful one."""
    ridge = OutOfFoldRidge(features, lambda samples: y[samples].astype(np.float32), folds)
    predicted, counts = ridge.predict(np.arange(len(y))), y.sum(axis=0, dtype=int)
    odds, suggested, agreed = np.zeros(len(y)), y.copy(), np.ones(len(y), bool)
    for index in np.flatnonzero(np.minimum(counts, len(y) - counts) >= LEAST_CLASS_SIZE):
        has = y[:, index] > 0
        logits, prior = _fit_logits(predicted[:, index], has), np.log(has.sum() / (~has).sum())
        against = np.where(has, -np.maximum(logits, logits - prior), np.minimum(logits, logits - prior))
        suggested[:, index] = has ^ (against > LEAST_LOG_ODDS)
        odds, agreed = np.maximum(odds, against), agreed & ((logits > 0) == has)
    listed = np.flatnonzero(odds > LEAST_LOG_ODDS).astype(np.int32)
    summary = f"The probe agrees with all classes of {agreed.mean():.1%} of the images."
    return Doubts(listed, odds[listed], task.format_targets(suggested, listed), summary)


def check_values(task: Regression, features: Array, y: Array, folds: Array) -> Doubts:
    """A sample has the score of its worst target."""
    # The probe learns clipped values, because one misplaced decimal point would outweigh all other samples.
    low, high = np.percentile(y, (2, 98), axis=0)
    clipped = np.where(high > low, y.clip(1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low), y)
    mean, std = measure_columns(clipped)
    targets = ((clipped - mean) / std).astype(np.float32)
    predicted = OutOfFoldRidge(features, targets.__getitem__, folds).predict(np.arange(len(y)))
    predicted *= ((predicted * targets).sum(axis=0) / (predicted**2).sum(axis=0).clip(TINY)).clip(0)

    values = predicted * std + mean
    errors = abs(y - values)
    spread = np.percentile(errors, 90, axis=0) / 1.645  # Normal errors have this standard deviation.
    scores = (errors / np.maximum(spread, 0.01 * std)).max(axis=1)
    (listed,) = np.nonzero(scores > LEAST_DEVIATIONS)
    explained = 1 - ((predicted - targets) ** 2).mean() / ((targets**2).mean() or 1)
    suggestions = ["; ".join(map(format_number, row)) for row in values[listed]]
    return Doubts(listed, scores[listed], suggestions, f"The probe explains {explained:.1%} of the variance.")


def _skip(reason: str) -> Doubts:
    return Doubts(
        np.empty(0, int), np.empty(0), [], f"The labels were not checked. {reason}", is_checked=False
    )


def _fit_scale(evidence: Array, priors: Array, labels: Array) -> float:
    """Return the inverse temperature under which the labels are likeliest."""
    scales, likelihoods = 2.0 ** np.arange(-8, 12, 0.5), []
    evidence = evidence - evidence.max(axis=1, keepdims=True)
    for scale in scales.tolist():
        weights = np.exp((scale * evidence).clip(-50) + priors)
        own = weights[np.arange(len(labels)), labels] / weights.sum(axis=1)
        likelihoods.append(np.log((1 - NOISE) * own + NOISE / evidence.shape[1]).mean())
    # Where the classes lie far apart, all high scales are equally good. The lowest of them is taken.
    return float(scales[np.argmax(np.array(likelihoods) >= max(likelihoods) - 1e-3)])


def _fit_logits(scores: Array, flags: Array) -> Array:
    """Turn scores into log odds by Platt scaling, which is a logistic regression on that one number."""
    positives, negatives = flags.sum(), (~flags).sum()
    targets = np.where(flags, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    x, weights = np.stack([scores / (scores.std() or 1), np.ones(len(scores))], axis=1), np.zeros(2)
    for _ in range(50):  # This is Newton's method, with steps that are limited so that it cannot diverge.
        p = 0.5 + 0.5 * np.tanh(x @ weights / 2)
        step = np.linalg.solve((x.T * (p * (1 - p))) @ x + TINY * np.eye(2), x.T @ (targets - p))
        weights += step / max(1, abs(step).max())
        if abs(step).max() < 1e-3:
            break
    return np.asarray(x @ weights if weights[0] > 0 else np.full(len(x), np.log(positives / negatives)))
