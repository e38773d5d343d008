"""Average precision for boxes, as COCO defines it and pycocotools computes it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cnnctl.tasks.arrays import Array
from cnnctl.tasks.boxes import ANY_CLASS, Found, Objects, Role, measure_areas

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)  # Precision is averaged over these recalls.
MATCHED_AT_ONCE = 300  # This many detections are compared with the objects near them at a time.
SCORED_PER_CLASS = 100  # COCO scores only this many detections of a class in an image.
FALSE_ALARM, UNSCORED = -1, -2  # These stand in for the index of the object that a detection has found.


class Matches(NamedTuple):
    """The scored detections of one image, or of several one after another."""

    classes: Array
    scores: Array
    objects: Array  # For each detection and IoU threshold, this is an object's index or a stand-in.


def match_image(found: Found, truth: Objects) -> Matches:
    """Match detections to objects, the best detection first, once for each IoU threshold.

    A detection takes the free object of its class that it overlaps most. If there is none, it is ignored if
    it overlaps a crowd or a difficult object, and is a false alarm otherwise.
    """
    objects = np.empty((len(found.scores), len(IOU_THRESHOLDS)), np.int32)
    pairs: list[tuple[int, int, float]] = []
    for block, near in _iterate_strips(found, truth):
        overlaps = _compute_overlaps(found.select(block), truth, near)
        is_ordinary = truth.roles[near] == Role.ordinary
        best_ignored = overlaps[:, ~is_ordinary].max(axis=1, initial=0)
        objects[block] = np.where(best_ignored[:, None] >= IOU_THRESHOLDS, UNSCORED, FALSE_ALARM)
        rows, columns = np.nonzero((overlaps >= IOU_THRESHOLDS[0]) & is_ordinary)
        pairs += zip(block[rows].tolist(), near[columns].tolist(), overlaps[rows, columns].tolist())

    # Few pairs overlap enough, so plain loops over those are faster than arrays of all pairs.
    pairs.sort(key=lambda pair: (pair[0], -pair[2], -pair[1]))  # Of equal overlaps, the last one wins.
    for level, threshold in enumerate(IOU_THRESHOLDS.tolist()):
        pairs = [pair for pair in pairs if pair[2] >= threshold]
        taken, last_row = set(), -1
        for row, column, _ in pairs:
            if row != last_row and column not in taken:
                objects[row, level], last_row = column, row
                taken.add(column)
    return Matches(found.classes, found.scores, objects)


def limit_detections(found: Found, truth: Objects) -> Found:
    """Keep each class's best 100 detections, or all of them if the image has more objects than that."""
    is_kept = np.ones(len(found.classes), np.bool_)
    for index in np.flatnonzero(np.bincount(found.classes) > SCORED_PER_CLASS):
        if np.count_nonzero(truth.counted_classes == index) <= SCORED_PER_CLASS:
            is_kept[np.flatnonzero(found.classes == index)[SCORED_PER_CLASS:]] = False
    return found.select(is_kept)


def split_by_class(matches: list[Matches], classes: int) -> Iterator[Matches]:
    """Yield each class's detections in all images, best first. Equal scores keep the images' order."""
    joined = Matches(*map(np.concatenate, zip(*matches)))
    order = np.lexsort((-joined.scores, joined.classes))
    for own in np.split(order, np.bincount(joined.classes, minlength=classes).cumsum()[:-1]):
        yield Matches(*(array[own] for array in joined))


def compute_precisions(ranked: Matches, count: int) -> Array:
    """Return the precision for each IoU threshold at each of `RECALLS`, for a class with `count` objects.

    The precision at a recall is the best one at that recall or any higher one, and 0 if it is never reached.
    """
    precisions = np.zeros((len(IOU_THRESHOLDS), len(RECALLS)))
    for curve, objects in zip(precisions, ranked.objects.T):
        ranks = np.flatnonzero(objects[objects != UNSCORED] >= 0) + 1  # Precision peaks at right detections.
        right = np.arange(1, len(ranks) + 1)
        envelope = np.maximum.accumulate((right / ranks)[::-1])[::-1]
        curve[:] = np.append(envelope, 0)[np.searchsorted(right / max(count, 1), RECALLS)]
    return precisions


def find_best_threshold(ranked: Matches, count: int) -> tuple[float, float] | None:
    """Return the least score to accept for the highest F1 at an IoU of 0.5, and that F1.

    Return None if no detection is right.
    """
    is_scored = ranked.objects[:, 0] != UNSCORED
    scores, right = ranked.scores[is_scored], (ranked.objects[is_scored, 0] >= 0).cumsum()
    if not right.any():
        return None
    ends = np.flatnonzero(np.diff(scores, append=-1))  # No threshold can part equal scores.
    f1 = 2 * right[ends] / (ends + 1 + count)
    return float(scores[ends[f1.argmax()]]), float(f1.max())


def _iterate_strips(found: Found, truth: Objects) -> Iterator[tuple[Array, Array]]:
    """Yield the indices of detections from left to right, with those of the objects that they may overlap.

    In a crowded image, this spares comparing most pairs.
    """
    order = found.boxes[:, 0].argsort()
    for start in range(0, len(order), MATCHED_AT_ONCE):
        block = order[start : start + MATCHED_AT_ONCE]
        left, right = found.boxes[block[0], 0], found.boxes[block, 2].max()
        yield block, np.flatnonzero((truth.boxes[:, 2] > left) & (truth.boxes[:, 0] < right))


def _compute_overlaps(found: Found, truth: Objects, near: Array) -> Array:
    """Return the IoU of each detection with each of the `near` objects, or 0 if their classes differ.

    For a crowd, it is the share of the detection that lies inside the crowd.
    """
    boxes, classes = truth.boxes[near], truth.classes[near]
    ours, theirs = found.boxes.T[:, :, None], boxes.T[:, None, :]
    width = np.minimum(ours[2], theirs[2]) - np.maximum(ours[0], theirs[0])
    height = np.minimum(ours[3], theirs[3]) - np.maximum(ours[1], theirs[1])
    shared, own = np.maximum(width, 0) * np.maximum(height, 0), measure_areas(found.boxes)[:, None]
    union = np.where(truth.roles[near] == Role.crowd, own, own + measure_areas(boxes) - shared)
    is_same_class = (found.classes[:, None] == classes) | (classes == ANY_CLASS)
    return np.where(is_same_class, shared / union, 0)
