"""A job's whole data set: its training, validation and test samples, and their signature."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cnnctl.data.preprocessing import Preprocessing
from cnnctl.data.samples import Array, Indices, Samples
from cnnctl.data.signature import Signature
from cnnctl.data.split import NearCopy, Side, SplitRecord, TrainedOn


class SplitRow(NamedTuple):
    """One row of a run's split.csv."""

    sample: str
    label: str
    split: str  # This is the name of a `Side`.


class Origins(NamedTuple):
    """Records how data.train was divided into the splits."""

    samples: Samples  # These are all the readable samples of data.train.
    sides: Array  # Each of those samples has a `Side`.
    seen: TrainedOn  # The initial weights were trained on these samples.
    near_copies: Sequence[NearCopy]  # These were found between the splits that the user gave.
    groups: Array  # Each sample has the number of its data.group, or else a number of its own.
    other_sides: Array | None = None  # See `SplitRecord`.


@dataclass(frozen=True, eq=False)
class Data:
    """The data that a job's `data` section describes, loaded and split."""

    train: Samples
    val: Samples | None
    test: Samples | None
    signature: Signature
    fingerprint: str  # This digest covers inputs, targets and splits, but no file's path or date.
    notes: tuple[str, ...]  # These are shown to the user.
    origins: Origins | None = None  # It is None for data that was made in memory.

    @property
    def preprocessing(self) -> Preprocessing:
        return self.signature.preprocessing

    @property
    def classes(self) -> tuple[str, ...]:
        return self.signature.task.names

    @cached_property
    def epoch(self) -> Indices:
        """The rows of one epoch. For patches, a row repeats until its patches add up to its area."""
        train, (height, width) = self.train, self.preprocessing.size
        if self.preprocessing.stored_size or train.sizes is None:
            return train.rows
        areas = train.sizes[train.rows].prod(axis=1)
        return train.rows.repeat(np.ceil(areas / (height * width)).astype(int))

    @property
    def splits(self) -> dict[str, Samples]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: samples for name, samples in named.items() if samples is not None}

    def format_labels(self, samples: Samples, rows: Indices) -> list[str]:
        """Return the targets of these rows as text. The texts of several outputs are joined by a bar."""
        outputs = self.signature.outputs
        texts = [task.format_targets(samples.targets[name], rows) for name, task in outputs.items()]
        return texts[0] if len(texts) == 1 else [" | ".join(filter(None, row)) for row in zip(*texts)]

    @cached_property
    def split_record(self) -> SplitRecord | None:
        """The split, in the form that a checkpoint saves."""
        if self.origins is None:
            return None
        return SplitRecord(self.origins.sides, self.origins.seen.add(self.train), self.origins.other_sides)

    @property
    def unused(self) -> Samples | None:
        """The samples of data.train that were left out, such as copies of validation samples."""
        if self.origins is None or Side.unused not in self.origins.sides:
            return None
        samples = self.origins.samples
        return replace(samples, rows=samples.rows[self.origins.sides == Side.unused])

    @property
    def split(self) -> Iterator[SplitRow] | None:
        """The side of each sample of data.train, or None if all of them are used for training."""
        if self.origins is None or (self.origins.sides == Side.train).all():
            return None
        samples, names = self.origins.samples, {side.value: side.name for side in Side}
        sides = map(names.__getitem__, self.origins.sides.tolist())
        paths = map(samples.name, samples.rows.tolist())
        return map(SplitRow, paths, self.format_labels(samples, samples.rows), sides)
