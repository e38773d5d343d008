"""The task of choosing a class for each pixel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from cnnctl.errors import InputError
from cnnctl.graph.tensor import Shape
from cnnctl.layers.base import format_shape
from cnnctl.spec import make_field_error
from cnnctl.tasks.annotations import Annotation
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.base import Names
from cnnctl.tasks.classification import (
    ClassScores,
    compare_with_commonest,
    compute_softmax,
    find_missing_scores,
)
from cnnctl.tasks.mask_values import (
    MaskValue,
    Value,
    convert_to_classes,
    encode_value,
    find_plain_values,
    match_legend,
)
from cnnctl.tasks.masks import IGNORED, ClassMasks
from cnnctl.tasks.metrics import count_outcomes, mean_ratio, ratio_or_none
from cnnctl.tasks.targets.base import Resizer
from cnnctl.tasks.targets.classes import ClassTally
from cnnctl.tasks.targets.masks import MaskTarget, enlarge_to_mask
from cnnctl.tasks.thresholds import ProbabilityTask


@dataclass(frozen=True)
class PixelScores(ClassScores):
    iou: float | None


@dataclass(frozen=True, eq=False)
class Segments:
    """The prediction for one image. `mask` has the image's own size, and holds class indices."""

    path: str
    shares: dict[str, float]  # Each class covers this share of the image.
    mask: Array = field(repr=False)
    file: str | None = None  # If the mask has been written to a file, this is its path.

    def to_json(self) -> dict[str, Any]:
        return {"path": self.path, "mask": self.file, "shares": self.shares}

    def cells(self) -> dict[str, str | float]:
        shares = {f"share({name})": value for name, value in self.shares.items()}
        return {"mask": self.file, **shares} if self.file else {**shares}


