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
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.layers import Network
from cnnctl.tasks.targets import ClassTarget, MaskTarget, VectorTarget
from cnnctl.training.step.inference import Inference

Views = tuple[int, int]  # Along the height and along the width, this is 2 if the job flips, and otherwise 1.


class FlippedInference(Inference):
    """Runs every combination of the job's flips in one larger batch, and averages the raw outputs.

    Losses, metrics and probabilities are then all computed from that average.
    """

    def record_network(self, graph: Graph, job: Job, inputs: Mapping[str, Tensor]) -> Network:
        views = _count_views(job)
        flipped = {name: _expand_views(graph, x, views) for name, x in inputs.items()}
        network = super().record_network(graph, job, flipped)
        outputs = {name: _average_views(graph, y, views) for name, y in network.outputs.items()}
        return replace(network, outputs=outputs)


def require_flips(job: Job, signature: Signature) -> None:
    """Refuse a model for which an average over flips means nothing."""
    if signature.preprocessing.is_rows:
        raise InputError("--tta flips images, and this model takes rows of features.")
    for task in signature.outputs.values():
        if not isinstance(task.kind, ClassTarget | VectorTarget | MaskTarget):
            raise InputError(f"--tta averages classes, values or masks, and this model does {task.type}.")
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
