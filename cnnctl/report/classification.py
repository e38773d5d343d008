"""A classifier's section of the report, which adds a confusion matrix."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from cnnctl.data import Samples
from cnnctl.data.samples import Array, Indices
from cnnctl.report.ranking import ProbabilitySection
from cnnctl.report.sections import TABLE_ROWS
from cnnctl.tasks import Scores, Task

MATRIX_CLASSES = 25


class ClassificationSection(ProbabilitySection):
    """If the matrix or the table cannot hold all classes, it shows those with the most mistakes."""

    template: ClassVar = "classification.html"

    def __init__(self, task: Task, samples: Samples, y: Array) -> None:
        super().__init__(task, samples, y)
        self.confusion: dict[str, list[int]] = {}  # Each true class has a count for each answer.
        self.wrong = 0
        self._predicted: list[Array] = []

    def add(self, rows: Indices, answers: Array, y: Array) -> None:
        super().add(rows, answers, y)
        self._predicted.append(answers.argmax(axis=1))

    def list_claims(self, answers: Array, y: Array) -> tuple[Array, Array]:
        """Only the probability of the answer counts, as in Guo et al. (2017)."""
        return answers.max(axis=1), answers.argmax(axis=1) == y

    def list_mistaken_classes(self) -> list[int]:
        return [int(answer.argmax()) for answer in self._worst_answers.answers]

    def finish(self, scores: Scores) -> None:
        super().finish(scores)
        names, actual, predicted = self.task.names, self.y[self.samples.rows], np.concatenate(self._predicted)
        is_wrong = actual != predicted
        mistakes = np.bincount(np.concatenate([actual[is_wrong], predicted[is_wrong]]), minlength=len(names))
        ranking = np.argsort(-mistakes, kind="stable")
        self.wrong = int(is_wrong.sum())
        self.table = {names[i]: vars(scores.per_class[names[i]]) for i in np.sort(ranking[:TABLE_ROWS])}
        shown = np.sort(ranking[:MATRIX_CLASSES])
        for index in shown:
            counts = np.bincount(predicted[actual == index], minlength=len(names))
            self.confusion[names[index]] = counts[shown].tolist()
