"""The sections of tasks that rank samples by a score, which add precision-recall curves."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from cnnctl.data import Samples
from cnnctl.data.samples import Array, Indices
from cnnctl.report.curves import CURVES, Curve, ReliabilityBin, make_pr_chart, make_reliability_plot
from cnnctl.report.sections import Section
from cnnctl.tasks import Scores, Task
from cnnctl.tasks.metrics import Calibration, average_precision, trace_precision_recall


class ProbabilitySection(Section):
    """For a task that gives each class a probability. It also shows how well those are calibrated.

    Only the commonest classes get a curve, so the memory does not grow with the number of classes.
    """

    template: ClassVar = "multi_label.html"

    def __init__(self, task: Task, samples: Samples, y: Array) -> None:
        super().__init__(task, samples, y)
        self.curves: list[Curve] = []
        self.calibration = Calibration()
        self.reliability: list[ReliabilityBin] = []
        counts = task.count_classes(y, samples.rows)
        assert counts is not None
        self.classes_present = int(np.count_nonzero(counts))
        self._drawn = np.sort(np.argsort(-counts, kind="stable")[: min(CURVES, self.classes_present)])
        self._probabilities: list[Array] = []

    def add(self, rows: Indices, answers: Array, y: Array) -> None:
        super().add(rows, answers, y)
        self._probabilities.append(answers[:, self._drawn])
        self.calibration.add(*self.list_claims(answers, y))

    def list_claims(self, answers: Array, y: Array) -> tuple[Array, Array]:
        """Return the probabilities that should be calibrated, and whether each came true."""
        return answers.ravel(), y.ravel() > 0

    def finish(self, scores: Scores) -> None:
        super().finish(scores)
        rankings = {
            self.task.names[index]: (column, self.task.kind.find_class(self.y, index)[self.samples.rows])
            for index, column in zip(self._drawn.tolist(), np.concatenate(self._probabilities).T)
        }
        self.curves = _draw_curves(rankings)
        self.reliability = make_reliability_plot(self.calibration)

    def list_mistaken_classes(self) -> list[int]:
        pairs = zip(self.worst, self._worst_answers.answers)
        return [int(abs(answer - self.y[mistake.row]).argmax()) for mistake, answer in pairs]


class SimilaritySection(Section):
    """Its curve shows what each threshold on the distance would give."""

    template: ClassVar = "similarity.html"

    def __init__(self, task: Task, samples: Samples, y: Array) -> None:
        super().__init__(task, samples, y)
        self.curves: list[Curve] = []
        self._distances: list[Array] = []

    def add(self, rows: Indices, answers: Array, y: Array) -> None:
        super().add(rows, answers, y)
        self._distances.append(answers[:, 0])

    def finish(self, scores: Scores) -> None:
        super().finish(scores)
        if (is_same := self.y[self.samples.rows, 0] > 0).any():
            self.curves = _draw_curves({"same": (-np.concatenate(self._distances), is_same)})


def _draw_curves(rankings: dict[str, tuple[Array, Array]]) -> list[Curve]:
    """Each ranking has the samples' scores, and whether each sample is a positive."""
    curves = {name: trace_precision_recall(*ranking) for name, ranking in rankings.items()}
    return make_pr_chart(curves, {name: float(average_precision(*each)) for name, each in rankings.items()})
