"""The seeded, stratified split, which keeps related samples on one side."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from cnnctl.data.digests import fingerprint
from cnnctl.data.samples import Array, Indices, Samples
from cnnctl.data.sources import Source
from cnnctl.data.sources.base import are_rows
from cnnctl.data.spec import DataSpec
from cnnctl.errors import InputError
from cnnctl.tasks import Task


def with_validation(
    source: Source,
    splits: dict[str, Samples],
    spec: DataSpec,
    tasks: Mapping[str, Task],
    recorded: str | None,
) -> dict[str, Samples]:
    """The splits, with a fraction of the training samples held out. Copies of one stay together."""
    assert isinstance(spec.val, float)
    samples, rows, draw = splits["train"], splits["train"].rows, (spec.val, spec.split_seed)
    y = max((task.strata(samples.targets[name])[rows] for name, task in tasks.items()), key=np.max)
    groups = np.array(groups_of(source, spec.group))[rows] if spec.group else rows

    def parted(chosen: Array) -> dict[str, Samples]:
        return splits | {
            "train": replace(samples, rows=rows[~chosen]),
            "val": replace(samples, rows=rows[chosen]),
        }

    chosen = held_out(y, linked(groups, samples.digests[rows]), *draw)
    if (lacking := ~np.isin(y, y[chosen])).any():
        # Version 0.1 then let all copies part.
        if recorded and fingerprint(earlier := parted(held_out(y, linked(groups), *draw)), tasks) == recorded:
            return earlier
        # Rows of a few categories are equal by chance, so there a class of nothing else may still validate.
        if all(map(are_rows, samples.inputs.values())):
            keys = np.where(lacking, np.arange(len(rows), dtype=np.uint64), samples.digests[rows])
            freer = held_out(y, linked(groups, keys), *draw)
            chosen = freer if len(np.unique(y[freer])) > len(np.unique(y[chosen])) else chosen
    if not chosen.any():
        raise InputError(
            f"{source.origin}: too few {'groups' if spec.group else 'different samples'} to hold any out and "
            "still train on every class. Add data, or set data.val to none."
        )
    return parted(chosen)


def remarks(train: Samples, val: Samples, tasks: Mapping[str, Task]) -> list[str]:
    return _unvalidated(train, val, tasks) + _repeated(train, val)


def _repeated(train: Samples, val: Samples) -> list[str]:
    count = np.isin(val.digests[val.rows], train.digests[train.rows]).sum()
    return [f"{count:,} validation sample(s) also train, as some class has no others."] if count else []


def _unvalidated(train: Samples, val: Samples, tasks: Mapping[str, Task]) -> list[str]:
    absent = []
    for name, task in tasks.items():
        if (counts := task.counts(val.targets[name], val.rows)) is not None and not counts.all():
            trained = np.asarray(task.counts(train.targets[name], train.rows))
            absent += [task.names[place] for place in np.flatnonzero((counts == 0) & (trained > 0))]
    return [f"{len(absent)} class(es) are too small to validate, such as {absent[0]!r}."] if absent else []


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
