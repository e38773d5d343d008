"""The seeded, stratified split, which keeps related samples on one side."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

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
    parents: dict[int, int] = {}  # of the samples that are linked to others

    def root(sample: int) -> int:
        while (parent := parents.get(sample, sample)) != sample:
            parents[sample] = parents.get(parent, parent)
            sample = parents[sample]
        return sample

    units = np.arange(len(keys[0]))
    for key in filter(_repeats, keys):
        _, first, place = np.unique(key, return_index=True, return_inverse=True)
        later = np.flatnonzero(first[place] != units)
        for sample, earlier in zip(later.tolist(), first[place[later]].tolist()):
            parents[root(sample)] = root(earlier)
    units[[*parents]] = [*map(root, parents)]
    return units


def _repeats(key: Array) -> bool:
    ordered = np.sort(key)
    return bool((ordered[1:] == ordered[:-1]).any())


def held_out(y: Indices, units: Array, fraction: float, seed: int) -> Array:
    """Which samples validate: that fraction of each class, as nearly as whole `units` allow.

    Every class keeps a sample to train on and, if it can spare one, gets one to validate.
    """
    draw = _Draw(y, fraction)
    for members in (candidates := _candidates(y, units, draw.quotas, seed)):
        if draw.comes_nearer(counts := draw.counts(members)):
            draw.take(members, counts)
    for members in sorted(candidates, key=len) if 0 in draw.taken else ():
        if draw.adds_a_class(counts := draw.counts(members)):
            draw.take(members, counts)
    return np.bincount(np.array(draw.chosen, int), minlength=len(y)) > 0


class _Draw:
    """The validation samples so far, against each class's quota."""

    def __init__(self, y: Indices, fraction: float) -> None:
        self.chosen: list[int] = []
        self._y: list[int] = y.tolist()
        self._sizes: list[int] = np.bincount(y).tolist()
        self.quotas = [max(1, min(round(size * fraction), size - 1)) for size in self._sizes]
        self.taken = [0] * len(self._sizes)

    def counts(self, members: list[int]) -> dict[int, int]:
        """By class."""
        counts: dict[int, int] = {}
        for member in members:
            counts[self._y[member]] = counts.get(self._y[member], 0) + 1
        return counts

    def comes_nearer(self, counts: dict[int, int]) -> bool:
        change = 0.0
        for label, count in counts.items():
            taken, quota = self.taken[label], self.quotas[label]
            change += abs((taken + count) / quota - 1) - abs(taken / quota - 1)
        return change < 0

    def adds_a_class(self, counts: dict[int, int]) -> bool:
        return any(self.taken[label] == 0 for label in counts)

    def take(self, members: list[int], counts: dict[int, int]) -> None:
        if all(self.taken[label] + count < self._sizes[label] for label, count in counts.items()):
            self.chosen += members
            for label, count in counts.items():
                self.taken[label] += count


def _candidates(y: Indices, units: Array, quotas: list[int], seed: int) -> list[list[int]]:
    """The samples of each unit, shuffled. Of lone samples, no more than a class's quota could be chosen."""
    order = np.argsort(units, kind="stable")
    edges = np.append(np.flatnonzero(np.diff(units[order], prepend=-1)), len(order))
    # RandomState, unlike Generator, promises its numbers for all releases.
    shuffled = np.random.RandomState(seed).permutation(len(edges) - 1)
    starts, ends = edges[shuffled], edges[shuffled + 1]
    kept = ends - starts > 1
    labels = y[order[starts[~kept]]]
    kept[~kept] = _earlier_alike(labels) < np.array(quotas)[labels]
    return [order[start:end].tolist() for start, end in zip(starts[kept].tolist(), ends[kept].tolist())]


def _earlier_alike(labels: Array) -> Array:
    """For each, how many of its class come before it."""
    order, counts, found = np.argsort(labels, kind="stable"), np.bincount(labels), np.empty(len(labels), int)
    found[order] = np.arange(len(labels)) - (counts.cumsum() - counts).repeat(counts)
    return found