class Segmentation(ProbabilityTask):
    """Each pixel has one class, or is ignored."""

    kind: ClassVar = MaskTarget()
    metrics: ClassVar = {"mean_iou": 1, "mean_dice": 1, "accuracy": 1}
    monitor: ClassVar = "mean_iou"
    default_loss: ClassVar = "cross_entropy"
    mixes: ClassVar = False
    mistakes_legend: ClassVar = "Each image is followed by its true mask, and then by the model's."
    type: Literal["segmentation"] = "segmentation"
    classes: Names | dict[str, MaskValue] = Field(
        (),
        description="A list of class names in the order of their indices, or a mapping from each name to its "
        "value or colour in the masks.",
    )
    ignore: MaskValue | None = Field(
        None, description="The value of unlabelled pixels. In masks of class indices, the default is 255."
    )
    soft_edges: bool = Field(
        False, description="Gives each pixel the nearest listed value, for antialiased or resized masks."
    )

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if len(self.classes) == 1 or len(self.classes) > IGNORED:
            raise make_field_error(f"expected 2 to {IGNORED} classes, the background included", "classes")
        given = [*self.classes.values(), self.ignore] if isinstance(self.classes, dict) else []
        values = [value if value == "other" else encode_value(value) for value in given if value is not None]
        if len(set(values)) < len(values):
            raise make_field_error("two classes, or a class and `ignore`, have the same value", "classes")
        if self.soft_edges and (not given or "other" in given):
            raise make_field_error(
                "needs each class's value in `classes`, and none may be other", "soft_edges"
            )
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.classes)

    def fit_names(self, annotation: Annotation) -> Self:
        if self.classes and isinstance(self.classes, dict):
            return self
        masks = annotation.read_masks()
        if masks.legend and self.ignore not in (None, IGNORED, "other"):
            raise InputError(
                f"{annotation.origin}: its classes have names and no values, so task.ignore cannot be "
                f"{self.ignore}. List the classes to keep in task.classes, and set task.ignore to other."
            )
        if masks.legend:
            indices = {name: index for index, name in enumerate(self.classes or masks.legend)}
            if len(indices) < 2:
                raise InputError(
                    f"{annotation.origin}: no image has an object, so there is nothing to learn."
                )
            return self.model_copy(update={"classes": indices, "ignore": self.ignore or IGNORED})
        values = find_plain_values(masks, self.ignore, len(self.classes))
        names = self.classes or (("background", "foreground") if len(values) == 2 else map(str, values))
        ignore = IGNORED if self.ignore is None and IGNORED not in values else self.ignore
        classes = {name: value for name, value in zip(names, values) if self.classes or value != ignore}
        return self.model_copy(update={"classes": classes, "ignore": ignore})

    def read_targets(self, annotation: Annotation) -> ClassMasks:
        assert isinstance(self.classes, dict)
        meanings: dict[Value, int] = {value: place for place, value in enumerate(self.classes.values())}
        meanings |= {} if self.ignore is None else {self.ignore: IGNORED}
        masks = annotation.read_masks()
        if masks.legend:
            meanings = dict(match_legend(masks.legend, self.names, meanings))
        identity = f"{meanings!r} {self.soft_edges}"
        return ClassMasks(masks, identity, lambda mask: convert_to_classes(mask, meanings, self.soft_edges))

    def count_classes(self, y: Array, rows: Indices) -> Array:
        """Count the pixels of each class."""
        counts = np.zeros(IGNORED + 1, np.int64)
        for row in rows:
            counts += np.bincount(y[row].ravel(), minlength=IGNORED + 1)
        return counts[: len(self.classes)]

    def find_shape_problem(self, output: Shape, image: tuple[int, int]) -> str | None:
        remedy = "end the model with {type: conv, channels: classes, kernel: 1}"
        if output[:2] != image:
            return (
                f"scores for each of {format_shape(image)} pixels, but the model gives "
                f"{format_shape(output)}; upsample as far as it downsamples, as zoo: unet does, and {remedy}"
            )
        return find_missing_scores(output[2], len(self.classes), remedy)

    def compute_answers(self, values: Array) -> Array:
        """Return a mask for each sample, at the network's size."""
        scores = values[..., : len(self.classes)]
        if self._thresholds:
            scores = self.compute_priorities(compute_softmax(scores))
        return np.asarray(scores.argmax(axis=-1), np.uint8)

    def compute_full_size_answers(self, values: Array, sizes: Indices, resizer: Resizer) -> Iterator[Array]:
        for logits, (height, width) in zip(values[..., : len(self.classes)], sizes.tolist()):
            scores = compute_softmax(logits) if self._thresholds else logits
            yield enlarge_to_mask(scores, (height, width), resizer, self.compute_priority)

    def make_prediction(self, path: str, answer: Array, top: int) -> Segments:
        shares = np.bincount(answer.ravel(), minlength=len(self.classes)) / answer.size
        return Segments(path, dict(zip(self.classes, shares.tolist())), answer)

    def tabulate_sample(self, answer: Array, y: Array) -> dict[str, str | float]:
        metrics = self._measure_images(answer[None], y[None])
        return {name: float(values[0]) for name, values in metrics.items()}

    def measure(self, tally: ClassTally) -> dict[str, Array]:
        return _compute_metrics(tally.counts)

    def compare_with_guessing(self, metrics: Mapping[str, float], counts: Array | None) -> str | None:
        """A model that finds rare classes may lose some accuracy, so warn only if mean IoU is poor too."""
        assert counts is not None
        if metrics["mean_iou"] > counts.max() / max(counts.sum() * np.count_nonzero(counts), 1) + 1e-9:
            return None
        return compare_with_commonest(metrics["accuracy"], counts, self.names)

    def score_classes(self, tally: ClassTally) -> dict[str, PixelScores]:
        scores = {}
        for name, actual, predicted, correct in zip(self.classes, *tally.counts[:, 0].tolist()):
            precision, recall = ratio_or_none(correct, predicted), ratio_or_none(correct, actual)
            iou = ratio_or_none(correct, actual + predicted - correct)
            scores[name] = PixelScores(actual, precision, recall, iou)
        return scores

    def measure_errors(self, answers: Array, y: Array) -> Array:
        return 1 - self._measure_images(answers, y)["mean_iou"]

    def format_mistake(self, answer: Array, target: Array) -> str:
        return f"mean IoU {self.tabulate_sample(answer, target)['mean_iou']:.1%}"

    def _measure_images(self, answers: Array, y: Array) -> dict[str, Array]:
        """Return the metrics of each image by itself."""
        counts = count_outcomes(answers.reshape(len(y), -1), y.reshape(len(y), -1), len(self.classes))
        return _compute_metrics(counts)


def _compute_metrics(counts: Array) -> dict[str, Array]:
    actual, predicted, correct = counts
    return {
        "mean_iou": mean_ratio(correct, actual + predicted - correct),
        "mean_dice": mean_ratio(2 * correct, actual + predicted),
        "accuracy": correct.sum(axis=1) / np.maximum(actual.sum(axis=1), 1),
    }
