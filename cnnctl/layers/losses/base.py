"""The base classes of all losses."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from cnnctl.errors import InputError
from cnnctl.graph.builder import Graph
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.losses.terms import (
    average_pixel_weights,
    is_mask,
)
from cnnctl.spec import TypedSpec, describe_unknown

Positive = Annotated[float, Field(gt=0)]
FocalExponent = Annotated[
    float,
    Field(ge=0, description="A larger exponent gives less weight to what the network already gets right."),
]


class Loss(TypedSpec):
    """The loss is what training minimises. It is averaged over the batch.

    If PyTorch has the same loss, it has the same meaning here.
    """

    # These are the tasks that the loss can train. A job that names no task gets the first one.
    tasks: ClassVar[tuple[str, ...]]

    @abstractmethod
    def compute_losses(
        self, graph: Graph, output: Tensor, target: Tensor, class_weights: Tensor | None = None
    ) -> Tensor:
        """Record the loss of each row of the batch, including the rows that only pad a short batch.

        The loss of a batch is the sum over its valid rows, divided by the sum of their sample weights.

        The target has one of four forms. (N,) holds a class for each sample. (N, outputs) holds a number
        for each output. (N, H, W) holds a class for each pixel, and a negative class is ignored. For a
        detector, (N, boxes, 5) holds each box's corners and class as floats.
        """

    def compute_sample_weights(
        self, graph: Graph, target: Tensor, class_weights: Tensor | None = None
    ) -> Tensor | None:
        """Record each row's weight in the batch's mean. None means that every row has weight 1."""
        return average_pixel_weights(graph, target, None) if is_mask(target) else None

    def compute_class_weights(
        self, names: Sequence[str], count_classes: Callable[[], Any], samples: int
    ) -> ArrayLike | None:
        """Return a weight for each class, or None if the classes are not weighted.

        `count_classes` returns how often each class occurs in the `samples` training samples. It is a
        function because counting the pixels of masks takes time.
        """
        return None


class ClassWeightedLoss(Loss):
    """The base class of losses that can give some classes more weight than others."""

    weights: Literal["balanced", "sqrt_balanced"] | tuple[Positive, ...] | dict[str, Positive] | None = Field(
        None,
        description="The weight of each class, as a list in the order of the classes or as a mapping from "
        "their names. A class that the mapping leaves out has weight 1. `balanced` makes all classes count "
        "equally. `sqrt_balanced` takes the square roots of those weights, which costs common classes less.",
    )

    def balance_classes(self, counts: NDArray[Any], samples: int) -> ArrayLike:
        """Return the class weights for `weights: balanced`. By default they are inverse frequencies."""
        return np.asarray(counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1)))

    def compute_class_weights(
        self, names: Sequence[str], count_classes: Callable[[], Any], samples: int
    ) -> ArrayLike | None:
        if self.weights is None:
            return None
        if self.weights == "balanced":
            return self.balance_classes(np.asarray(count_classes()), samples)
        if self.weights == "sqrt_balanced":
            return np.asarray(np.sqrt(self.balance_classes(np.asarray(count_classes()), samples)))
        if isinstance(self.weights, dict):
            if unknown := self.weights.keys() - set(names):
                problem = describe_unknown("class", min(unknown), names)
                raise InputError(f"{self.origin}loss.weights: {problem}")
            return [self.weights.get(name, 1.0) for name in names]
        if len(self.weights) != len(names):
            raise InputError(
                f"{self.origin}loss.weights has {len(self.weights)} weights, but the data has {len(names)} "
                "classes. Give one weight for each class."
            )
        return self.weights
