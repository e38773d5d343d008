"""The pieces that losses are built from: targets, class weights, the softmax, and sums over a sample."""

from __future__ import annotations

from collections.abc import Sequence

from cnnctl.graph.builder import Formula, Graph
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, Value, const
from cnnctl.graph.maths import exp, log, maximum, minimum, where
from cnnctl.graph.scalars import as_runtime_scalar
from cnnctl.graph.tensor import Tensor


def is_mask(target: Tensor) -> bool:
    """Whether a target holds a class for each pixel. Boxes have three axes too, but they are floats."""
    return len(target.shape) == 3 and not is_float(target.dtype)


def record_log_softmax(graph: Graph, output: Tensor) -> Formula:
    """Record the sums of a softmax, and return a function that gives the log-softmax at a position."""
    real, positions = graph.precision.real, (*output.shape[:3], 1)
    logits = output if output.dtype is real else graph.map(lambda x: x, output, dtype=real)
    largest = graph.max(lambda x: x, logits, to=positions)
    total = graph.sum(lambda x, largest: exp(x - largest), logits, largest, to=positions)
    log_total = graph.map(log, total)
    return lambda *position: logits.at(*position) - largest.at(*position) - log_total.at(*position)


def sum_per_sample(graph: Graph, output: Tensor, target: Tensor, compute_term: Formula) -> Tensor:
    """Sum a term over the channels. For a mask, also average over the pixels, with ignored ones as zero."""
    rows, height, width, _ = output.shape

    def compute_pixel_term(*position: Expr) -> Expr:
        is_labelled = target.at(*position[:3]) >= 0
        return where(is_labelled, compute_term(*position), 0) * (1 / (height * width))

    formula = compute_pixel_term if is_mask(target) else compute_term
    return graph.reshape(graph.reduce("sum", output.shape, formula, (rows, 1, 1, 1)), (rows,))


def average_pixel_weights(graph: Graph, mask: Tensor, class_weights: Tensor | None) -> Tensor:
    """Average the class weights over each image's pixels. An ignored pixel has weight 0."""
    rows, height, width = mask.shape

    def compute_term(*position: Expr) -> Expr:
        label = mask.at(*position)
        weight = class_weights.at(maximum(label, 0)) if class_weights else const(1, graph.precision.real)
        return where(label >= 0, weight, 0) * (1 / (height * width))

    return graph.reshape(graph.reduce("sum", mask.shape, compute_term, (rows, 1, 1)), (rows,))


def read_target(target: Tensor, position: Sequence[Expr], dtype: DType) -> Expr:
    """Return the target for the output at this position. A class is one-hot encoded."""
    row, _, _, channel = position
    if is_float(target.dtype):
        return _read_class_entry(target, channel, 0.0, row).to(dtype)
    label = target.at(*position[: len(target.shape)])
    return where(channel.to(DType.int32).equals(label), 1.0, 0.0).to(dtype)


def read_class_weight(class_weights: Tensor | None, channel: Expr) -> Value:
    return _read_class_entry(class_weights, channel, 1.0) if class_weights else 1


def _read_class_entry(table: Tensor, channel: Expr, default: float, *row: Expr) -> Expr:
    """Read a table by class. A network may have more outputs than there are classes: these get `default`."""
    classes = table.shape[-1]
    return where(channel < classes, table.at(*row, minimum(channel, classes - 1)), default)


def compute_focal_factor(error: Expr, gamma: float) -> Expr:
    """Return `error^gamma`, where `error` is the probability that the network gives to wrong answers."""
    # The lower bound keeps the logarithm and its gradient finite for an answer that is certain and right.
    return exp(as_runtime_scalar(gamma, error.dtype) * log(maximum(error, 1e-30)))
