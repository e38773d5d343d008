"""Non-maximum suppression, which keeps one box for each object out of the many that a detector predicts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cnnctl.layers.detection import CORNERS
from cnnctl.tasks.arrays import Array

BLOCK = 192  # This many candidates are compared with each other at once.
SORTED_AT_ONCE = 4096


def select_boxes(values: Array, min_score: float, max_overlap: float, max_boxes: int) -> list[Array]:
    """Return each image's boxes, from a batch of a `detect` layer's output.

    An image gets a float32 row for each box, the best first: x0, y0, x1, y1, the class and the score. A box
    needs a score above `min_score`. It is dropped if a better box of its class has been kept, and their IoU
    is above `max_overlap`. ONNX's NonMaxSuppression has the same rules.
    """
    images = np.asarray(values[:, :, 0], np.float32)
    return [_suppress(cells, min_score, max_overlap, max_boxes) for cells in images]


def _suppress(cells: Array, min_score: float, max_overlap: float, max_boxes: int) -> Array:
    """Candidates are taken from the best on, so the work ends as soon as enough boxes have been kept."""
    with np.errstate(over="ignore"):
        scores = (1 / (1 + np.exp(-cells[:, CORNERS:]))).ravel()
    kept = np.zeros((0, CORNERS + 2), np.float32)
    for block in _iterate_best_first(scores, min_score):
        cell, label = np.divmod(block, cells.shape[1] - CORNERS)
        boxes = np.column_stack([cells[cell, :CORNERS], label.astype(np.float32), scores[block]])
        boxes = boxes[~_find_clashes(kept, boxes, max_overlap).any(axis=0)]
        clashes, survives = np.triu(_find_clashes(boxes, boxes, max_overlap), 1), np.ones(len(boxes), bool)
        for better in np.flatnonzero(clashes.any(axis=1)):
            if survives[better]:
                survives[clashes[better]] = False
        kept = np.concatenate([kept, boxes[survives]])
        if len(kept) >= max_boxes:
            break
    return kept[:max_boxes]


def _iterate_best_first(scores: Array, min_score: float) -> Iterator[Array]:
    """Yield blocks of the indices whose score is above `min_score`. Only those that are needed get sorted."""
    waiting, count = np.flatnonzero(scores > min_score), SORTED_AT_ONCE
    while len(waiting):
        own, place = scores[waiting], max(len(waiting) - count, 0)
        is_next = own >= np.partition(own, place)[place]
        best = waiting[is_next][np.argsort(-own[is_next], kind="stable")]
        yield from np.split(best, range(BLOCK, len(best), BLOCK))
        waiting, count = waiting[~is_next], 4 * count


def _find_clashes(first: Array, second: Array, max_overlap: float) -> Array:
    """For each pair of boxes, say whether they have the same class and an IoU above `max_overlap`."""
    ax0, ay0, ax1, ay1, a_label, _ = np.ascontiguousarray(first.T)[:, :, None]
    bx0, by0, bx1, by1, b_label, _ = np.ascontiguousarray(second.T)
    width = np.maximum(np.minimum(ax1, bx1) - np.maximum(ax0, bx0), 0)
    intersection = width * np.maximum(np.minimum(ay1, by1) - np.maximum(ay0, by0), 0)
    union = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - intersection
    return np.asarray((intersection > max_overlap * union) & (a_label == b_label))
