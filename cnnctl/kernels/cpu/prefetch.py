"""Software prefetching, which overlaps a convolution's memory traffic with its arithmetic.

The prologue and the epilogue wait for main memory, while the GEMM between them works in the cache. So the
GEMM prefetches what this block's epilogue and the next block's prologue will touch. It spreads the prefetches
evenly over its innermost loop, because a processor drops those that come in bursts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, indices, list_loads
from cnnctl.graph.maths import minimum
from cnnctl.graph.ops import Pair
from cnnctl.graph.tensor import Shape, Tensor, flat_offset
from cnnctl.kernels.cpu.strided_view import StridedView
from cnnctl.kernels.cpu.target import CACHE_LINE
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer
from cnnctl.kernels.sizes import ceil_div

MIN_PREFETCHED_BYTES = 2 << 20  # A smaller tensor is probably in some cache already.
MAX_STEPS_PER_ELEMENT = 8  # With more arithmetic than this, the wait for memory is too short to matter.


class PrefetchStream(NamedTuple):
    """Memory to prefetch from `start` on, at `rate` elements for each step of a microkernel's inner loop."""

    start: Pointer
    rate: int

    def prefetch(self, k: Kernel, first_step: Expr, steps: int) -> None:
        """Prefetch the cache lines that belong to `steps` steps, from `first_step` on."""
        line = CACHE_LINE // self.start.array.dtype.itemsize
        for offset in range(0, self.rate * steps, line):
            k.prefetch(self.start + first_step * self.rate + offset)


class Prefetcher:
    """Paces the prefetches of one pixel block, whose microkernels take about `total_steps` steps in all.

    When the microkernels have done some fraction of their steps, that fraction of each region has been
    fetched.
    """

    def __init__(self, args: Arguments, total_steps: int) -> None:
        self.args, self.k, self.total_steps = args, args.kernel, total_steps
        self.regions: list[StridedView] = []
        # The count lives in scratch memory, because the microkernels are separate functions.
        self.steps_done = self.k.array("shared", DType.int32, 1)
        self.k.store(self.steps_done, 0)

    def add_region(self, tensor: Tensor, origin: Sequence[Expr], extent: Shape, spacing: Pair) -> None:
        """Schedule a box of an NHWC tensor, if that pays. Its rows and columns are `spacing` apart."""
        _, height, width, channels = tensor.storage_shape
        strides = (height * width * channels, spacing[0] * width * channels, spacing[1] * channels, 1)
        start = self.args[tensor] + flat_offset(tensor.storage_shape, origin)
        region = StridedView(start, list(map(min, extent, tensor.shape)), strides)
        if tensor.nbytes >= MIN_PREFETCHED_BYTES and region.size * MAX_STEPS_PER_ELEMENT >= self.total_steps:
            self.regions.append(region)

    def advance(self, steps: int) -> list[PrefetchStream]:
        """Count the next `steps` steps as done, and return what they should prefetch from each region."""
        if not self.regions:
            return []
        done = self.k.load(self.steps_done)
        self.k.store(self.steps_done, done + steps)
        streams = []
        for region in self.regions:
            reached = minimum(done.to(DType.index) * region.size // self.total_steps, region.size - 1)
            streams.append(PrefetchStream(region.at(reached), ceil_div(region.size, self.total_steps)))
        return streams


def find_feature_maps(formulas: Sequence[Expr], shape: Shape) -> list[Tensor]:
    """Return the tensors of this shape that the formulas read, and wider ones whose first channels they read.

    Smaller ones, such as biases, are left out.
    """

    def is_feature_map(load: Expr) -> bool:
        is_wider = load.attr.shape[:-1] == shape[:-1] and load.args == indices(shape)
        return is_wider or load.attr.shape == shape

    return list(dict.fromkeys(load.attr for load in list_loads(formulas) if is_feature_map(load)))
