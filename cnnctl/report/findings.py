"""What a report says of each output, beyond its scores. Each kind of findings brings its own template."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cnnctl.data import Data, Samples
from cnnctl.data.pieces import by_sample
from cnnctl.data.samples import Array
from cnnctl.report import classification
from cnnctl.report.charts import Axis
from cnnctl.report.pictures import overlaid, thumbnail
from cnnctl.tasks import Classification, Regression, Scorer, Scores, Task
from cnnctl.tasks.scoring import Batch

WORST, WORST_MASKS = 24, 12
MOST_PLOTS, MOST_DOTS, MOST_LISTED = 6, 1000, 200


@dataclass(frozen=True)
class Case:
    sample: str
    pictures: list[str]
    truth: str
    answer: str


@dataclass(frozen=True)
class Scatter:
    """Predictions over actual values. Places are percentages, from the bottom left."""

    title: str
    ticks: list[tuple[float, str]]
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Findings:
    template: ClassVar[str] = "findings.html"
    table: dict[str, dict[str, Any]]
    worst: list[Case]
    legend: str
    plots: Sequence[Scatter] = ()


@dataclass(frozen=True)
class Validated:
    """One output on the validation data."""

    task: Task
    scores: Scores
    samples: Samples
    images: list[Array]
    y: Array  # of all rows
    answers: list[Array]  # in the order of the samples' rows

    def worst(self, errors: Array, case: Callable[[int, Array], Case], most: int = WORST) -> list[Case]:
        order = np.argsort(-errors, kind="stable")[:most]
        return [case(self.samples.rows[i], self.answers[i]) for i in order if errors[i] > 0]

    def case(self, row: int, answer: Array, text: str) -> Case:
        pictures = [*filter(None, (thumbnail(x[row]) for x in self.images))]
        return Case(self.samples.name(row), pictures, self.task.label(self.y[row]), text)

    @property
    def table(self) -> dict[str, dict[str, Any]]:
        return {name: vars(each) for name, each in [*self.scores.per_class.items()][:MOST_LISTED]}


def findings_of(data: Data, scorer: Scorer, batches: Iterable[Batch]) -> dict[str, Any]:
    """By output, from the best checkpoint's `batches` on the validation data."""
    if (val := data.val) is None:
        return {}
    scores, kept = scorer.score_and_keep(batches, len(val), _kept)
    answers, found = list(by_sample(kept, val, data.preprocessing)), {}
    for name, task in data.signature.outputs.items():
        images = [val.inputs[data.signature.main]] if task.per_pixel else [*val.inputs.values()]
        own = Validated(
            task, scores.outputs.get(name, scores), val, images, val.targets[name], [a[name] for a in answers]
        )
        found[name] = BY_TASK.get(task.type, _plain)(own)
    return found


def _kept(task: Task, values: Array) -> Array:
    """Of a thousand classes' probabilities, the best will do."""
    answers = task.answers(values)
    if isinstance(task, Classification):
        return np.stack([answers.argmax(axis=1), answers.max(axis=1)], axis=1)
    return answers


def _classification(own: Validated) -> classification.Findings:
    answers, certainty = np.array(own.answers).T
    return classification.findings(
        own.scores, own.samples, own.images[0], own.y[own.samples.rows], answers.astype(int), certainty
    )


def _regression(own: Validated) -> Findings:
    assert isinstance(own.task, Regression)
    actual, answers = own.y[own.samples.rows], np.array(own.answers)
    errors = (abs(answers - actual) / own.task.std).sum(axis=1)
    worst = own.worst(
        errors, lambda row, answer: own.case(row, answer, "; ".join(f"{v:.4g}" for v in answer))
    )
    plots = [_scatter(*each) for each in zip(own.task.names[:MOST_PLOTS], actual.T, answers.T)]
    return Findings(own.table, worst, "The true value, then the model's.", plots)


def _scatter(title: str, actual: Array, answers: Array) -> Scatter:
    axis = Axis.around(min(actual.min(), answers.min()), max(actual.max(), answers.max()))
    every = len(actual) // MOST_DOTS + 1
    dots = [
        (axis.place(a), axis.place(b)) for a, b in zip(actual[::every].tolist(), answers[::every].tolist())
    ]
    return Scatter(title, [(axis.place(tick), f"{tick:g}") for tick in axis.ticks], dots)


def _multi_label(own: Validated) -> Findings:
    def case(row: int, answer: Array) -> Case:
        return own.case(row, answer, str(own.task.prediction("", answer, 1).cells()["classes"]))

    misses = abs(np.array(own.answers) - own.y[own.samples.rows]).max(axis=1)
    return Findings(own.table, own.worst(misses, case), "The true classes, then the model's.")


def _similarity(own: Validated) -> Findings:
    distances, same = np.array(own.answers)[:, 0], own.y[own.samples.rows, 0] > 0
    errors = np.where(same, 1, -1) * (distances - getattr(own.task, "threshold", 0))
    worst = own.worst(errors, lambda row, answer: own.case(row, answer, f"at distance {answer[0]:.3g}"))
    return Findings({}, worst, "Pairs on the wrong side of the threshold.")


def _segmentation(own: Validated) -> Findings:
    def iou(row: int, mask: Array) -> float:
        return float(own.task.review(mask, own.y[row])["mean_iou"])

    def case(row: int, mask: Array) -> Case:
        image, truth = (each[row, : mask.shape[0], : mask.shape[1]] for each in (own.images[0], own.y))
        pictures = [str(thumbnail(overlaid(image, classes))) for classes in (truth, mask)]
        return Case(own.samples.name(row), pictures, "", f"mean IoU {iou(row, mask):.1%}")

    errors = np.array([1 - iou(row, mask) for row, mask in zip(own.samples.rows, own.answers)])
    legend = "Each image under its true mask, then under the model's. The table counts pixels."
    return Findings(own.table, own.worst(errors, case, WORST_MASKS), legend)


def _plain(own: Validated) -> Findings:
    return Findings(own.table, [], "")


BY_TASK: dict[str, Callable[[Validated], Any]] = {
    "classification": _classification,
    "regression": _regression,
    "multi_label": _multi_label,
    "similarity": _similarity,
    "segmentation": _segmentation,
}
