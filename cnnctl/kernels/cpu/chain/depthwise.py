"""The depthwise convolution of a chain. It skips the taps that fall outside the image, instead of padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from cnnctl.graph.expr import Expr, const
from cnnctl.graph.maths import minimum
from cnnctl.graph.ops import Conv, Geometry
from cnnctl.graph.tensor import unravel
from cnnctl.kernels.cpu.chain.epilogue import Epilogue
from cnnctl.kernels.cpu.chain.matrix import Matrix, Pixels
from cnnctl.kernels.cpu.loops import loop_strips
from cnnctl.kernels.language import Kernel, Pointer, Variable, resize_vector
from cnnctl.kernels.sizes import balance_block_size, ceil_div

# These are the pixels of a source row that a strip reads, counted from its first window's position.
# Each comes with the pairs (tap, result pixel) that need it.
Uses = dict[int, list[tuple[int, int]]]


def convolve_rows(
    conv: Conv, source: Matrix, held: Pixels, pixels: Pixels, epilogue: Epilogue, strip: int
) -> None:
    """Compute the epilogue's channels of some rows of one image, `strip` pixels at a time.

    `source` has those channels of the `held` pixels, which are all the rows that the windows cover.
    """
    k, g, lanes = epilogue.args.kernel, conv.geometry, epilogue.lanes
    (height, source_width), width = g.size, g.out_size[1]
    top, source_top = unravel(pixels.first, g.output_shape[:3])[1], unravel(held.first, g.input_shape[:3])[1]
    weights = Matrix(epilogue.args[conv.operands[1].attr] + epilogue.first_channel, g.in_channels)
    sums = Matrix.allocate(k, conv.dtype, width, source.stride)
    all_taps = math.prod(g.kernel)
    taps_per_row = ceil_div(all_taps, pixels.limit // width)
    with k.loop(pixels.length // width) as y:
        # The next panel's taps lie far apart, so the processor would not prefetch them.
        with k.loop(minimum((y + 1) * taps_per_row, all_taps), start=y * taps_per_row) as upcoming:
            for offset in range(0, epilogue.width, lanes):
                k.prefetch(weights.at(upcoming, epilogue.width + offset))
        with k.routine():
            for c, valid in loop_strips(k, epilogue.width, lanes):
                for x, count, uses in _loop_strips(k, g, balance_block_size(width, strip)):
                    totals = [k.variable(const(0, conv.dtype), lanes) for _ in range(count)]
                    with k.loop(g.kernel[0]) as tap:
                        row = (top + y) * g.stride[0] + tap * g.dilation[0] - g.padding[0]
                        with k.when((row >= 0) & (row < height)):
                            taps = [
                                k.load(weights.at(tap * g.kernel[1] + j, c), valid)
                                for j in range(g.kernel[1])
                            ]
                            start = source.at((row - source_top) * source_width + x * g.stride[1], c)
                            _add_row(k, totals, start, source.stride, taps, uses)
                    for i, total in enumerate(totals):
                        k.store(sums.at(x + i, c), k.get(total))
        epilogue.run(y * width, width, lambda i, c: k.load(sums.at(i, c), lanes))


def _add_row(
    k: Kernel, totals: list[Variable], start: Pointer, stride: int, taps: list[Expr], uses: Uses
) -> None:
    """Convolve one row of pixels with one row of taps. Each pixel is loaded once for all its sums."""
    lanes = totals[0].lanes
    for x in sorted(uses):
        pixel = k.load(start + x * stride, lanes)
        for tap, i in uses[x]:
            k.set(totals[i], pixel * resize_vector(taps[tap], lanes) + k.get(totals[i]))


def _loop_strips(k: Kernel, g: Geometry, strip: int) -> Iterator[tuple[Expr, int, Uses]]:
    """Loop over a row of the result, and yield each strip's start, its length, and the pixels that it reads.

    The strips in the middle share one loop. Those at the edges have code of their own.
    """

    def describe(first: int) -> tuple[int, Uses]:
        count, uses = min(strip, g.out_size[1] - first), Uses()
        for i, tap in itertools.product(range(count), range(g.kernel[1])):
            x = i * g.stride[1] + tap * g.dilation[1] - g.padding[1]
            if 0 <= first * g.stride[1] + x < g.size[1]:
                uses.setdefault(x, []).append((tap, i))
        return count, uses

    for (count, uses), group in itertools.groupby(range(0, g.out_size[1], strip), describe):
        starts = list(group)
        with k.loop(starts[-1] + 1, strip, starts[0]) as x:
            yield x, count, uses
