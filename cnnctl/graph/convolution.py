"""Convolutions, differentiable."""

from __future__ import annotations

from cnnctl.graph.builder import Graph
from cnnctl.graph.ops import Conv, Geometry, Pass
from cnnctl.graph.tensor import Tensor


def convolve(graph: Graph, x: Tensor, weight: Tensor, geometry: Geometry, transposed: bool = False) -> Tensor:
    """Filters are (height, width, in / groups, out). Transposed, `x` has the geometry's output shape."""
    there: Pass = "backward_data" if transposed else "forward"
    back: Pass = "forward" if transposed else "backward_data"

    def run(kind: Pass, a: Tensor, b: Tensor, like: Tensor) -> Tensor:
        out = graph.tensor(geometry.shapes(kind)[2], like.dtype)
        graph.ops.append(Conv.plain(kind, geometry, a, b, out, graph.layer))
        return out

    def backward(dy: Tensor) -> list[Tensor]:
        # The filters go first, so that their gradient's operands die before the data pass's are read.
        dw = run("backward_filter", *((dy, x) if transposed else (x, dy)), like=weight)
        return [run(back, dy, weight, like=x), dw]

    y = run(there, x, weight, like=x)
    graph.differentiate_as([x, weight], [y], backward)
    return y
