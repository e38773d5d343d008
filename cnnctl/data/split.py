"""The seeded, stratified split, which keeps related samples on one side."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from cnnctl.data.samples import Array, Indices
from cnnctl.data.sources import Source
from cnnctl.errors import InputError


def groups_of(source: Source, group: str) -> Sequence[str]:
    """Each sample's group: from the column of that name, or else from that pattern on its file's name."""
    if source.groups is not None:
        return source.groups
    if not isinstance(source.images, list):
        raise InputError(
            f"{source.origin}: data.group needs file names, or a column or .npz array named {group!r}."
        )
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise InputError(f"data.group: {group!r} is no column and no regular expression ({error}).") from None
    return [_matched(pattern, path) for path in source.images]


def _matched(pattern: re.Pattern[str], path: str) -> str:
    match = pattern.search(os.path.basename(path))  # noqa: PTH119 - Path is slow
    if not match or not match[0]:
        raise InputError(
            f"{path}: data.group {pattern.pattern!r} is no column, and does not match this file's name. "
            "For names such as plant12_a.jpg, a fitting pattern is '^([^_]+)_'."
        )
    return "/".join(filter(None, match.groups())) or match[0]


def linked(*keys: Array) -> Array:
    """One number for all samples that are connected by having any key in common."""
    parent = list(range(len(keys[0])))

    def root(sample: int) -> int:
        while parent[sample] != sample:
            parent[sample] = parent[parent[sample]]
            sample = parent[sample]
        return sample

    for key in keys:
        _, first, place = np.unique(key, return_index=True, return_inverse=True)
        for sample in np.flatnonzero(first[place] != np.arange(len(key))).tolist():
            parent[root(sample)] = root(int(first[place[sample]]))
    return np.fromiter(map(root, range(len(parent))), np.int64, len(parent))


def held_out(y: Indices, units: Array, fraction: float, seed: int) -> Array:
    """Which samples validate: that fraction of each class, as nearly as whole `units` allow.

    Every class keeps a sample to train on and, if it can spare one, gets one to validate.
    """
    draw = _Draw(y, fraction)
    for members in _shuffled(units, seed):
        if draw.comes_nearer(members):
            draw.take(members)
        if not draw.short:
            return draw.chosen
    for members in sorted(_shuffled(units, seed), key=len):
        if draw.adds_a_class(members):
            draw.take(members)
    return draw.chosen


class _Draw:
    """The validation samples so far, against each class's quota."""

    def __init__(self, y: Indices, fraction: float) -> None:
        self.y, self.chosen = y, np.zeros(len(y), bool)
        self.sizes: list[int] = np.bincount(y).tolist()
        self.quotas = [max(1, min(round(size * fraction), size - 1)) for size in self.sizes]
        self.taken = [0] * len(self.sizes)
        self.short = {label for label, size in enumerate(self.sizes) if size > 1}

    def comes_nearer(self, members: Array) -> bool:
        def error(label: int, extra: int) -> float:
            return abs((self.taken[label] + extra) / self.quotas[label] - 1)

        return sum(error(label, count) - error(label, 0) for label, count in self._counts(members)) < 0

    def adds_a_class(self, members: Array) -> bool:
        return any(self.taken[label] == 0 for label, _ in self._counts(members))

    def take(self, members: Array) -> None:
        counts = self._counts(members)
        if all(self.taken[label] + count < self.sizes[label] for label, count in counts):
            self.chosen[members] = True
            for label, count in counts:
                self.taken[label] += count
                if self.taken[label] >= self.quotas[label]:
                    self.short.discard(label)

    def _counts(self, members: Array) -> list[tuple[int, int]]:
        return list(Counter(self.y[members].tolist()).items())


def _shuffled(units: Array, seed: int) -> Iterator[Array]:
    """The samples of each unit. RandomState, unlike Generator, promises its numbers for all releases."""
    order = np.argsort(units, kind="stable")
    edges = np.append(np.unique(units[order], return_index=True)[1], len(order))
    return (
        order[edges[unit] : edges[unit + 1]]
        for unit in np.random.RandomState(seed).permutation(len(edges) - 1)
    )
