"""A model's results on labelled samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cnnctl.errors import InputError
from cnnctl.spec import unknown
from cnnctl.training.tables import write_csv
from cnnctl.training.tasks import Scores


@dataclass(frozen=True)
class Threshold:
    """Flagging each sample whose probability of a class is at least `threshold`."""

    threshold: float
    recall: float
    false_alarms: int
    negatives: int  # the samples of other classes


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    classes: Sequence[str]
    samples: Sequence[str]  # paths, or places in an array
    labels: NDArray[np.int32]
    probabilities: NDArray[np.float64]  # (samples, classes)
    skipped: Sequence[str] = ()  # "path: cause" of each unreadable file, where the job allows those

    def threshold(self, name: str, recall: float) -> Threshold:
        """The highest threshold that finds at least this share of a class."""
        if name not in self.classes:
            raise InputError(unknown("class", name, self.classes))
        column = self.classes.index(name)
        scores, positive = self.probabilities[:, column], self.labels == column
        if not 0 < recall <= 1:
            raise InputError(f"a recall of {recall:g} is out of range. Give a share such as 0.99.")
        if not positive.any():
            raise InputError(
                f"no sample of {name!r} is in this data, so it has no recall. Use data with some."
            )
        needed = max(1, math.ceil(round(recall * int(positive.sum()), 9)))
        threshold = float(np.sort(scores[positive])[-needed])
        flagged = scores >= threshold
        return Threshold(
            threshold, float(flagged[positive].mean()), int(flagged[~positive].sum()), int((~positive).sum())
        )

    def write_csv(self, path: Path) -> None:
        """A row per sample: its label, the model's answer, and each class's probability."""
        header = ["path", "label", "prediction", *(f"p({name})" for name in self.classes)]
        rows = (
            [sample, self.classes[label], self.classes[row.argmax()], *row.tolist()]
            for sample, label, row in zip(self.samples, self.labels, self.probabilities)
        )
        write_csv(path, header, rows)
