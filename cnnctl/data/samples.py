"""Data that is ready for a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnctl.data.preprocessing import Preprocessing

Array = NDArray[Any]
Indices = NDArray[np.int32]
Progress = Callable[[int, int], None]  # told how many images are decoded, and of how many
Downloaded = Callable[[str, int, int], None]  # told a name, the bytes so far and the bytes in all


@dataclass(frozen=True, eq=False)
class Samples:
    """Some rows of stored images. Splits of one source share `x`, `y` and `paths`."""

    x: Array  # (N, *preprocessing.shape) of preprocessing.dtype: finite, read-only, perhaps memory-mapped
    y: Indices  # (N,) places in the list of classes; zeros where there are no labels
    rows: Indices  # those that belong here, in order
    paths: Sequence[str] | None = None  # of all N rows, if they came from files
    skipped: Sequence[str] = ()  # "path: cause" of each unreadable file
    digests: Array = field(default_factory=lambda: np.empty(0, np.uint64))  # of all N rows, if labelled

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, row: int) -> str:
        """What a user calls this row of `x`: its file, or its place in the array."""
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
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    fingerprint: str  # of pixels, labels and splits, whatever the files' places and dates
    notes: tuple[str, ...]  # for the user

    @property
    def splits(self) -> dict[str, Samples]:
        named = {"train": self.train, "val": self.val, "test": self.test}
        return {name: samples for name, samples in named.items() if samples is not None}

    @property
    def split(self) -> list[SplitRow] | None:
        """The side that each sample fell on, if validation is a fraction of the training data."""
        if self.val is None or self.val.x is not self.train.x:
            return None
        sides = dict.fromkeys(self.train.rows.tolist(), "train") | dict.fromkeys(
            self.val.rows.tolist(), "val"
        )
        labels = self.train.y.tolist()
        return [
            SplitRow(self.train.name(row), self.classes[labels[row]], sides[row]) for row in sorted(sides)
        ]
