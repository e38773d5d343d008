"""The section that a report has for each output: its scores by class and its worst answers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from cnnctl.data import Samples
from cnnctl.data.samples import Array, Indices
from cnnctl.report.mistakes import Mistake, WorstAnswers
from cnnctl.tasks import Scores, Task

TABLE_ROWS = 200


class Section:
    """Collects what it needs from each block of answers. After `finish`, its template reads its attributes.

    This class suits every task. A subclass adds a chart that only one task has.
    """

    template: ClassVar[str] = "section.html"

    def __init__(self, task: Task, samples: Samples, y: Array) -> None:
        self.task, self.samples, self.y = task, samples, y
        self.table: dict[str, dict[str, Any]] = {}
        self.worst: list[Mistake] = []
        self.is_explained = False  # This says whether each of the worst answers has a Grad-CAM picture.
        self._worst_answers = WorstAnswers(task)

    def add(self, rows: Indices, answers: Array, y: Array) -> None:
        """Take the answers and the stored targets of these rows."""
        self._worst_answers.add(rows, answers, y)

    def finish(self, scores: Scores) -> None:
        listed = itertools.islice(scores.per_class.items(), TABLE_ROWS)
        self.table = {name: vars(class_scores) for name, class_scores in listed}
        self.worst = self._worst_answers.describe(self.samples, self.y, self.draw_mistake)

    def draw_mistake(self, pictures: Sequence[Array], target: Any, answer: Array) -> Sequence[Array]:
        """Return what the page shows of a wrong answer, given the pictures of the sample's inputs."""
        return self.task.kind.draw_mistake(pictures, target, answer)

    def list_mistaken_classes(self) -> list[int]:
        """For each of the worst answers, give the class that Grad-CAM should explain, if the task has any."""
        return []
