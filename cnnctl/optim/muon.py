"""Muon, which moves each weight matrix along an orthogonalised momentum."""

from __future__ import annotations

import math
from typing import Literal

from pydantic import Field

from cnnctl.graph.builder import Graph
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import maximum, sqrt
from cnnctl.graph.ops import Conv, Geometry, Pass
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.optim.optimizers import AdamW, Decay, History, MatrixOptimizer, NonNegative, Positive, Update


class Muon(MatrixOptimizer):
    """w -= lr * scale * U, with U the momentum after `ns_steps` Newton-Schulz steps towards orthogonality.

    Filters count as (outputs, all the rest) matrices. Biases and other vectors follow AdamW.
    """

    type: Literal["muon"] = "muon"
    weight_decay: NonNegative = 0.1
    momentum: Decay = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    ns_steps: int = Field(5, ge=1, le=20)
    eps: Positive = 1e-7
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None

    @property
    def history(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0, "exp_avg_sq": 0.0}

    def decayed(self, w: Expr, g: Expr, lr: Expr, decay: Expr) -> tuple[Expr, Expr]:
        return w - lr * decay, g

    def apply(self, w: Expr, g: Expr, history: History, lr: Expr, t: Expr) -> Update:
        w, new = AdamW().apply(w, g, {**history, "exp_avg": history["momentum_buffer"]}, lr, t)
        return w, {"momentum_buffer": new["exp_avg"], "exp_avg_sq": new["exp_avg_sq"]}

    def update_matrix(
        self, graph: Graph, shape: Shape, w: Expr, g: Expr, history: History, lr: Expr, decay_mult: Value
    ) -> Update:
        inputs, outputs = shape
        average = self.momentum * history["momentum_buffer"] + (1 - self.momentum) * g
        ahead = g + self.momentum * (average - g) if self.nesterov else average
        direction = self._orthogonalised(graph, graph.compute(shape, lambda *_: ahead))
        like_adamw = self.adjust_lr_fn == "match_rms_adamw"
        scale = 0.2 * math.sqrt(max(shape)) if like_adamw else math.sqrt(max(1, outputs / inputs))
        return w * (1 - lr * self.weight_decay * decay_mult) - lr * scale * direction, {
            "momentum_buffer": average
        }

    def _orthogonalised(self, graph: Graph, matrix: Tensor) -> Expr:
        """X = a X + X (b A + c A A), with A = X'X, on whichever of the matrix and its transpose is tall."""
        (a, b, c), wide = self.ns_coefficients, matrix.shape[0] < matrix.shape[1]
        squares = graph.sum(lambda x: x * x, matrix)
        factor = graph.map(lambda total: 1 / maximum(sqrt(total), self.eps), squares).at()
        tall = (max(matrix.shape), min(matrix.shape))
        x = graph.compute(tall, lambda i, j: (matrix.at(j, i) if wide else matrix.at(i, j)) * factor)
        for _ in range(self.ns_steps):
            gram = _product(graph, "gram", "backward_filter", x, x)
            mix = graph.map(
                lambda one, two: b * one + c * two, gram, _product(graph, "square", "forward", gram, gram)
            )
            x = graph.map(lambda x, turned: a * x + turned, x, _product(graph, "turn", "forward", x, mix))
        return graph.compute(matrix.shape, lambda i, j: x.at(j, i) if wide else x.at(i, j)).over(matrix.shape)


def _product(graph: Graph, name: str, kind: Pass, left: Tensor, right: Tensor) -> Tensor:
    """As a 1x1 convolution: its forward pass is left @ right, and its filter pass left' @ right."""
    (rows, inner), columns = left.shape, right.shape[1]
    geometry = Geometry(rows, (1, 1), inner, columns, (1, 1))
    first, second, result = geometry.shapes(kind)
    out = graph.tensor(result, left.dtype)
    graph.ops.append(
        Conv.plain(kind, geometry, left.view(first), right.view(second), out, f"{graph.layer}.{name}")
    )
    return out.view((out.size // columns, columns))
