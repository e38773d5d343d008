"""Finds images that are too close to another one, and images that are far from all others."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cnnctl.data.samples import Array, Samples
from cnnctl.data.split.relations import Relations
from cnnctl.data.split.splitter import USUAL_FRACTION

BLOCK = 1024  # This many samples are compared with the others at a time.
LEAST_SIMILARITY = 0.4  # Unrelated images have a similarity of about 0, and copies have 1.
NEIGHBOURS = 10  # An image's distance from the data is its mean distance from this many nearest others.
REFERENCES = 4096  # The neighbours are sought among at most this many images, which keeps the time linear.
FENCE = 1.5  # By Tukey's rule, an outlier is this many interquartile ranges beyond the upper quartile.
ALWAYS_LISTED = 1  # So many percent of the images are listed anyway, as in varied data none pass that fence.


def standardise_features(features: Array) -> Array:
    """Return a float32 copy in which each feature has mean 0 and variance 1."""
    x = features.astype(np.float32)
    x -= x.mean(axis=0, dtype=np.float64).astype(np.float32)
    x /= np.sqrt(np.einsum("ij,ij->j", x, x) / len(x)).clip(1e-4)
    return x


def label_near_copies(parts: Sequence[Samples]) -> Array:
    """Give one label to each set of near-copies, by the search that keeps them on one side of a split."""
    classes = np.zeros(sum(map(len, parts)), np.int32)
    return Relations(parts, classes, USUAL_FRACTION).near_copies[:, 0]


def list_duplicates(near_copies: Array, standardised: Array) -> list[Array]:
    """Return the sets of near-copies whose features agree too, the most similar first.

    The search compares only coarse layouts, so it now and then joins two different pictures.
    """
    (shared,) = np.nonzero(np.bincount(near_copies)[near_copies] > 1)
    shared = shared[np.argsort(near_copies[shared], kind="stable")]
    found, own = [], np.arange(len(near_copies))
    for members in np.split(shared, np.flatnonzero(np.diff(near_copies[shared])) + 1):
        distances = _measure_distances(standardised, members, members[:BLOCK], own, 1)
        if (is_near := distances <= 1 - LEAST_SIMILARITY).sum() > 1:
            found.append((round(float(distances[is_near].mean()), 4), members[is_near]))
    return [members for _, members in sorted(found, key=lambda pair: pair[0])]


def find_outliers(features: Array, near_copies: Array) -> list[tuple[int, float]]:
    """Return each sample that is unusually far from its neighbours, with that distance, the farthest first.

    Near-copies count once and are not each other's neighbours, so a hundred blank frames are all outliers.
    """
    distinct = np.unique(near_copies, return_index=True)[1]
    if len(distinct) <= NEIGHBOURS:
        return []
    references = np.random.RandomState(0).permutation(distinct)[:REFERENCES]
    distances = _measure_distances(features, np.arange(len(features)), references, near_copies, NEIGHBOURS)
    lower, upper, farthest = np.percentile(distances[distinct], (25, 75, 100 - ALWAYS_LISTED))
    (found,) = np.nonzero(distances > min(upper + FENCE * (upper - lower), farthest))
    found = found[np.argsort(-distances[found], kind="stable")]
    return list(zip(found.tolist(), distances[found].tolist()))


def _measure_distances(points: Array, samples: Array, references: Array, groups: Array, count: int) -> Array:
    """Return each sample's mean cosine distance from the `count` nearest references of other groups."""
    others, distances = _normalise_rows(points[references]).T, np.empty(len(samples))
    for start in range(0, len(samples), BLOCK):
        block = samples[start : start + BLOCK]
        similarities = _normalise_rows(points[block]) @ others
        similarities[groups[block, None] == groups[references]] = -1
        similarities.partition(-count, axis=1)
        distances[start : start + BLOCK] = 1 - similarities[:, -count:].mean(axis=1)
    return distances


def _normalise_rows(x: Array) -> Array:
    x = x.astype(np.float32)
    x /= np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12)
    return x
