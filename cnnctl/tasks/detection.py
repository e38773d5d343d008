"""The task of finding objects, each with a box and a class."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from cnnctl.errors import InputError
from cnnctl.graph.tensor import Shape
from cnnctl.layers.base import format_shape
from cnnctl.spec import describe_unknown
from cnnctl.tasks.annotations import Annotation
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.base import Names
from cnnctl.tasks.box_metrics import FALSE_ALARM, IOU_THRESHOLDS, Matches, compute_precisions, match_image
from cnnctl.tasks.boxes import IGNORED_LABEL, BoxSet, Found, Objects, Placement, Role
from cnnctl.tasks.classification import ClassScores
from cnnctl.tasks.metrics import ratio_or_none
from cnnctl.tasks.suppression import select_boxes
from cnnctl.tasks.targets.base import Resizer
from cnnctl.tasks.targets.boxes import BoxTally, BoxTarget, format_counts, pad_boxes
from cnnctl.tasks.thresholds import ProbabilityTask

MAX_BOXES = 10_000  # for one image, in a training step or in an answer
LEAST_SCORE = 0.001  # Average precision takes all detections that score above this.
USUAL_BOXES = 300
BOX_COLUMNS = ("class", "score", "x0", "y0", "x1", "y1")  # A table of detections has these, after the path.
# By default a step has room for the fullest image, unless that is far fuller than nearly all others.
CHEAP_SLOTS, CROWDED_PERCENTILE, CROWDED_FACTOR = 128, 95, 4


@dataclass(frozen=True)
class BoxScores(ClassScores):
    """All but the average precisions are those of the boxes that `predict` gives, at an IoU of 0.5."""

    missed: int
    false_alarms: int
    ap: float | None
    ap_50: float | None


@dataclass(frozen=True)
class Detections:
    """The objects in one image, best first. A box is x0, y0, x1, y1 in the upright image's own pixels."""

    path: str
    boxes: list[list[float]]
    classes: list[str]
    scores: list[float]

    def to_json(self) -> dict[str, Any]:
        return {"path": self.path, "boxes": self.boxes, "classes": self.classes, "scores": self.scores}

    def cells(self) -> dict[str, str | float]:
        names, classes = np.unique(self.classes, return_inverse=True)
        return {"objects": format_counts(classes, names.tolist())}

    def list_rows(self) -> list[dict[str, str | float]]:
        """Return a row of a table for each box. An image without objects gets one blank row."""
        rows: list[list[str | float]] = [
            [name, score, *box] for name, score, box in zip(self.classes, self.scores, self.boxes)
        ]
        return [dict(zip(BOX_COLUMNS, row)) for row in rows or [[""] * len(BOX_COLUMNS)]]


@dataclass(frozen=True)
class Outcome:
    """How the boxes that `predict` gives for an image compare with its objects, at an IoU of 0.5."""

    right: Found
    false_alarms: Found
    missed: Array  # This flags some of the image's objects.

    def count(self) -> dict[str, int]:
        right, wrong = len(self.right.boxes), len(self.false_alarms.boxes)
        return {"found": right, "missed": int(self.missed.sum()), "false_alarms": wrong}


class _ClassSummary(NamedTuple):
    """How well one class was detected in all images."""

    objects: int
    right: int  # This and the false alarms count the boxes that `predict` gives, at an IoU of 0.5.
    false_alarms: int
    ap: Array | None  # It has the average precision at each IoU threshold, if the class has objects.


