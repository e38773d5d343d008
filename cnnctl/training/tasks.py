"""What a network's outputs mean: how they are scored, and what a prediction says."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Outputs(NamedTuple):
    """Of one batch, a row per sample."""

    values: NDArray[Any]
    targets: NDArray[Any]
    losses: NDArray[Any]


@dataclass(frozen=True)
class ClassScores:
    """A score is None where it would divide by zero."""

    count: int
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class Scores:
    count: int
    metrics: dict[str, float]  # the loss, then the task's own
    per_class: dict[str, ClassScores]

    def to_json(self) -> dict[str, Any]:
        per_class = {name: vars(scores) for name, scores in self.per_class.items()}
        return {**self.metrics, "count": self.count, "per_class": per_class}


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes, best first. An image that is no file has its place as its `path`."""

    path: str
    classes: list[str]
    probabilities: list[float]


class Task(ABC):
    metrics: ClassVar[dict[str, int]]  # each with 1 where higher is better, and -1 where lower is
    default_monitor: ClassVar[str]

    @abstractmethod
    def score(self, batches: Iterable[Outputs]) -> Scores:
        """Keeps no batch, so that memory does not grow with the data."""

    @abstractmethod
    def prediction(self, path: str, values: NDArray[Any], top: int) -> Prediction:
        """From one sample's outputs."""


@dataclass(frozen=True)
class Classification(Task):
    """One class per sample. Outputs beyond the classes are never an answer."""

    metrics: ClassVar = {"loss": -1, "accuracy": 1, "mean_recall": 1}
    default_monitor: ClassVar = "mean_recall"
    classes: Sequence[str]

    def score(self, batches: Iterable[Outputs]) -> Scores:
        loss, tally = 0.0, np.zeros((3, len(self.classes)), np.int64)
        for values, targets, losses in batches:
            answers = self._logits(values).argmax(axis=1)
            for counts, labels in zip(tally, (targets, answers, answers[answers == targets])):
                np.add.at(counts, labels, 1)
            loss += float(losses.sum(dtype=np.float64))
        actual, answered, right = tally.tolist()
        per_class = {
            name: ClassScores(count, _share(hits, named), _share(hits, count))
            for name, count, named, hits in zip(self.classes, actual, answered, right)
        }
        count = sum(actual)
        mean_recall = float(np.mean([s.recall for s in per_class.values() if s.recall is not None]))
        metrics = {"loss": loss / count, "accuracy": sum(right) / count, "mean_recall": mean_recall}
        return Scores(count, metrics, per_class)

    def prediction(self, path: str, values: NDArray[Any], top: int) -> Prediction:
        (probabilities,) = self.probabilities(values[None])
        order = np.argsort(-probabilities, kind="stable")[:top]
        return Prediction(path, [self.classes[i] for i in order], probabilities[order].tolist())

    def probabilities(self, values: NDArray[Any]) -> NDArray[np.float64]:
        logits = self._logits(values).astype(np.float64)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def _logits(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(len(values), -1)[:, : len(self.classes)]


def task_for(classes: Sequence[str]) -> Classification:
    return Classification(classes)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
