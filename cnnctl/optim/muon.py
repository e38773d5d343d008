"""Muon, which moves each weight matrix along an orthogonalised momentum."""

from __future__ import annotations

import math
from typing import ClassVar, Literal

from pydantic import Field

from cnnctl.graph.builder import Graph
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import maximum, sqrt
from cnnctl.graph.ops import Conv, Geometry, Pass
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.optim.optimizers import AdamW, Epsilon, History, MatrixOptimizer, Momentum, Update, WeightDecay


class Muon(MatrixOptimizer):
    """w -= lr * scale * U, with U the momentum after `ns_steps` Newton-Schulz steps towards orthogonality.

    Filters count as (outputs, all the rest) matrices, and are orthogonalised in float32 where PyTorch uses
    bfloat16. Biases and other vectors follow adamw at the same rate. Weight decay is decoupled.
    """

    decoupled: ClassVar[bool] = True
    type: Literal["muon"] = "muon"
    weight_decay: WeightDecay = 0.1
    momentum: Momentum = 0.95
    nesterov: bool = Field(True, description="Looks one step ahead.")
    ns_coefficients: tuple[float, float, float] = Field(
        (3.4445, -4.775, 2.0315),
        description="Of each step's polynomial, for the first, third and fifth power.",
    )
    ns_steps: int = Field(5, ge=1, le=20, description="The Newton-Schulz steps in an update.")
    eps: Epsilon = 1e-7
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = Field(
        None, description="The scale. By default `original`: sqrt(outputs / inputs), or at least 1."
    )

    @property
    def history(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0, "exp_avg_sq": 0.0}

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
        decayed = w * (1 - lr * self.weight_decay * decay_mult)
        return decayed - lr * scale * direction, {"momentum_buffer": average}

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
