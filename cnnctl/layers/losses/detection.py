"""The loss of a detector."""

from __future__ import annotations

from typing import ClassVar, Literal

from pydantic import Field

from cnnctl.errors import InputError
from cnnctl.graph.argmax import POSITIONS
from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import maximum, sigmoid, where
from cnnctl.graph.scalars import as_runtime_scalar
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.detection import CORNERS, Detections
from cnnctl.layers.losses.assignment import IGNORED_REGION, Assigner
from cnnctl.layers.losses.base import Loss
from cnnctl.layers.losses.overlap import Box, compute_generalised_iou
from cnnctl.layers.losses.sigmoid import compute_log_sigmoids
from cnnctl.layers.resampling import crop_or_pad


class TaskAligned(Loss):
    """Trains a detector. Each object is assigned to the cells that already predict it best, as in TOOD.

        alignment = score^alpha * IoU^beta
        w = alignment / (the best alignment among the object's cells)
        t = w * (the best IoU among the object's cells), for the object's class; otherwise 0
        class loss = (sigmoid(x) - t)^2 * binary_cross_entropy(x, t)
        box loss = box_weight * w * (1 - generalised IoU)

    The class loss is the quality focal loss, so a score also says how well its box fits. Both losses are
    summed over all cells, and divided by the number of objects. An image with no object counts as one.
    """

    tasks: ClassVar[tuple[str, ...]] = ("detection",)
    type: Literal["task_aligned"] = "task_aligned"
    top_k: int = Field(13, gt=0, le=200, description="Each object is assigned to at most this many cells.")
    alpha: float = Field(1.0, ge=0, le=100, description="The exponent of the class score in the alignment.")
    beta: float = Field(6.0, ge=0, le=100, description="The exponent of the IoU in the alignment.")
    box_weight: float = Field(2.0, ge=0, description="Multiplies the box loss.")

    def compute_losses(
        self, graph: Graph, output: Tensor, target: Tensor, class_weights: Tensor | None = None
    ) -> Tensor:
        """The target is (N, boxes, 5): x0, y0, x1, y1, and the class, which is -1 for padding."""
        if not isinstance(output, Detections):
            raise InputError(f"{self.origin}{self.type} needs a model whose last layer is detect.")
        if target.shape[1] > POSITIONS:
            raise InputError(f"{self.origin}{self.type} takes at most {POSITIONS:,} boxes in an image.")
        rows, cells, _, channels = output.shape
        real, per_image = graph.precision.real, (rows, 1, 1, 1)
        corners = [crop_or_pad(graph, output, (rows, cells, 1, 1), (0, 0, 0, i)) for i in range(CORNERS)]
        logits = crop_or_pad(graph, output, (rows, cells, 1, channels - CORNERS), (0, 0, 0, CORNERS))
        assigned = Assigner(graph, output, corners, target).assign(self.top_k, self.alpha, self.beta)

        def compute_class_loss(*position: Expr) -> Expr:
            x, label = logits.at(*position), assigned.label.at(*position)
            t = where(position[3].to(DType.int32).equals(label), assigned.quality.at(*position), 0)
            log_yes, log_no = compute_log_sigmoids(x)
            loss = (sigmoid(x) - t) ** 2 * -(t * log_yes + (1 - t) * log_no)
            return where(label.equals(IGNORED_REGION), 0, loss)

        def compute_box_loss(weight: Expr, *both: Expr) -> Expr:
            return weight * (1 - compute_generalised_iou(Box(*both[:CORNERS]), Box(*both[CORNERS:])))

        class_loss = graph.reduce("sum", logits.shape, compute_class_loss, per_image)
        box_loss = graph.sum(compute_box_loss, assigned.weight, *corners, *assigned.corners, to=per_image)
        box_weight = as_runtime_scalar(self.box_weight, real)
        total = graph.map(lambda classes, boxes: classes + box_weight * boxes, class_loss, box_loss)
        return graph.reshape(total, (rows,))

    def compute_sample_weights(
        self, graph: Graph, target: Tensor, class_weights: Tensor | None = None
    ) -> Tensor:
        def count_object(n: Expr, k: Expr) -> Expr:
            return where(target.at(n, k, CORNERS) >= 0, 1.0, 0.0).to(graph.precision.real)

        counts = graph.reduce("sum", target.shape[:2], count_object, (target.shape[0], 1))
        return graph.reshape(graph.map(lambda count: maximum(count, 1), counts), target.shape[:1])
