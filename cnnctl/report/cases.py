"""An output's answers on the validation data, and the samples that a report picks from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cnnctl.data import Samples
from cnnctl.data.pieces import Answers
from cnnctl.data.samples import Array
from cnnctl.report.pictures import thumbnail
from cnnctl.tasks import Scores, Task

WORST = 24


@dataclass(frozen=True)
class Case:
    sample: str
    pictures: list[str]
    truth: str
    answer: str


@dataclass(frozen=True)
class Validated:
    task: Task
    scores: Scores
    samples: Samples
    images: list[Array]
    y: Array  # of all rows
    answers: Answers  # in the order of the samples' rows

    def worst(self, errors: Array, case: Callable[[int, Array], Case], most: int = WORST) -> list[Case]:
        order = np.argsort(-errors, kind="stable")[:most]
        return [case(self.samples.rows[i], self.answers[i]) for i in order if errors[i] > 0]

    def told(self, text: Callable[[Array], str]) -> Callable[[int, Array], Case]:
        """Cases that show a sample's inputs and target, and that `text` of its answer."""

        def case(row: int, answer: Array) -> Case:
            pictures = [*filter(None, (thumbnail(x[row]) for x in self.images))]
            return Case(self.samples.name(row), pictures, self.task.label(self.y[row]), text(answer))

        return case
