"""The seeded, stratified draw of validation samples, which takes whole groups at a time."""

from __future__ import annotations

from collections import Counter

import numpy as np

from cnnctl.data.samples import Array, Indices
from cnnctl.data.split.components import count_earlier_equals

SMALL_GROUP = 12  # samples: a group of this size is held out whole, even if it exceeds its class's quota


def draw_validation(
    classes: Indices,
    groups: Array,
    fraction: float,
    seed: int,
    must_train: Array | None = None,
    exact_groups: Array | None = None,
) -> Array:
    """Flag the samples that validate: `fraction` of each class, as nearly as whole groups allow.

    Every class keeps a sample to train on and, if it can spare one, gets one to validate. A group is never
    drawn if `must_train` flags one of its samples.

    `exact_groups` are the groups before near-copies joined some of them, and both are labelled by
    `link_samples`. They decide the order of the draw, so one more near-copy changes only a few samples.
    """
    draw = _Draw(classes, fraction)
    barred = np.empty(0, int) if must_train is None else groups[must_train]
    labels = np.unique(groups if exact_groups is None else exact_groups)
    # NumPy promises the numbers of RandomState, but not those of Generator, for all of its releases.
    labels = np.random.RandomState(seed).permutation(labels)
    labels = labels[np.isin(labels, groups) & ~np.isin(labels, barred)]
    order, starts, ends = _locate_groups(classes, groups, labels, draw.quotas)
    chosen = np.zeros(len(classes), bool)
    if (ends - starts == 1).all():  # Lone samples are within their quotas, so the loop would take them all.
        chosen[order[starts]] = True
        return chosen & (np.bincount(classes) > 1)[classes]

    candidates = [order[start:end].tolist() for start, end in zip(starts.tolist(), ends.tolist())]
    for members in candidates:
        if draw.comes_nearer(members):
            draw.take(members)
    if 0 in draw.taken:
        for members in sorted(candidates, key=len):
            if draw.adds_a_class(members):
                draw.take(members)
    chosen[draw.chosen] = True
    return chosen


def find_oversized(classes: Indices, groups: Array, fraction: float) -> Array:
    """Flag the samples of the groups that keep a class from giving its `fraction`.

    A large group is harmless while its class has enough other samples: it simply trains. Once such groups
    make up most of a class, no draw of whole groups can represent that class.
    """
    sizes = np.bincount(classes)
    cells, counts = np.unique(groups * len(sizes) + classes, return_counts=True)
    cell_groups, cell_classes = np.divmod(cells, len(sizes))
    limits = np.minimum(np.maximum(1.5 * fraction * sizes, SMALL_GROUP), sizes / 2)
    large = counts > np.maximum(limits[cell_classes], 1)
    crowded = np.bincount(cell_classes, counts * large, len(sizes)) > sizes / 2
    return np.isin(groups, cell_groups[large & crowded[cell_classes]])


class _Draw:
    """The validation samples that have been chosen so far, and each class's quota."""

    def __init__(self, classes: Indices, fraction: float) -> None:
        self._classes: list[int] = classes.tolist()
        self._sizes: list[int] = np.bincount(classes).tolist()
        self.quotas = [max(1, min(round(size * fraction), size - 1)) for size in self._sizes]
        self.taken = [0] * len(self._sizes)
        self.chosen: list[int] = []

    def comes_nearer(self, members: list[int]) -> bool:
        """Whether these samples would bring their classes nearer to their quotas, on balance."""
        change = 0.0
        for label, count in self._count_classes(members).items():
            taken, quota = self.taken[label], self.quotas[label]
            change += abs((taken + count) / quota - 1) - abs(taken / quota - 1)
        return change < 0

    def adds_a_class(self, members: list[int]) -> bool:
        return any(self.taken[self._classes[member]] == 0 for member in members)

    def take(self, members: list[int]) -> None:
        """Choose these samples, unless that would leave a class with nothing to train on."""
        counts = self._count_classes(members)
        if all(self.taken[label] + count < self._sizes[label] for label, count in counts.items()):
            self.chosen += members
            for label, count in counts.items():
                self.taken[label] += count

    def _count_classes(self, members: list[int]) -> dict[int, int]:
        if len(members) == 1:  # This is the usual case, and a Counter is slow to make.
            return {self._classes[members[0]]: 1}
        return Counter(self._classes[member] for member in members)


def _locate_groups(
    classes: Indices, groups: Array, labels: Array, quotas: list[int]
) -> tuple[Array, Array, Array]:
    """Return the samples sorted by group, and where each group that could be drawn starts and ends.

    The groups come in the order of `labels`.
    """
    order = np.argsort(groups, kind="stable")
    edges = np.append(np.flatnonzero(np.diff(groups[order], prepend=-1)), len(order))
    shuffled = groups[order[edges[:-1]]].searchsorted(labels)
    starts, ends = edges[shuffled], edges[shuffled + 1]

    # Of the samples that stand alone, only a quota's worth in each class can ever be chosen.
    alone = ends - starts == 1
    lone_classes = classes[order[starts[alone]]]
    kept = ~alone
    kept[alone] = count_earlier_equals(lone_classes) < np.array(quotas)[lone_classes]
    return order, starts[kept], ends[kept]
