"""Checks data before training, for missing classes, duplicates and conflicting labels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnnctl.data.dataset import Data
from cnnctl.data.samples import Samples
from cnnctl.data.split import NearCopy, Side

UNUSED = Side.unused.name


class Copy(NamedTuple):
    """One of several identical images."""

    split: str
    sample: str
    label: str


@dataclass(frozen=True)
class DataChecks:
    """The results of the checks."""

    counts: dict[str, dict[str, int]]  # The keys are a split, and then a class.
    unreadable: list[str]  # Each entry is "path: cause".
    duplicates: list[list[Copy]]  # These sets of identical images were given in more than one split.
    conflicts: list[list[Copy]]  # These sets of identical images have more than one class.
    near_copies: Sequence[NearCopy]  # These held-out samples closely resemble a training sample.

    @property
    def warnings(self) -> list[str]:
        found = []
        for split, counts in self.counts.items():
            if absent := [name for name, count in counts.items() if not count]:
                found.append(f"{split} has no samples of {len(absent)} class(es), such as {absent[0]!r}.")
        shared = [copies for copies in self.duplicates if len({copy.split for copy in copies} - {UNUSED}) > 1]
        for sets, fault in (
            (shared, "are in more than one split, which flatters the scores"),
            (self.conflicts, "have more than one class"),
        ):
            if sets:
                example = " = ".join(f"{copy.sample} ({copy.split}, {copy.label})" for copy in sets[0][:4])
                found.append(f"{len(sets):,} image(s) {fault}, such as {example}.")
        for split, count in Counter(near.split for near in self.near_copies).items():
            near = next(near for near in self.near_copies if near.split == split)
            found.append(
                f"{count:,} {split} image(s) have a near-copy in training, which may flatter the scores. "
                f"For example, {near.sample} resembles {near.training_sample}."
            )
        return found


def audit(data: Data) -> DataChecks:
    """Run the checks. Two images are identical if their stored pixels are equal, whatever their files."""
    counts = {split: _count_classes(data, samples) for split, samples in data.splits.items()}
    unreadable = list(dict.fromkeys(cause for samples in data.splits.values() for cause in samples.skipped))
    sets = [] if data.preprocessing.is_rows else _find_identical(data)
    duplicates = [copies for copies in sets if len({copy.split for copy in copies}) > 1]
    conflicts = [copies for copies in sets if len({copy.label for copy in copies}) > 1]
    near_copies = data.origins.near_copies if data.origins else ()
    return DataChecks(counts, unreadable, duplicates, conflicts, near_copies)


def _count_classes(data: Data, samples: Samples) -> dict[str, int]:
    """Count each class of each output. With several outputs, a class is called OUTPUT: CLASS."""
    tasks, named_counts = data.signature.outputs, dict[str, int]()
    for output, task in tasks.items():
        counts = task.count_classes(samples.targets[output], samples.rows)
        if counts is not None:
            prefix = f"{output}: " if len(tasks) > 1 else ""
            named_counts |= {prefix + name: count for name, count in zip(task.names, counts.tolist())}
    return named_counts


def _find_identical(data: Data) -> list[list[Copy]]:
    """Return every set of two or more identical images, over all splits."""
    splits = {UNUSED: data.unused} | data.splits if data.unused else data.splits
    all_digests = np.concatenate([samples.digests[samples.rows] for samples in splits.values()])
    digests, counts = np.unique(all_digests, return_counts=True)
    sets = defaultdict(list)
    for split, samples in splits.items():
        rows = samples.rows[np.isin(samples.digests[samples.rows], digests[counts > 1])]
        for row, label in zip(rows.tolist(), data.format_labels(samples, rows)):
            sets[samples.digests[row]].append(Copy(split, samples.name(row), label))
    return list(sets.values())
