"""What a report says of a classifier: its confusions, its scores by class and its worst mistakes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cnnctl.data import Samples
from cnnctl.data.samples import Array
from cnnctl.report.pictures import thumbnail
from cnnctl.tasks import Scores
from cnnctl.tasks.classification import ClassScores

# Beyond these, the classes with the most mistakes are the ones shown.
MATRIX_CLASSES = 25
TABLE_CLASSES = 200
MISTAKES = 24


@dataclass(frozen=True)
class Mistake:
    sample: str
    label: str
    answer: str
    probability: float  # of the answer
    picture: str | None


@dataclass(frozen=True)
class Findings:
    template: ClassVar[str] = "classification.html"
    per_class: dict[str, ClassScores]
    confusion: dict[str, list[int]]  # for each true class, the counts of these same classes as answers
    mistakes: list[Mistake]
    wrong: int
    classes: int


def findings(
    scores: Scores, samples: Samples, x: Array, labels: Array, answers: Array, certainty: Array
) -> Findings:
    names = [*scores.per_class]
    wrong = np.flatnonzero(labels != answers)
    worst = wrong[np.argsort(-certainty[wrong], kind="stable")[:MISTAKES]]
    trouble = np.bincount(np.concatenate([labels[wrong], answers[wrong]]), minlength=len(names))
    ranked = np.argsort(-trouble, kind="stable")
    listed, crossed = np.sort(ranked[:TABLE_CLASSES]), np.sort(ranked[:MATRIX_CLASSES])
    return Findings(
        {names[i]: scores.per_class[names[i]] for i in listed},
        {
            names[i]: np.bincount(answers[labels == i], minlength=len(names))[crossed].tolist()
            for i in crossed
        },
        [
            Mistake(
                samples.name(row),
                names[labels[i]],
                names[answers[i]],
                certainty[i],
                thumbnail(x[row]),
            )
            for i, row in zip(worst, samples.rows[worst])
        ],
        len(wrong),
        len(names),
    )
