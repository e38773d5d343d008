"""Finds the columns that a starter job should not learn from: identifiers, and copies of the target."""

from __future__ import annotations

import numpy as np

from cnnctl.data.samples import Array
from cnnctl.data.tables.features import ID_NAME, Features

FEWEST_ROWS = 20  # In fewer, a column may count the rows or agree with the target by chance.
MOST_ROWS = 50_000  # that are compared with the target
TOLERATED_ERRORS = 0.01  # as a share of the errors that a constant answer makes


def is_an_id(name: str, values: Array) -> bool:
    """Whether a column is named like an identifier, or counts the rows.

    Measurements have such names too, as NO and uv_index do. They have fractions, or an index repeats itself.
    """
    known = values[~np.isnan(values)]
    if ID_NAME.fullmatch(name) and (known % 1 == 0).all():
        return not name.lower().endswith("index") or 2 * len(np.unique(known)) > len(known)
    is_dense = len(values) >= FEWEST_ROWS and np.ptp(values) == len(values) - 1
    return bool(is_dense and (np.diff(np.sort(values)) == 1).all())


def find_unfit_columns(features: Features, targets: Array | None) -> dict[str, str]:
    """Return the reason for leaving out each such column. `targets` has a row for each sample.

    A column that gives the target away stays if nothing else varies, since it is then all there is to learn.
    """
    columns = dict(zip(features.names, features.values[:, 0, 0].T))
    ids = {name: "looks like an id" for name, values in columns.items() if is_an_id(name, values)}
    if targets is None or len(targets) < FEWEST_ROWS:
        return ids
    rows = np.random.default_rng(0).permutation(len(targets))[:MOST_ROWS]
    answers = targets[rows].reshape(len(rows), -1).T
    others = {name: values[rows] for name, values in columns.items() if name not in ids}
    leaks = {
        name: "gives the target away"
        for name, values in others.items()
        if any(_gives_away(values, answer) for answer in answers)
    }
    has_rest = any(len(np.unique(values)) > 1 for name, values in others.items() if name not in leaks)
    return ids | leaks if has_rest else ids


def _gives_away(values: Array, target: Array) -> bool:
    """Whether a column is the target under other names or in other units, or is empty for just one class."""
    is_gap = np.isnan(values)
    if _determines(values, target) or (is_gap.any() and _determines(is_gap, target)):
        return True
    order = np.argsort(values[~is_gap], kind="stable")
    rises, changes = np.diff(values[~is_gap][order]) > 0, np.diff(target[~is_gap][order].astype(float))
    is_one_to_one = np.array_equal(rises, changes != 0) and rises.sum() >= FEWEST_ROWS
    return bool(is_one_to_one and ((changes >= 0).all() or (changes <= 0).all()))


def _determines(values: Array, target: Array) -> bool:
    """Whether each row's target is, almost without error, that of the other rows with the same value."""
    groups = np.unique(values, return_inverse=True)[1]
    _, classes, sizes = np.unique(target, return_inverse=True, return_counts=True)
    pairs, counts = np.unique(groups * len(sizes) + classes, return_counts=True)
    majorities = np.zeros(groups.max() + 1, int)
    np.maximum.at(majorities, pairs // len(sizes), counts)
    errors = len(target) - majorities[majorities > 1].sum()  # A row that is alone in its group is an error.
    return bool(len(sizes) > 1 and errors <= TOLERATED_ERRORS * (len(target) - sizes.max()))