class Detection(ProbabilityTask):
    """Each image has any number of objects, and each object has a box and a class."""

    kind: ClassVar = BoxTarget()
    metrics: ClassVar = {"map": 1, "map_50": 1, "map_75": 1}
    monitor: ClassVar = "map"
    default_loss: ClassVar = "task_aligned"
    mixes: ClassVar = False
    type: Literal["detection"] = "detection"
    classes: Names = Field(
        (), description="The class names, in the order of the outputs. By default, the training data's."
    )
    other_classes: Literal["refuse", "background"] = Field(
        "refuse", description="What becomes of objects whose class is not in `classes`."
    )
    min_score: float = Field(
        0.25, ge=0, le=1, description="Predictions keep the boxes that score above this. mAP ignores it."
    )
    max_overlap: float = Field(
        0.6,
        gt=0,
        le=1,
        description="A box is suppressed if its IoU with a better one of its class is higher.",
    )
    max_boxes: int | None = Field(
        None,
        ge=1,
        le=MAX_BOXES,
        description="The most boxes in an answer. By default 300, or twice the fullest training image's.",
    )
    max_objects: int | None = Field(
        None,
        ge=1,
        le=MAX_BOXES,
        description="The most boxes of an image that a step trains on. It ignores the area of any others. By "
        "default it follows the training data.",
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes

    def find_shape_problem(self, output: Shape, image: tuple[int, int]) -> str | None:
        if output[1:] == (1, 4 + len(self.classes)):
            return None
        return (
            f"boxes with scores for {len(self.classes)} class(es), but the model gives "
            f"{format_shape(output)}; end the model with a detect layer"
        )

    # Targets

    def fit_names(self, annotation: Annotation) -> Self:
        given = annotation.read_boxes()
        if not any(box.role == Role.ordinary for image in given.images for box in image.boxes):
            raise InputError(f"{annotation.origin}: no image has an object, so there is nothing to learn.")
        return self.model_copy(update={"classes": self.classes or given.names})

    def read_targets(self, annotation: Annotation) -> BoxSet:
        given, known = annotation.read_boxes(), dict.fromkeys(self.classes)
        if given.numbered and not any(name.isdigit() for name in known):
            names = {str(index): name for index, name in enumerate(known)}
            given = given._replace(images=[image.rename(names) for image in given.images])
        allowed = {*known, IGNORED_LABEL}
        if self.other_classes == "background":
            given = given._replace(images=[image.keep(allowed) for image in given.images])
        for image in given.images:
            if stray := next((box.label for box in image.boxes if box.label not in allowed), None):
                raise InputError(
                    f"{image.origin}: {describe_unknown('class', stray, known)} (rename it or, to do "
                    "without such objects, set task.other_classes to background)"
                )
        return given._replace(names=self.classes)

    def fit_scaling(self, y: Array, rows: Indices) -> Self:
        """Choose how many boxes an image may have in a step, and in an answer."""
        counts = np.array([len(objects.boxes) for objects in y[rows]])
        if not counts.any():
            raise InputError("no training image has an object, so there is nothing to learn. Add some.")
        most, usual = int(counts.max()), int(np.percentile(counts, CROWDED_PERCENTILE, method="lower"))
        slots = self.max_objects or min(most, max(CHEAP_SLOTS, CROWDED_FACTOR * usual), MAX_BOXES)
        boxes = self.max_boxes or min(max(USUAL_BOXES, 2 * most), MAX_BOXES)
        return self.model_copy(update={"max_objects": slots, "max_boxes": boxes})

    def list_training_notes(self, y: Array, rows: Indices) -> list[str]:
        counts = np.array([len(objects.boxes) for objects in y[rows]])
        if not (crowded := np.count_nonzero(counts > (self.max_objects or MAX_BOXES))):
            return []
        return [
            f"{crowded:,} training image(s) have more than {self.max_objects:,} boxes. Training takes their "
            "topmost boxes, and ignores the area of the others. To take all, at some cost in speed, set "
            f"task.max_objects to {min(counts.max(), MAX_BOXES)}."
        ]

    def encode_targets(self, y: Array) -> Array:
        return pad_boxes(y, self.max_objects or 1)

    def choose_strata(self, y: Array) -> Indices:
        """An image's stratum is its rarest class. Backgrounds have a stratum of their own."""
        counts, background = self.count_classes(y, np.arange(len(y), dtype=np.int32)), len(self.classes)
        present = (objects.counted_classes for objects in y)
        return np.array([own[counts[own].argmin()] if len(own) else background for own in present], np.int32)

    def count_classes(self, y: Array, rows: Indices) -> Array:
        """Count the objects of each class."""
        classes = np.concatenate([objects.counted_classes for objects in y[rows]])
        return np.bincount(classes, minlength=len(self.classes))

    def format_targets(self, y: Array, rows: Indices) -> list[str]:
        return [self.format_target(objects) for objects in y[rows]]

    def format_target(self, target: Any) -> str:
        return format_counts(target.counted_classes, self.classes)

    # Predictions

    def compute_answers(self, values: Array) -> Array:
        """Return an array for each image, of rows x0, y0, x1, y1, class, score in the input's pixels."""
        return self._select(values, min(self.min_score, LEAST_SCORE))

    def compute_full_size_answers(self, values: Array, sizes: Indices, resizer: Resizer) -> Iterator[Array]:
        thresholds = self.list_thresholds(self.min_score)
        for answer, (height, width) in zip(self._select(values, float(thresholds.min())), sizes.tolist()):
            placement = Placement((height, width), resizer.locate_image((height, width)))
            found = Found.restore(answer, placement)
            yield np.column_stack(found.select(found.scores > thresholds[found.classes]))

    def make_prediction(self, path: str, answer: Array, top: int) -> Detections:
        classes = [self.classes[int(index)] for index in answer[:, 4]]
        return Detections(path, answer[:, :4].tolist(), classes, answer[:, 5].tolist())

    def tabulate_sample(self, answer: Array, y: Any) -> dict[str, str | float]:
        return {"label": self.format_target(y), **self.compare(answer, y).count()}

    def _select(self, values: Array, min_score: float) -> Array:
        answers = select_boxes(values, min_score, self.max_overlap, self.max_boxes or USUAL_BOXES)
        return np.fromiter(answers, object)

    # Scores

    def prepare_for_tally(self, values: Array) -> Array:
        return self.compute_answers(values)

    def summarise(self, tally: BoxTally) -> list[list[_ClassSummary]]:
        """Return a summary of each class, for each pass over the data."""
        passes = map(tally.iterate_classes, range(len(tally.counts)))
        return [[self._summarise_class(ranked, count) for ranked, count in classes] for classes in passes]

    def _summarise_class(self, ranked: Matches, count: int) -> _ClassSummary:
        shown = ranked.objects[ranked.scores > self.min_score, 0]
        ap = compute_precisions(ranked, count).mean(axis=1) if count else None
        return _ClassSummary(count, int((shown >= 0).sum()), int((shown == FALSE_ALARM).sum()), ap)

    def measure(self, passes: list[list[_ClassSummary]]) -> dict[str, Array]:
        """As in COCO, the means leave out the classes that have no objects."""
        present = ([each.ap for each in classes if each.ap is not None] for classes in passes)
        by_iou = np.array([np.mean(aps or [np.zeros_like(IOU_THRESHOLDS)], axis=0) for aps in present])
        return {"map": by_iou.mean(axis=1), "map_50": by_iou[:, 0], "map_75": by_iou[:, 5]}

    def score_classes(self, passes: list[list[_ClassSummary]]) -> dict[str, BoxScores]:
        scores = {}
        for name, (count, right, wrong, by_iou) in zip(self.classes, passes[0]):
            ap, ap_50 = (None, None) if by_iou is None else (float(by_iou.mean()), float(by_iou[0]))
            precision, recall = ratio_or_none(right, right + wrong), ratio_or_none(right, count)
            scores[name] = BoxScores(count, precision, recall, count - right, wrong, ap, ap_50)
        return scores

    def compare(self, answer: Array, truth: Objects) -> Outcome:
        """Sort an image's confident detections into right and wrong ones, and find the missed objects."""
        found = Found.restore(answer[answer[:, 5] > self.min_score], truth.placement)
        objects, is_missed = match_image(found, truth).objects[:, 0], truth.roles == Role.ordinary
        is_missed[objects[objects >= 0]] = False
        return Outcome(found.select(objects >= 0), found.select(objects == FALSE_ALARM), is_missed)

    def measure_errors(self, answers: Array, y: Array) -> Array:
        counts = (outcome.count() for outcome in map(self.compare, answers, y))
        return np.array([each["missed"] + each["false_alarms"] for each in counts])

    def format_mistake(self, answer: Array, target: Any) -> str:
        counts = self.compare(answer, target).count()
        missed, wrong = counts["missed"], counts["false_alarms"]
        return f"{missed:,} missed, {wrong:,} false alarm{'' if wrong == 1 else 's'}"
