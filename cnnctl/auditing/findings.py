"""Runs the audit's three searches on the samples of all splits, and names what they find."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cnnctl.auditing.labels import FOLDS, Doubts, check_labels
from cnnctl.auditing.neighbours import find_outliers, label_near_copies, list_duplicates, standardise_features
from cnnctl.data import Data, Samples
from cnnctl.data.samples import Array
from cnnctl.data.split import Side
from cnnctl.data.split.components import link_samples
from cnnctl.data.split.folds import assign_folds
from cnnctl.data.split.splitter import choose_strata


@dataclass(frozen=True)
class Finding:
    """An image that is worth a look."""

    path: str
    split: str
    label: str
    pixels: Array = field(repr=False, compare=False)  # This is the image as the job stores it.

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}


@dataclass(frozen=True)
class DoubtfulLabel(Finding):
    suggested: str
    score: float  # This is the log of the odds against a class, or a value's error in standard deviations.
    output: str


@dataclass(frozen=True)
class Outlier(Finding):
    score: float  # This is the mean cosine distance from the nearest other images.


class Findings(NamedTuple):
    """In each list, the likeliest faults come first."""

    duplicates: list[list[Finding]]
    labels: list[DoubtfulLabel]
    outliers: list[Outlier]
    notes: list[str]  # For each output, one says how well its probe does, or why it has none.
    are_labels_checked: bool


class AllSamples:
    """The samples of all splits, and those that the job leaves out, numbered through in order."""

    def __init__(self, data: Data) -> None:
        self._data = data
        named = data.splits | ({Side.unused.name: data.unused} if data.unused else {})
        self.parts, self._splits = [*named.values()], [*named]
        self._starts = np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def search(self, features: Array, seed: int) -> Findings:
        """`features` has a row for each sample. The seed draws the folds."""
        near_copies = label_near_copies(self.parts)
        outliers = [Outlier(*self._describe(at), score) for at, score in find_outliers(features, near_copies)]
        features = standardise_features(features)
        duplicates = [
            [Finding(*self._describe(at)) for at in members.tolist()]
            for members in list_duplicates(near_copies, features)
        ]
        # A copy in another fold would give a sample's own label away, and so might another of its group.
        groups = link_samples(near_copies, self._number_groups())
        strata = np.concatenate([choose_strata(part, self._data.signature.outputs) for part in self.parts])
        folds, tasks = assign_folds(strata, groups, FOLDS, seed), self._data.signature.outputs
        doubts = {
            output: check_labels(task, features, partial(self._gather_targets, output), folds)
            for output, task in tasks.items()
        }
        labels = [label for output, own in doubts.items() for label in self._describe_doubts(output, own)]
        return Findings(
            duplicates,
            sorted(labels, key=lambda each: -each.score),
            outliers,
            [f"{output}: {own.summary}" if len(tasks) > 1 else own.summary for output, own in doubts.items()],
            any(own.is_checked for own in doubts.values()),
        )

    def _gather_targets(self, output: str) -> Array:
        return np.concatenate([part.targets[output][part.rows] for part in self.parts])

    def _describe_doubts(self, output: str, doubts: Doubts) -> Iterator[DoubtfulLabel]:
        for sample, score, suggested in zip(
            doubts.samples.tolist(), doubts.scores.tolist(), doubts.suggestions
        ):
            yield DoubtfulLabel(*self._describe(sample, output), suggested, score, output)

    def _number_groups(self) -> Array:
        """Number the samples by their data.group. Those of other sources than data.train stand alone."""
        numbers, origins = -1 - np.arange(len(self)), self._data.origins
        assert origins is not None
        by_row = np.zeros(len(origins.samples.x), int)
        by_row[origins.samples.rows] = origins.groups
        for part, start in zip(self.parts, self._starts):
            if self._is_from_train(part):
                numbers[start : start + len(part)] = by_row[part.rows]
        return numbers

    def _is_from_train(self, part: Samples) -> bool:
        return part.digests is self._data.train.digests

    def _describe(self, sample: int, output: str | None = None) -> tuple[str, str, str, Array]:
        """Return the fields of a `Finding`, with the label of one output or of all.

        A sample without a file is named by its index, after its split's name if it is not from data.train.
        """
        number = int(self._starts.searchsorted(sample, "right")) - 1
        part, split = self.parts[number], self._splits[number]
        row = int(part.rows[sample - self._starts[number]])
        path = part.name(row) if part.paths or self._is_from_train(part) else f"{split} {row}"
        if output:
            label = self._data.signature.outputs[output].format_target(part.targets[output][row])
        else:
            (label,) = self._data.format_labels(part, np.array([row], np.int32))
        return path, split, label, part.x[row]
