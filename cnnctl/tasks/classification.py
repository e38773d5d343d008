"""The task of choosing one class for each sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from cnnctl.graph.tensor import Shape
from cnnctl.layers.base import format_shape
from cnnctl.tasks.annotations import Annotation
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.base import DENSE_HEAD, Names
from cnnctl.tasks.metrics import mean_ratio, ratio_or_none
from cnnctl.tasks.targets.classes import ClassTally, ClassTarget
from cnnctl.tasks.thresholds import ProbabilityTask


@dataclass(frozen=True)
class ClassScores:
    """The scores of one class. A score is None if computing it would divide by zero."""

    count: int
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes, best first. If the sample is not a file, `path` holds its index."""

    path: str
    classes: list[str]
    probabilities: list[float]

    def to_json(self) -> dict[str, Any]:
        return {"path": self.path, "classes": self.classes, "probabilities": self.probabilities}

    def cells(self) -> dict[str, str | float]:
        cells: dict[str, str | float] = {}
        for rank, (name, probability) in enumerate(zip(self.classes, self.probabilities), 1):
            suffix = f"_{rank}" if rank > 1 else ""
            cells |= {f"class{suffix}": name, f"probability{suffix}": probability}
        return cells


class Classification(ProbabilityTask):
    """Each sample has one class. If the model has more outputs than classes, the extra ones are ignored."""

    kind: ClassVar = ClassTarget()
    metrics: ClassVar = {"accuracy": 1, "mean_recall": 1}
    monitor: ClassVar = "mean_recall"
    default_loss: ClassVar = "cross_entropy"
    type: Literal["classification"] = "classification"
    classes: Names = Field(
        (),
        description="The class names, in the order of the outputs. By default they are the training data's "
        "classes, sorted.",
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes

    def fit_names(self, annotation: Annotation) -> Self:
        return self.model_copy(update={"classes": self.classes or annotation.read_classes().names})

    def read_targets(self, annotation: Annotation) -> Array:
        return annotation.read_classes().reindex(self.classes)

    def choose_strata(self, y: Array) -> Indices:
        return y

    def count_classes(self, y: Array, rows: Indices) -> Array:
        return np.bincount(y[rows], minlength=len(self.classes))

    def format_targets(self, y: Array, rows: Indices) -> list[str]:
        return [self.classes[index] for index in y[rows].tolist()]

    def find_shape_problem(self, output: Shape, image: tuple[int, int]) -> str | None:
        if output[:2] != (1, 1):
            return f"one score per class, but the model gives a {format_shape(output)} map; {DENSE_HEAD}"
        return find_missing_scores(output[2], len(self.classes), DENSE_HEAD)

    def compute_answers(self, values: Array) -> Array:
        """Return the probabilities of the classes."""
        return compute_softmax(values.reshape(len(values), -1)[:, : len(self.classes)].astype(np.float64))

    def make_prediction(self, path: str, answer: Array, top: int) -> Prediction:
        cut, priorities = max(len(answer) - top, 0), self.compute_priorities(answer)
        order = rank_classes(priorities, np.partition(priorities, cut)[cut])[:top]
        return Prediction(path, [self.classes[i] for i in order], answer[order].tolist())

    def tabulate_sample(self, answer: Array, y: Array) -> dict[str, str | float]:
        probabilities = {f"p({name})": p for name, p in zip(self.classes, answer.tolist())}
        return {"label": self.format_target(y), "prediction": self.classes[answer.argmax()], **probabilities}

    def measure(self, tally: ClassTally) -> dict[str, Array]:
        actual, _, correct = tally.counts
        return {
            "accuracy": correct.sum(axis=1) / actual.sum(axis=1),
            "mean_recall": mean_ratio(correct, actual),
        }

    def score_classes(self, tally: ClassTally) -> dict[str, ClassScores]:
        return {
            name: ClassScores(actual, ratio_or_none(correct, predicted), ratio_or_none(correct, actual))
            for name, actual, predicted, correct in zip(self.classes, *tally.counts[:, 0].tolist())
        }

    def compare_with_guessing(self, metrics: Mapping[str, float], counts: Array | None) -> str | None:
        assert counts is not None
        return compare_with_commonest(metrics["accuracy"], counts, self.classes)

    def measure_errors(self, answers: Array, y: Array) -> Array:
        """The more confident a wrong answer is, the worse it is."""
        return np.asarray(answers.max(axis=1) * (answers.argmax(axis=1) != y))

    def format_mistake(self, answer: Array, target: Array) -> str:
        return f"as {self.classes[answer.argmax()]}, {answer.max():.0%}"


def compute_softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def compare_with_commonest(accuracy: float, counts: Array, classes: Sequence[str]) -> str | None:
    """Return a warning if always answering the commonest class would be as accurate."""
    commonest = int(counts.argmax())
    guessing = counts[commonest] / max(counts.sum(), 1)
    if accuracy > guessing + 1e-9 or guessing == 1:
        return None
    return (
        f"no better than always answering {classes[commonest]!r}, the commonest class: its validation "
        f"accuracy is {accuracy:.2%}, and that answer's would be {guessing:.2%}"
    )


def rank_classes(probabilities: Array, least: float | Array) -> Array:
    """Return the indices of the classes whose probability is at least `least`, likeliest first."""
    indices = np.flatnonzero(~(probabilities < least))  # This keeps NaN, so that the user sees it.
    return indices[np.argsort(-probabilities[indices], kind="stable")]


def find_missing_scores(outputs: int, classes: int, remedy: str) -> str | None:
    """Say what is needed if a softmax over this many outputs cannot tell the classes apart."""
    if outputs == 1:
        return f"at least two outputs, even for yes or no, as the softmax of one is always 1; {remedy}"
    if outputs < classes:
        return f"{classes} outputs for {classes} classes, but the model has {outputs}; {remedy}"
    return None
