"""Finds an output's worst answers on the validation data, and prepares them for the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnnctl.data import Samples
from cnnctl.data.samples import Array, Indices
from cnnctl.report.pictures import encode_thumbnail, to_rgb
from cnnctl.tasks import Task


@dataclass(frozen=True)
class Mistake:
    """One validation sample, as the report shows it."""

    row: int
    sample: str
    pictures: list[str]  # These are data URLs.
    truth: str
    answer: str


class _Candidate(NamedTuple):
    error: float
    row: int
    answer: Array


class WorstAnswers:
    """Keeps only the answers with the largest errors so far. Of equal errors, the earlier ones stay."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._worst: list[_Candidate] = []

    def add(self, rows: Indices, answers: Array, y: Array) -> None:
        errors, most = self._task.measure_errors(answers, y), self._task.kind.mistakes_shown
        to_beat = self._worst[-1].error if len(self._worst) == most else 0
        for index in np.flatnonzero(errors > to_beat):
            # The copy lets the rest of the batch be freed.
            self._worst.append(_Candidate(errors[index], rows[index], answers[index].copy()))
        self._worst.sort(key=lambda candidate: -candidate.error)
        del self._worst[most:]

    @property
    def answers(self) -> list[Array]:
        """The answers that are kept, the worst first."""
        return [candidate.answer for candidate in self._worst]

    def describe(self, samples: Samples, y: Array, draw: Callable[..., Sequence[Array]]) -> list[Mistake]:
        """Draw and caption the answers, the worst first. `y` holds the stored targets of all rows."""
        task, mistakes = self._task, []
        for _, row, answer in self._worst:
            images = [to_rgb(x[row]) for x in samples.inputs.values() if x[row].shape[:2] != (1, 1)]
            pictures = [
                encode_thumbnail(each, task.kind.picture_side) for each in draw(images, y[row], answer)
            ]
            truth, text = task.format_target(y[row]), task.format_mistake(answer, y[row])
            mistakes.append(Mistake(int(row), samples.name(row), pictures, truth, text))
        return mistakes
