"""Test-time augmentation: a forward pass that averages the network's outputs over the job's flips."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from cnnctl.data import Signature
from cnnctl.data.augment.geometry import Flip
from cnnctl.errors import InputError
from cnnctl.graph.builder import Graph
from cnnctl.graph.expr import Expr, where
from cnnctl.graph.maths import sigmoid
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.layers import Network
from cnnctl.layers.detection import CORNERS, Detections
from cnnctl.tasks.targets import ClassTarget, MaskTarget, VectorTarget
from cnnctl.tasks.targets.base import Size
from cnnctl.tasks.targets.boxes import BoxTarget
from cnnctl.training.step.inference import Inference

Views = tuple[int, int]  # Along the height and along the width, this is 2 if the job flips, and otherwise 1.
LEAST_WEIGHT = 1e-12  # This keeps the mean of boxes defined where no view sees an object.


class FlippedInference(Inference):
    """Runs every combination of the job's flips in one larger batch, and averages the raw outputs.

    Losses, metrics and probabilities are then all computed from that average.
    """

    def record_network(self, graph: Graph, job: Job, inputs: Mapping[str, Tensor]) -> Network:
        views = _count_views(job)
        flipped = {name: _expand_views(graph, x, views) for name, x in inputs.items()}
        network = super().record_network(graph, job, flipped)
        size = self.signature.preprocessing.size
        outputs = {
            name: _average_boxes(graph, y, views, size)
            if isinstance(y, Detections)
            else _average_views(graph, y, views)
            for name, y in network.outputs.items()
        }
        return replace(network, outputs=outputs)


def require_flips(job: Job, signature: Signature) -> None:
    """Refuse a model for which an average over flips means nothing."""
    if signature.preprocessing.is_rows:
        raise InputError("--tta flips images, and this model takes rows of features.")
    for task in signature.outputs.values():
        if not isinstance(task.kind, ClassTarget | VectorTarget | MaskTarget | BoxTarget):
            raise InputError(
                f"--tta averages classes, values, masks or boxes, and this model does {task.type}."
            )
    if _count_views(job) == (1, 1):
        raise InputError(
            "--tta averages over the job's flips, and this model was trained with none. "
            "Leave out --tta, or train with `flip` in data.augment."
        )


def _count_views(job: Job) -> Views:
    directions = {each.direction for each in job.data.augment if isinstance(each, Flip) and each.probability}
    return 1 + ("vertical" in directions), 1 + ("horizontal" in directions)


def _expand_views(graph: Graph, x: Tensor, views: Views) -> Tensor:
    """Give each sample one row of the batch for each view."""
    rows, height, width, channels = x.shape

    def read(n: Expr, down: Expr, across: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        return x.at(n, where(down > 0, height - 1 - i, i), where(across > 0, width - 1 - j, j), c)

    expanded = graph.compute((rows, *views, height, width, channels), read, x.dtype)
    return expanded.view((rows * views[0] * views[1], height, width, channels))


def _average_views(graph: Graph, y: Tensor, views: Views) -> Tensor:
    """Flip each view's output back, which changes only a mask, and take the mean of each sample's views."""
    _, height, width, channels = y.shape
    count = views[0] * views[1]

    def average(n: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        places = itertools.product((i, height - 1 - i)[: views[0]], (j, width - 1 - j)[: views[1]])
        first, *others = (y.at(n * count + view, *place, c) for view, place in enumerate(places))
        return sum(others, first) * (1 / count)

    return graph.compute((y.shape[0] // count, height, width, channels), average, y.dtype)


def _average_boxes(graph: Graph, y: Detections, views: Views, size: Size) -> Detections:
    """Average each cell of a detector with the cells that mirror it in the other views.

    Logits get their mean. A view's box counts as much as its best score, because a cell that sees no object
    gives an arbitrary box.
    """
    flips = list(itertools.product((False, True)[: views[0]], (False, True)[: views[1]]))
    count, (_, cells, _, channels) = len(flips), y.shape
    shape = (y.shape[0] // count, cells, 1, channels)
    restored = [_restore_boxes(graph, y, count, view, flip, size) for view, flip in enumerate(flips)]

    def find_best_logit(view: Tensor) -> Tensor:
        logits = (*shape[:3], channels - CORNERS)
        return graph.reduce(
            "max", logits, lambda n, i, j, c: view.at(n, i, j, c + CORNERS), to=(*shape[:3], 1)
        )

    best_logits = [find_best_logit(view) for view in restored]

    def average(n: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        weights = [
            where(c < CORNERS, sigmoid(best.at(n, i, j, 0)) + LEAST_WEIGHT, 1.0) for best in best_logits
        ]
        terms = [weight * view.at(n, i, j, c) for weight, view in zip(weights, restored)]
        return sum(terms[1:], terms[0]) / sum(weights[1:], weights[0])

    mean = graph.compute(shape, average, y.dtype)
    return Detections(mean.shape, mean.dtype, mean.name, base=mean, levels=y.levels)


def _restore_boxes(
    graph: Graph, y: Detections, count: int, view: int, flip: tuple[bool, bool], size: Size
) -> Tensor:
    """Return one of each sample's `count` views, with its cells and its boxes flipped back."""

    def read(n: Expr, cell: Expr, j: Expr, c: Expr) -> Expr:
        source = cell
        for level in y.levels:
            row, column = (cell - level.first) // level.width, (cell - level.first) % level.width
            row = level.height - 1 - row if flip[0] else row
            column = level.width - 1 - column if flip[1] else column
            source = where(cell < level.first, source, level.first + row * level.width + column)
        value = y.at(n * count + view, source, j, c)
        for is_flipped, side, (low, high) in zip(flip, size, ((1, 3), (0, 2))):
            if is_flipped:  # The two edges of a box change places.
                lower, higher = (side - y.at(n * count + view, source, j, edge) for edge in (high, low))
                value = where(c.equals(low), lower, where(c.equals(high), higher, value))
        return value

    return graph.compute((y.shape[0] // count, *y.shape[1:]), read, y.dtype)
