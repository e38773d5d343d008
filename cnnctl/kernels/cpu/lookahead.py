"""Overlaps memory with arithmetic.

Staging and draining wait for memory, and a matrix product does not touch it. So the product prefetches what
the coming drain and the next staging will need. It does so inside its innermost loop, since a processor
drops prefetches that come in bursts.
"""

from __future__ import annotations

from collections.abc import Sequence

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, walk
from cnnctl.graph.maths import minimum
from cnnctl.graph.tensor import Shape, Tensor, flat_offset
from cnnctl.kernels.cpu.lattice import Lattice
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Pointer
from cnnctl.kernels.sizes import ceil_div

SMALLEST = 2 << 20  # bytes of a tensor; smaller ones are in some cache already
SPARSEST = 8  # steps per element; any sparser, and there is too little waiting to save


class Lookahead:
    """For one box, whose products take about `steps` steps along their depth."""

    def __init__(self, args: Arguments, steps: int) -> None:
        self.args, self.k, self.steps = args, args.kernel, steps
        self.regions: list[Lattice] = []
        self.progress = self.k.array("shared", DType.int32, 1)
        self.k.store(self.progress, 0)

    def want(self, tensors: Sequence[Tensor], origin: Sequence[Expr], extent: Shape, pitch: Shape) -> None:
        for tensor in tensors:
            _, height, width, channels = tensor.shape
            strides = (height * width * channels, pitch[0] * width * channels, pitch[1] * channels, 1)
            start = self.args[tensor] + flat_offset(tensor.shape, origin)
            region = Lattice(start, list(map(min, extent, tensor.shape)), strides)
            if tensor.nbytes >= SMALLEST and region.size * SPARSEST >= self.steps:
                self.regions.append(region)

    def advance(self, steps: int) -> list[tuple[Pointer, int]]:
        """For each region, where the next steps prefetch from and how many elements each of them takes."""
        if not self.regions:
            return []
        done = self.k.load(self.progress)
        self.k.store(self.progress, done + steps)
        reached = [minimum(done.to(DType.index) * r.size // self.steps, r.size - 1) for r in self.regions]
        return [(r.at(i), ceil_div(r.size, self.steps)) for r, i in zip(self.regions, reached)]


def streamed(formulas: Sequence[Expr], shape: Shape) -> list[Tensor]:
    """The feature maps that formulas read element for element."""
    loaded = dict.fromkeys(expr.attr for expr in walk(formulas) if expr.op == "load")
    return [tensor for tensor in loaded if tensor.shape == shape]
