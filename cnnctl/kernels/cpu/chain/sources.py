"""Runs the prologue of a chain's first convolution, which brings a block's pixels into scratch memory."""

from __future__ import annotations

import itertools

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.ops import Conv
from cnnctl.graph.tensor import Shape, unravel
from cnnctl.kernels.cpu.chain.matrix import Matrix, Pixels
from cnnctl.kernels.cpu.conv.scratch_tile import CHANNEL_AXIS, ChannelRange, ScratchTile, TilePosition
from cnnctl.kernels.cpu.loops import loop_nest, loop_segments
from cnnctl.kernels.cpu.prefetch import find_feature_maps
from cnnctl.kernels.formulas import Arguments


def gather_panel(
    args: Arguments, conv: Conv, pixels: Pixels, first_channel: Expr, width: int, target: Matrix, lanes: int
) -> None:
    """Fill `target` with `width` channels of some pixels of the source, and prefetch the next ones."""
    k = args.kernel
    with k.routine(), k.loop(pixels.length) as i:
        pixel = unravel(pixels.first + i, conv.geometry.input_shape[:3])
        for c in range(0, width, lanes):
            for tensor in find_feature_maps(conv.operands[:1], conv.geometry.input_shape):
                k.prefetch(args.element(tensor, [*pixel, first_channel + c]) + width)
            position, valid = [*pixel, first_channel + c], min(lanes, width - c)
            (value,) = args.evaluate(conv.operands[:1], position, lanes=valid, width=lanes)
            k.store(target.at(i, c), value, lanes)


def gather_pixels(args: Arguments, conv: Conv, pixels: Pixels, target: Matrix, lanes: int) -> None:
    """Fill `target` with the source of a 1x1 convolution, for some pixels of its result."""
    k, g, formulas = args.kernel, conv.geometry, conv.operands[:1]
    with k.routine(), k.loop(pixels.length) as i:
        n, y, x = unravel(pixels.first + i, g.output_shape[:3])
        for c, valid in loop_segments(k, formulas, CHANNEL_AXIS, g.in_channels, lanes):
            position = [n, y * g.stride[0], x * g.stride[1], c]
            (value,) = args.evaluate(formulas, position, lanes=valid, width=lanes)
            k.store(target.at(i, c), value, lanes)


def gather_windows(args: Arguments, conv: Conv, pixels: Pixels, target: Matrix, lanes: int) -> None:
    """Fill each row of `target` with one window, as im2col does, for whole rows of one image of the result.

    The prologue goes into a tile first, so that it is evaluated only once for each pixel.
    """
    k, g = args.kernel, conv.geometry
    width = g.out_size[1]
    n, top, _ = unravel(pixels.first, g.output_shape[:3])
    axes = zip((pixels.limit // width, width), g.stride, g.kernel, g.dilation)
    extent = [(cells - 1) * stride + (taps - 1) * dilation + 1 for cells, stride, taps, dilation in axes]
    channels = ChannelRange(g.in_channels, as_index(0), g.in_channels)
    tile = ScratchTile(k, (1, *extent), channels, conv.dtype, lanes)
    origin = [n, top * g.stride[0] - g.padding[0], as_index(-g.padding[1])]
    tile.run_prologue(args, conv.operands[0], g.input_shape, TilePosition(origin, (1, 1), (1, 1)))

    # Each run of contiguous elements is copied in whole vectors, and the next run overwrites the excess.
    merges_row = tile.pixel_stride == g.in_channels and g.dilation[1] == 1
    runs: Shape = (g.kernel[0], 1) if merges_row else g.kernel
    length = g.in_channels * g.kernel[1] // runs[1]
    with k.routine(), loop_nest(k, (pixels.length // width, width)) as (y, x):
        for run, (i, j) in enumerate(itertools.product(*map(range, runs))):
            source = tile.at(0, y * g.stride[0] + i * g.dilation[0], x * g.stride[1] + j * g.dilation[1])
            with k.loop(length, lanes) as c:
                k.store(target.at(y * width + x, run * length + c), k.load(source + c, lanes))
