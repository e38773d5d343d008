"""Data that is ready for a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cnnctl.data.preprocessing import Preprocessing
from cnnctl.data.signature import Signature
from cnnctl.tasks.annotations import Array, Indices

__all__ = ["Array", "Data", "Downloaded", "Indices", "Progress", "Samples", "SplitRow"]

Progress = Callable[[int, int], None]  # told how many images are decoded, and of how many
Downloaded = Callable[[str, int, int], None]  # told a name, the bytes so far and the bytes in all


@dataclass(frozen=True, eq=False)
class Samples:
    """Some rows of stored arrays, which the splits of one source share."""

    inputs: Mapping[str, Array]  # each (N, H, W, C) as its rule says: finite, read-only, perhaps mapped
    targets: Mapping[str, Array]  # by output, as its task stores them; empty where there are no labels
    rows: Indices  # those that belong here, in order
    paths: Sequence[str] | None = None  # of all N rows, if they came from files or lines
    skipped: Sequence[str] = ()  # "path: cause" of each unreadable file
    digests: Array = field(default_factory=lambda: np.empty(0, np.uint64))  # of all N rows, if labelled
    sizes: Indices | None = None  # (N, 2): each image's own height and width, if masks go with them

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def x(self) -> Array:
        """The first input."""
        return next(iter(self.inputs.values()))

    @property
    def y(self) -> Array:
        """The first output's targets."""
        return next(iter(self.targets.values()))

    def name(self, row: int) -> str:
        """What a user calls this row: its file or line, or its place in the array."""
        return str(row) if self.paths is None else self.paths[row]


class SplitRow(NamedTuple):
    sample: str
    label: str
    split: str  # "train" or "val"


@dataclass(frozen=True, eq=False)
class Data:
    """All that a job's `data` section stands for."""

    train: Samples
    val: Samples | None
    test: Samples | None
    signature: Signature
    fingerprint: str  # of inputs, targets and splits, whatever the files' places and dates
    notes: tuple[str, ...]  # for the user

    @property
    def preprocessing(self) -> Preprocessing:
        return self.signature.preprocessing

    @property
    def classes(self) -> tuple[str, ...]:
        return self.signature.task.names

    @cached_property
    def epoch(self) -> Indices:
        """The rows that an epoch draws. An image gives as many patches as have its area."""
        train, (height, width) = self.train, self.preprocessing.size
        if self.preprocessing.resize != "patch" or train.sizes is None:
            return train.rows
        return train.rows.repeat(-(-train.sizes[train.rows].prod(axis=1) // (height * width)))

    @property
    def splits(self) -> dict[str, Samples]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: samples for name, samples in named.items() if samples is not None}

    def labels(self, samples: Samples, rows: Indices) -> list[str]:
        """Those rows' targets, for people."""
        outputs = self.signature.outputs.items()
        each = [task.labels(samples.targets[name][rows]) for name, task in outputs if not task.per_pixel]
        if len(each) > 1:
            return [" | ".join(filter(None, labels)) for labels in zip(*each)]
        return each[0] if each else [""] * len(rows)

    @property
    def split(self) -> Iterator[SplitRow] | None:
        """The side that each sample fell on, if validation is a fraction of the training data."""
        train, val = self.train, self.val
        if val is None or val.inputs is not train.inputs:
            return None
        rows = np.sort(np.concatenate([train.rows, val.rows]))
        sides = ("val" if held else "train" for held in np.isin(rows, val.rows).tolist())
        return map(SplitRow, map(train.name, rows.tolist()), self.labels(train, rows), sides)
