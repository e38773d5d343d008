"""Divides samples into stratified folds, and keeps each group in one fold."""

from __future__ import annotations

import numpy as np

from cnnctl.data.samples import Array, Indices


def assign_folds(classes: Indices, groups: Array, count: int, seed: int) -> Array:
    """Return each sample's fold, from 0 to `count` - 1. Samples with equal `groups` share a fold.

    As in scikit-learn's StratifiedGroupKFold, the largest groups are placed first, each in the fold that has
    the least of its classes. Samples that stand alone then even out what is left.

    `groups` are labelled by `link_samples`. A group's label alone decides its rank, and each fold takes a
    run of neighbouring ranks, so one more near-copy moves only a few of the samples that stand alone.
    """
    names, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    # NumPy keeps this generator's numbers.
    ranks = np.random.RandomState(seed).random_sample(names.max(initial=0) + 1)[names]
    order = np.lexsort((ranks[groups], -sizes[groups]))
    is_alone = sizes[groups[order]] == 1
    grouped, alone = order[~is_alone], order[is_alone]
    alone = alone[np.argsort(classes[alone], kind="stable")]

    folds, class_sizes = np.zeros(len(classes), int), np.bincount(classes)
    held, totals = np.zeros((count, len(class_sizes)), int), np.zeros(count, int)
    for members in _split_runs(grouped, groups):
        labels, amounts = np.unique(classes[members], return_counts=True)
        crowding = held[:, labels] @ (amounts / class_sizes[labels] ** 2)
        folds[members] = fold = np.lexsort((totals, crowding))[0]
        held[fold, labels] += amounts
        totals[fold] += len(members)
    for members in _split_runs(alone, classes):
        # Row i has what each fold would hold of the class after taking i more. The lowest places are filled.
        smallest_first = np.argsort(totals, kind="stable")
        levels = held[smallest_first, classes[members[0]]] + np.arange(len(members))[:, None]
        places = np.argsort(levels, axis=None, kind="stable")[: len(members)]
        folds[members] = np.sort(smallest_first[places % count])
        totals += np.bincount(folds[members], minlength=count)
    return folds


def _split_runs(samples: Array, keys: Array) -> list[Array]:
    """Cut a list of samples wherever their key changes."""
    return np.split(samples, np.flatnonzero(np.diff(keys[samples])) + 1) if len(samples) else []
