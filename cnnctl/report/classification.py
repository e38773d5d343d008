"""What a report says of a classifier: its confusions, its scores by class and its worst mistakes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cnnctl.data import Samples
from cnnctl.report.pictures import thumbnail
from cnnctl.training.tasks import Classification, ClassScores, Outputs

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


def findings(task: Classification, samples: Samples, outputs: Iterable[Outputs]) -> Findings:
    best: list[tuple[NDArray[np.intp], NDArray[np.float64]]] = []

    def noted() -> Iterator[Outputs]:
        for batch in outputs:
            probabilities = task.probabilities(batch.values)
            best.append((probabilities.argmax(axis=1), probabilities.max(axis=1)))
            yield batch

    scores, names = task.score(noted()).per_class, task.classes
    labels, (answers, certainty) = samples.y[samples.rows], map(np.concatenate, zip(*best))
    wrong = np.flatnonzero(labels != answers)
    worst = wrong[np.argsort(-certainty[wrong], kind="stable")[:MISTAKES]]
    trouble = np.bincount(np.concatenate([labels[wrong], answers[wrong]]), minlength=len(names))
    ranked = np.argsort(-trouble, kind="stable")
    listed, crossed = np.sort(ranked[:TABLE_CLASSES]), np.sort(ranked[:MATRIX_CLASSES])
    return Findings(
        {names[i]: scores[names[i]] for i in listed},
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
                thumbnail(samples.x[row]),
            )
            for i, row in zip(worst, samples.rows[worst])
        ],
        len(wrong),
    )
