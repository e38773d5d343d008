"""Losses."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from cnnctl.errors import InputError
from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, const
from cnnctl.graph.maths import exp, log, minimum, where
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.base import dimensions
from cnnctl.spec import Kind, unknown

Weight = Annotated[float, Field(gt=0)]


class Loss(Kind):
    """A sum over the classes. A batch's loss is the sum over its samples, divided by that of their `shares`.

    A target is a class index per sample, or (samples, classes) probabilities.
    `weights` are per class: a list, a mapping from names (others get 1), or `balanced`.
    """

    weights: Literal["balanced"] | tuple[Weight, ...] | dict[str, Weight] | None = None

    @abstractmethod
    def formula(self, log_probability: Expr, target: Expr, outputs: int) -> Expr:
        """One class's part, from the log-softmax of the output and the target's probability."""

    def check(self, output: Tensor, classes: int) -> None:
        """Refuse an output that cannot score this many classes."""
        head = "end the model with {type: dense, units: classes}"
        if output.shape[1:3] != (1, 1):
            problem = f"one score per class, but the model gives a {dimensions(output.shape[1:])} map; {head}"
        elif output.shape[3] == 1:
            problem = f"at least two outputs, even for yes or no, as the softmax of one is always 1; {head}"
        elif output.shape[3] < classes:
            problem = f"{classes} outputs for {classes} classes, but the model has {output.shape[3]}; {head}"
        else:
            return
        raise InputError(f"{self.origin}{self.type} needs {problem}")

    def per_sample(
        self, graph: Graph, output: Tensor, target: Tensor, class_weights: Tensor | None = None
    ) -> Tensor:
        """The loss of every row, valid or not."""
        self.check(output, target.shape[-1] if is_float(target.dtype) else 1)
        real, rows, outputs = graph.precision.real, output.shape[0], output.shape[3]
        logits = output if output.dtype is real else graph.map(lambda x: x, output, dtype=real)
        peak = graph.max(lambda x: x, logits, to=(rows, 1, 1, 1))
        total = graph.sum(lambda x, peak: exp(x - peak), logits, peak, to=peak.shape)
        log_total = graph.map(log, total)

        def part(*at: Expr) -> Expr:
            log_probability = logits.at(*at) - peak.at(*at) - log_total.at(*at)
            value = self.formula(log_probability, _probability(target, at[0], at[3], real), outputs)
            return value * _by_class(class_weights, at[3], 1.0) if class_weights else value

        return graph.reshape(graph.reduce("sum", output.shape, part, peak.shape), (rows,))

    def shares(self, graph: Graph, target: Tensor, class_weights: Tensor) -> Tensor:
        """What each row counts for in the mean: as in PyTorch, its class's weight, or 1 for a soft target."""
        if is_float(target.dtype):
            return graph.compute(target.shape[:1], lambda _: const(1, class_weights.dtype))
        return graph.compute(target.shape[:1], lambda row: class_weights.at(target.at(row)))

    def class_weights(self, names: Sequence[str], counts: ArrayLike) -> NDArray[np.float64] | None:
        """`weights` for the classes of this data, given each one's number of training samples."""
        if self.weights is None:
            return None
        if self.weights == "balanced":
            sizes = np.asarray(counts, np.float64)
            return np.asarray(sizes.sum() / (np.count_nonzero(sizes) * np.maximum(sizes, 1)))
        if isinstance(self.weights, dict):
            for name in sorted(self.weights.keys() - set(names)):
                raise InputError(f"{self.origin}loss.weights: {unknown('class', name, names)}")
            return np.array([self.weights.get(name, 1.0) for name in names])
        if len(self.weights) != len(names):
            raise InputError(f"{self.origin}loss.weights has {len(self.weights)} for {len(names)} classes")
        return np.array(self.weights)


class CrossEntropy(Loss):
    """-sum(q * log softmax(x)), with q = (1 - smoothing) * target + smoothing / outputs."""

    type: Literal["cross_entropy"] = "cross_entropy"
    smoothing: float = Field(0.0, ge=0, lt=1)

    def formula(self, log_probability: Expr, target: Expr, outputs: int) -> Expr:
        return -log_probability * (target * (1 - self.smoothing) + self.smoothing / outputs)


def _probability(target: Tensor, row: Expr, c: Expr, dtype: DType) -> Expr:
    if is_float(target.dtype):
        return _by_class(target, c, 0.0, row).to(dtype)
    return where(c.to(DType.int32).equals(target.at(row)), 1.0, 0.0).to(dtype)


def _by_class(table: Tensor, c: Expr, beyond: float, *row: Expr) -> Expr:
    """A model may have more outputs than the data has classes."""
    classes = table.shape[-1]
    return where(c < classes, table.at(*row, minimum(c, classes - 1)), beyond)
