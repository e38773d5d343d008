"""Losses for classes that apply independently of each other."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from cnnctl.graph.builder import Graph
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import exp, log
from cnnctl.graph.scalars import as_runtime_scalar
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.losses.base import ClassWeightedLoss, FocalExponent
from cnnctl.layers.losses.terms import (
    compute_focal_factor,
    read_class_weight,
    read_target,
    sum_per_sample,
)


def compute_log_sigmoids(x: Expr) -> tuple[Expr, Expr]:
    """Return log(sigmoid(x)) and log(sigmoid(-x))."""
    # -log(sigmoid(-x)) is max(x, 0) + log(1 + exp(-|x|)), which cannot overflow. The maximum is written as
    # (|x| + x) / 2, because max(x, 0) would give a wrong gradient at x = 0.
    log_term = log(1 + exp(-abs(x)))
    return 0.5 * (x - abs(x)) - log_term, -0.5 * (x + abs(x)) - log_term


class SigmoidLoss(ClassWeightedLoss):
    """The base class of losses that take the sigmoid of each output, and average over a sample's outputs."""

    tasks: ClassVar[tuple[str, ...]] = ("multi_label",)

    def formula(self, log_yes: Expr, log_no: Expr, target: Expr, weight: Value) -> Expr:
        """Return the loss of one logit x, given log(sigmoid(x)), log(sigmoid(-x)) and its class weight."""
        return -(weight * target * log_yes + (1 - target) * log_no)

    def balance_classes(self, counts: NDArray[Any], samples: int) -> ArrayLike:
        return np.asarray(np.maximum(samples - counts, 1) / np.maximum(counts, 1))

    def compute_losses(
        self, graph: Graph, output: Tensor, target: Tensor, class_weights: Tensor | None = None
    ) -> Tensor:
        def compute_term(*position: Expr) -> Expr:
            x = output.at(*position)
            t = read_target(target, position, graph.precision.real)
            weight = read_class_weight(class_weights, position[3])
            return self.formula(*compute_log_sigmoids(x), t, weight) * (1 / output.shape[3])

        return sum_per_sample(graph, output, target, compute_term)


class BinaryCrossEntropy(SigmoidLoss):
    """Computes the binary cross-entropy between each logit x and its target t.

        loss = -w * t * log(sigmoid(x)) - (1 - t) * log(sigmoid(-x))

    Here w is the weight of the class, which PyTorch calls `pos_weight`. With `weights: balanced`, it is the
    number of samples without the class divided by the number of samples with it.
    """

    type: Literal["binary_cross_entropy"] = "binary_cross_entropy"


class SigmoidFocal(SigmoidLoss):
    """Computes the focal loss of each logit x and its target t, as torchvision's `sigmoid_focal_loss` does.

        error = t * sigmoid(-x) + (1 - t) * sigmoid(x)
        loss = (alpha * t + (1 - alpha) * (1 - t)) * error^gamma * binary_cross_entropy(x, t)

    The class weights apply inside the binary cross-entropy, to the classes that a sample has.
    """

    type: Literal["sigmoid_focal"] = "sigmoid_focal"
    gamma: FocalExponent = 2.0
    alpha: Annotated[float, Field(ge=0, le=1)] | Literal[-1] = Field(
        0.25,
        description="The weight of a class that applies. One that does not has the weight 1 - alpha. With "
        "-1, both have weight 1.",
    )

    def formula(self, log_yes: Expr, log_no: Expr, target: Expr, weight: Value) -> Expr:
        error = target * exp(log_no) + (1 - target) * exp(log_yes)
        loss = super().formula(log_yes, log_no, target, weight) * compute_focal_factor(error, self.gamma)
        if self.alpha < 0:
            return loss
        yes, no = (as_runtime_scalar(share, loss.dtype) for share in (self.alpha, 1 - self.alpha))
        return loss * (yes * target + no * (1 - target))
