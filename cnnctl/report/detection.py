"""A detector's section of the report: precision-recall curves, misses and false alarms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from cnnctl.data import Samples
from cnnctl.data.samples import Array, Indices
from cnnctl.report.curves import CURVES, Curve, make_pr_chart
from cnnctl.report.sections import TABLE_ROWS, Section
from cnnctl.tasks import Detection, Scores
from cnnctl.tasks.box_metrics import RECALLS, compute_precisions, find_best_threshold
from cnnctl.tasks.box_pictures import GREY, Colour, Outline, draw_outlines
from cnnctl.tasks.boxes import Objects, Role
from cnnctl.tasks.targets.boxes import BoxTally

RIGHT: Colour = (40, 190, 255)
FALSE_ALARM: Colour = (255, 80, 70)
MISSED: Colour = (255, 220, 0)


class Tradeoff(NamedTuple):
    """The threshold on a class's score that gives the highest F1."""

    threshold: float
    f1: float


class DetectionSection(Section):
    """If the chart or the table cannot hold all classes, it shows the commonest."""

    template: ClassVar = "detection.html"
    colours: ClassVar = {"found": RIGHT, "false alarm": FALSE_ALARM, "missed": MISSED, "not scored": GREY}
    task: Detection

    def __init__(self, task: Detection, samples: Samples, y: Array) -> None:
        super().__init__(task, samples, y)
        self.curves: list[Curve] = []
        self.tradeoffs: dict[str, Tradeoff] = {}
        self.objects = self.missed = self.false_alarms = self.classes_present = 0
        self._tally = BoxTally(len(task.classes), passes=1)

    def add(self, rows: Indices, answers: Array, y: Array) -> None:
        super().add(rows, answers, y)
        self._tally.add(answers, y)

    def finish(self, scores: Scores) -> None:
        super().finish(scores)
        names, counts, by_class = self.task.classes, self._tally.counts[0], scores.per_class
        commonest = np.argsort(-counts, kind="stable")
        self.table = {names[index]: vars(by_class[names[index]]) for index in np.sort(commonest[:TABLE_ROWS])}
        self.objects, self.classes_present = int(counts.sum()), int(np.count_nonzero(counts))
        self.missed = sum(each.missed for each in by_class.values())
        self.false_alarms = sum(each.false_alarms for each in by_class.values())
        curves = {}
        for index, (ranked, count) in enumerate(self._tally.iterate_classes()):
            if count and index in commonest[:CURVES]:
                curves[names[index]] = RECALLS, compute_precisions(ranked, count)[0]
            if best := find_best_threshold(ranked, count):
                self.tradeoffs[names[index]] = Tradeoff(*best)
        self.curves = make_pr_chart(curves, {name: by_class[name].ap_50 for name in curves})

    def draw_mistake(self, pictures: Sequence[Array], target: Objects, answer: Array) -> Sequence[Array]:
        """Draw the image without its padding. Only the mistakes get captions."""
        outcome, names = self.task.compare(answer, target), self.task.classes
        missed, wrong = outcome.missed, outcome.false_alarms
        outlines = [
            *(Outline(box, MISSED, names[i]) for box, i in zip(target.boxes[missed], target.classes[missed])),
            *(Outline(box, FALSE_ALARM, f"{names[i]} {score:.0%}") for box, i, score in zip(*wrong)),
            *(Outline(box, RIGHT) for box in outcome.right.boxes),
            *(Outline(box, GREY) for box in target.boxes[target.roles != Role.ordinary]),
        ]
        return [self._draw_in_image(pictures[0], target, outlines)]

    def _draw_in_image(self, stored: Array, target: Objects, outlines: list[Outline]) -> Array:
        """The picture gets the proportions of the image itself, which the network may see stretched."""
        from PIL import Image

        scale = self.task.kind.picture_side / max(target.placement.size)
        height, width = (max(1, round(side * scale)) for side in target.placement.size)
        picture = np.asarray(Image.fromarray(stored[target.placement.window]).resize((width, height)))
        scaled = [each._replace(corners=[corner * scale for corner in each.corners]) for each in outlines]
        return draw_outlines(picture, scaled)
