"""Draws the splits of a cross-validation from a job's data."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cnnctl.data.dataset import Data
from cnnctl.data.samples import Array
from cnnctl.data.split import Side
from cnnctl.data.split.components import link_samples
from cnnctl.data.split.folds import assign_folds
from cnnctl.data.split.relations import Relations
from cnnctl.data.split.splitter import choose_strata
from cnnctl.data.split.stratified import find_oversized
from cnnctl.errors import InputError


def draw_folds(data: Data, count: int, seed: int = 0) -> list[Array]:
    """Return a split for each fold, as a `Side` for each of `data.origins.samples`.

    The folds divide those samples of data.train that train or validate. Each fold gets its share of every
    class. Copies, near-copies and the members of a `data.group` stay together. Samples that have already
    trained the first weights train in every fold.
    """
    origins = data.origins
    assert origins is not None
    (pool,) = np.nonzero(np.isin(origins.sides, [Side.train, Side.val]))
    samples = replace(origins.samples, rows=origins.samples.rows[pool])
    classes = choose_strata(samples, data.signature.outputs)
    relations = Relations([samples], classes, 1 / count)
    images, groups = relations.near_copies, origins.groups[pool]
    must_train = origins.seen.flag(samples)
    if must_train.mean() > 1 - 1 / (2 * count):
        must_train &= ~relations.by_chance  # In a table of few categories, rows repeat without being copies.

    if images.shape[1] > 1 and find_oversized(classes, link_samples(images), 1 / count).any():
        splits = _divide_images(images, groups, must_train, count, seed)
    else:
        splits = _divide_samples(classes, link_samples(groups, images), must_train, count, seed)
    if not all(Side.train in split and Side.val in split for split in splits):
        cause = "that have not already trained model.weights" if must_train.any() else "or groups"
        raise InputError(f"there are too few different samples {cause} for {count} folds. Use fewer folds.")
    sides = np.tile(origins.sides, (count, 1))
    sides[:, pool] = splits
    return list(sides)


def _divide_samples(classes: Array, groups: Array, must_train: Array, count: int, seed: int) -> list[Array]:
    folds, is_free = np.full(len(classes), -1), ~np.isin(groups, groups[must_train])
    folds[is_free] = assign_folds(classes[is_free], groups[is_free], count, seed)
    return [np.where(folds == fold, Side.val, Side.train) for fold in range(count)]


def _divide_images(images: Array, groups: Array, must_train: Array, count: int, seed: int) -> list[Array]:
    """Samples that share images, such as pairs of faces, are all connected. So the images are divided.

    A sample validates in a fold that has all of its images, and trains in one that has none of them.
    """
    folds = np.random.RandomState(seed).permutation(images.size) % count
    folds[images[must_train]] = -1
    splits = []
    for fold in range(count):
        is_held = folds[images] == fold
        validates = is_held.all(axis=1)
        is_related = is_held.any(axis=1) | np.isin(groups, groups[validates])
        splits.append(np.select([validates, is_related], [Side.val, Side.unused], Side.train))
    return splits
