"""The task of choosing any number of classes for each sample."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from cnnctl.errors import InputError
from cnnctl.layers import Layer, Loss
from cnnctl.tasks.annotations import SEPARATORS, Annotation, require_known
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.base import Names
from cnnctl.tasks.classification import ClassScores, Prediction, rank_classes
from cnnctl.tasks.metrics import average_precision, mean_ratio, ratio_or_none
from cnnctl.tasks.targets.vectors import VectorTally, VectorTarget
from cnnctl.tasks.thresholds import ProbabilityTask


@dataclass(frozen=True)
class LabelScores(ClassScores):
    average_precision: float | None


@dataclass(frozen=True)
class Tags(Prediction):
    """The classes that apply, likeliest first."""

    all_probabilities: dict[str, float]

    def to_json(self) -> dict[str, object]:
        return super().to_json() | {"all_probabilities": self.all_probabilities}

    def cells(self) -> dict[str, str | float]:
        return {
            "classes": "; ".join(self.classes),
            **{f"p({c})": p for c, p in self.all_probabilities.items()},
        }


class _Outcomes(NamedTuple):
    """The first four arrays are shaped (passes, classes), and the last (passes, samples)."""

    actual: Array
    predicted: Array
    correct: Array
    average_precision: Array
    all_correct: Array  # This says whether all of a sample's classes were decided correctly.


class MultiLabel(ProbabilityTask):
    """A sample can have any number of classes. The sigmoid of each output is one class's probability."""

    kind: ClassVar = VectorTarget("uint8")
    metrics: ClassVar = {"mean_ap": 1, "mean_f1": 1, "accuracy": 1}
    monitor: ClassVar = "mean_ap"
    default_loss: ClassVar = "binary_cross_entropy"
    mistakes_legend: ClassVar = "Each caption gives the true classes, and then the model's."
    type: Literal["multi_label"] = "multi_label"
    classes: Names = Field(
        (),
        description="The class names, in the order of the outputs. By default they are the training data's.",
    )
    threshold: float = Field(
        0.5, gt=0, lt=1, description="A class applies if its probability is at least this."
    )
    separators: str = Field(
        SEPARATORS, min_length=1, description="The characters that separate class names in a table's cell."
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes

    def resolve_defaults(self, loss: Loss, last: Layer) -> Self:
        if last.type in ("sigmoid", "softmax"):
            raise ValueError(
                f"{loss.type} takes raw scores and applies a sigmoid itself; remove the last layer"
            )
        return self

    def fit_names(self, annotation: Annotation) -> Self:
        classes = self.classes or self._find_classes(annotation)
        if not classes:
            raise InputError(f"{annotation.origin}: no sample has any class. Check data.label.")
        return self.model_copy(update={"classes": classes})

    def _find_classes(self, annotation: Annotation) -> tuple[str, ...]:
        """Refuse cells that seem to be separated by spaces, or each combination would become a class."""
        flags = annotation.read_flags(self.separators)
        names, known = flags.names, set(flags.names)
        doubtful = [at for at, name in enumerate(names) if " " in name and not known.isdisjoint(name.split())]
        if doubtful and self.separators == SEPARATORS and flags.values.sum(axis=1).max() < 2:
            name = names[doubtful[0]]
            place = annotation.describe_row(int(flags.values[:, doubtful[0]].argmax()))
            raise InputError(
                f"{place}: is {name!r} one class or several? Say what separates the names in a cell, as in "
                "task: {type: multi_label, separators: ' '} or separators: ';'."
            )
        return names

    def read_targets(self, annotation: Annotation) -> Array:
        flags = annotation.read_flags(self.separators).reorder(self.classes)
        if flags.names == self.classes:
            return np.ascontiguousarray(flags.values, np.uint8)
        places = {name: place for place, name in enumerate(self.classes)}
        require_known(flags.names, places, annotation.origin)
        y = np.zeros((len(flags.values), len(places)), np.uint8)
        rows, columns = np.nonzero(flags.values)
        y[rows, np.array([places[name] for name in flags.names], int)[columns]] = 1
        return y

    def choose_strata(self, y: Array) -> Indices:
        """Use each sample's rarest class, so that rare classes reach both sides of the split."""
        rows, classes = np.divmod(np.flatnonzero(y.view(bool)), y.shape[1])
        ranks = np.bincount(classes, minlength=y.shape[1]).argsort(kind="stable").argsort()
        rarest = np.full(len(y), y.shape[1], np.int32)
        np.minimum.at(rarest, rows, ranks[classes].astype(np.int32))
        return rarest

    def count_classes(self, y: Array, rows: Indices) -> Array:
        return np.asarray(y[rows].sum(axis=0, dtype=np.int64))

    def format_targets(self, y: Array, rows: Indices) -> list[str]:
        texts = []
        for row in rows.tolist():
            indices = np.flatnonzero(y[row]).tolist()
            texts.append("; ".join(self.classes[index] for index in indices))
        return texts

    def compute_answers(self, values: Array) -> Array:
        """Return the probabilities of the classes."""
        return _compute_sigmoid(values.reshape(len(values), -1))

    def make_prediction(self, path: str, answer: Array, top: int) -> Tags:
        order = rank_classes(answer, self.list_thresholds(self.threshold))
        names = [self.classes[i] for i in order]
        return Tags(path, names, answer[order].tolist(), dict(zip(self.classes, answer.tolist())))

    def summarise(self, tally: VectorTally) -> _Outcomes:
        blocks, all_correct = [], np.array(True)
        for _, logits, y in tally.read_blocks():
            probabilities, truth = _compute_sigmoid(logits).swapaxes(1, 2), y.swapaxes(1, 2) > 0
            predicted = probabilities >= self.threshold
            counts = [flags.sum(axis=2) for flags in (truth, predicted, truth & predicted)]
            blocks.append([*counts, average_precision(probabilities, truth)])
            all_correct = all_correct & (predicted == truth).all(axis=1)
        actual, predicted, correct, ap = (np.concatenate(parts, axis=1) for parts in zip(*blocks))
        return _Outcomes(actual, predicted, correct, ap, all_correct)

    def measure(self, outcomes: _Outcomes) -> dict[str, Array]:
        return {
            "mean_ap": mean_ratio(outcomes.average_precision, outcomes.actual > 0),
            "mean_f1": mean_ratio(2 * outcomes.correct, outcomes.actual + outcomes.predicted),
            "accuracy": outcomes.all_correct.mean(axis=1),
        }

    def score_classes(self, outcomes: _Outcomes) -> dict[str, LabelScores]:
        columns = (array[0].tolist() for array in outcomes[:4])
        scores = {}
        for name, actual, predicted, correct, ap in zip(self.classes, *columns):
            precision, recall = ratio_or_none(correct, predicted), ratio_or_none(correct, actual)
            scores[name] = LabelScores(actual, precision, recall, ap if actual else None)
        return scores

    def measure_errors(self, answers: Array, y: Array) -> Array:
        """A sample's error is that of its worst class."""
        return np.asarray(abs(answers - y).max(axis=1))

    def format_mistake(self, answer: Array, target: Array) -> str:
        return "; ".join(self.classes[index] for index in rank_classes(answer, self.threshold))


def _compute_sigmoid(logits: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits.astype(np.float64))))
