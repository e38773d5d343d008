"""Connected components: the sets of samples that must stay on one side of a split."""

from __future__ import annotations

import numpy as np

from cnnctl.data.samples import Array


def find_components(count: int, first: Array, second: Array) -> Array:
    """Label each of `count` nodes with the lowest node that it is connected to.

    Edge i joins the nodes `first[i]` and `second[i]`. Each round hooks every root to the lowest root beside
    it and then flattens the trees by pointer jumping, so even a long chain takes few rounds.
    """
    labels = np.arange(count)
    while len(first):
        np.minimum.at(labels, np.maximum(first, second), np.minimum(first, second))
        while not np.array_equal(grandparents := labels[labels], labels):
            labels = grandparents
        first, second = labels[first], labels[second]
        apart = first != second
        first, second = first[apart], second[apart]
    return labels


def link_samples(*keys: Array) -> Array:
    """Give one label to all samples that are connected through shared keys.

    Each array holds one key for each sample, or a row of keys. Keys of different arrays never match.
    """
    first, second = [np.empty(0, int)], [np.empty(0, int)]
    for key in filter(has_repeats, keys):
        owners = np.arange(key.size) // key[0].size
        _, earliest, inverse = np.unique(key.ravel(), return_index=True, return_inverse=True)
        first.append(owners)
        second.append(owners[earliest[inverse]])
    return find_components(len(keys[0]), np.concatenate(first), np.concatenate(second))


def has_repeats(values: Array) -> bool:
    ordered = np.sort(values, axis=None)
    return bool((ordered[1:] == ordered[:-1]).any())


def count_earlier_equals(values: Array) -> Array:
    """For each value, count the equal values that come before it."""
    if not has_repeats(values):
        return np.zeros(len(values), int)
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    earlier = np.empty(len(values), int)
    earlier[order] = np.arange(len(values)) - ordered.searchsorted(ordered)
    return earlier


def flag_templates(keys: Array) -> Array:
    """Flag the keys that most samples share, given a key or a row of keys for each sample.

    Such an image is a template, or stands for a missing one, and so identifies no sample.
    """
    _, inverse, counts = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
    return np.asarray(counts[inverse] > max(len(keys) / 2, 1)).reshape(keys.shape)
