"""A linear probe: ridge regression from features to targets, fitted once for each fold.

The fit needs only sums over the samples, and a fold's training sums are the totals less its own. So one pass
over the data fits all folds, and time grows in proportion to the number of samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cnnctl.data.samples import Array

BLOCK_VALUES = 2**22  # A block of features or of targets holds about this many values.
PENALTIES = (0.01, 0.1, 1, 10, 100)  # These are tried, as multiples of the mean variance of a feature.
MAX_SUBSAMPLE = 10_000  # This many samples are enough to choose a penalty or a temperature.

ReadTargets = Callable[[Array], Array]  # It gives a row of float32 targets for each of some samples.


class _Sums(NamedTuple):
    samples: Array
    x: Array
    y: Array
    xx: Array
    xy: Array


class _Moments(NamedTuple):
    """The means and the covariances of one fold's training samples."""

    centre: Array  # This is the mean of the features.
    means: Array  # These are the means of the targets.
    xx: Array  # Each feature has a covariance with each feature,
    xy: Array  # and one with each target.

    def solve(self, penalty: float) -> Array:
        """Return the weights of the regression.

        One eigendecomposition would serve all penalties. But its threads wait for each other so often that
        it takes ten times as long when other programs use the cores.
        """
        return np.linalg.solve(self.xx + penalty * np.eye(len(self.xx), dtype=np.float32), self.xy)


class OutOfFoldRidge:
    """Predicts each sample's targets from the samples of the other folds."""

    def __init__(self, features: Array, read_targets: ReadTargets, folds: Array) -> None:
        self._features, self._read_targets = features, read_targets
        self.folds = np.unique(folds, return_inverse=True)[1]
        self._step = max(1, BLOCK_VALUES // max(features.shape[1], read_targets(np.arange(1)).size))
        # The penalty and the temperature are chosen on these samples, whose scores fit into two blocks.
        count = min(MAX_SUBSAMPLE, 2 * self._step)
        self.subsample = np.random.RandomState(0).permutation(len(folds))[:count]

        sums = [self._add_up(np.flatnonzero(self.folds == fold)) for fold in range(self.folds.max() + 1)]
        totals = [sum(parts) for parts in zip(*sums)]
        moments = [
            _compute_moments(_Sums(*(total - part for total, part in zip(totals, own)))) for own in sums
        ]
        penalty = self._choose_penalty(moments)
        self._centres = [own.centre for own in moments]
        self._weights = [own.solve(penalty) for own in moments]
        # Both have a row for each fold. The second is the covariance of each target with its prediction.
        self.means = np.stack([own.means for own in moments])
        self.explained = np.stack([(own.xy * w).sum(axis=0) for own, w in zip(moments, self._weights)])

    def list_blocks(self, samples: Array) -> Iterator[Array]:
        """Cut a list of samples into parts whose features and targets take little memory."""
        return (samples[start : start + self._step] for start in range(0, len(samples), self._step))

    def predict(self, samples: Array) -> Array:
        """Return how far each target of these samples should lie from its mean."""
        result = np.empty((len(samples), self.means.shape[1]), np.float32)
        for fold, (centre, weights) in enumerate(zip(self._centres, self._weights)):
            for places in self.list_blocks(np.flatnonzero(self.folds[samples] == fold)):
                result[places] = (self._features[samples[places]] - centre) @ weights
        return result

    def _add_up(self, samples: Array) -> _Sums:
        sums: list[Array] = [np.zeros(())] * len(_Sums._fields)
        for block in self.list_blocks(samples):
            x, y = self._features[block], self._read_targets(block)
            own = (len(x), x.sum(axis=0, dtype=float), y.sum(axis=0, dtype=float), x.T @ x, x.T @ y)
            sums = [total + part for total, part in zip(sums, own)]
        return _Sums(*sums)

    def _choose_penalty(self, moments: list[_Moments]) -> float:
        """Choose by the correlation of predictions and targets, as the predictions are scaled afterwards."""
        penalties = np.array(PENALTIES, np.float32) * (moments[0].xx.diagonal().clip(0).mean() or 1)
        products, squares = np.zeros((2, len(penalties)))
        for fold, own in enumerate(moments):
            if len(samples := self.subsample[self.folds[self.subsample] == fold]):
                x = self._features[samples] - own.centre
                y = self._read_targets(samples) - own.means
                for index, penalty in enumerate(penalties):
                    predicted = x @ own.solve(penalty)
                    products[index] += np.vdot(predicted, y)
                    squares[index] += np.vdot(predicted, predicted)
        return float(penalties[np.argmax(products / np.sqrt(np.where(squares > 0, squares, 1)))])


def _compute_moments(sums: _Sums) -> _Moments:
    centre, means = sums.x / sums.samples, sums.y / sums.samples
    xx = sums.xx / sums.samples - np.outer(centre, centre)
    xy = sums.xy / sums.samples - np.outer(centre, means)
    return _Moments(*(moment.astype(np.float32) for moment in (centre, means, xx, xy)))
