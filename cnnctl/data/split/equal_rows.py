"""Tells copied rows of a table from rows that are equal by chance.

A table of a few categories repeats every combination, and new rows will repeat them too, so its equal rows
are separate samples. Rows of measurements that agree in every digit are copies.
"""

from __future__ import annotations

import numpy as np

from cnnctl.data.samples import Array

TOLERANCE = 50  # The estimate is rough, so a row may repeat this many times as often as chance predicts.
CATEGORY_REPEATS = 20  # If the average row occurs this often, the table holds only categories.


def find_chance_repeats(rows: Array, counts: Array) -> Array:
    """Flag those of a table's distinct `rows` that chance would repeat about as often as `counts` says.

    A row's probability is estimated in two ways, and the larger counts. The first takes the columns to be
    independent. The second is the chain rule, which allows for columns that follow from others, as one-hot
    columns do: it predicts each value from the other distinct rows that agree in all earlier columns.
    """
    total = counts.sum()
    if total >= CATEGORY_REPEATS * len(rows):
        return np.ones(len(rows), bool)
    needed = np.where(counts > 1, (counts - 1) / (TOLERANCE * total), np.inf)
    independent, chained = np.ones(len(rows)), np.ones(len(rows))
    prefixes = np.zeros(len(rows), int)  # equal for the rows that agree in all columns so far
    agreeing = np.full(len(rows), len(rows))
    for column in rows.T:
        _, values = np.unique(column, return_inverse=True)
        frequency = np.bincount(values, counts)[values] / total
        _, prefixes, sizes = np.unique(prefixes * len(rows) + values, return_inverse=True, return_counts=True)
        independent *= frequency
        # The row itself counts as its value's overall frequency, so that it cannot explain itself.
        chained *= (sizes[prefixes] - 1 + frequency) / agreeing
        agreeing = sizes[prefixes]
        if (np.maximum(independent, chained) < needed).all():
            break
    return np.asarray(np.maximum(independent, chained) >= needed)
