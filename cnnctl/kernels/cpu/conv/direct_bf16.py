"""Direct convolution in bfloat16, by `vdpbf16ps`, which does the work of two FMAs in the time of one.

The instruction multiplies two pairs of bfloat16 numbers, and adds both products to a float32 sum. A pair is
as large as a float32. So if the terms of a convolution's sum are grouped in pairs, what remains is a direct
convolution with half as many terms, whose tiles, packing and microkernel are those of float32:

    forward pass, data gradient    The sum runs over the source channels. Channel c is paired with c + half,
                                   so both halves are still loaded in whole vectors.
    filter gradient                The sum runs over the images and their pixels. Image 2n is paired with
                                   2n + 1, so the two numbers of a pair share their tap and their padding.

The pairs are made by the prologue. If the count is odd, the last term is paired with zero.
"""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from cnnctl.graph.expr import Expr, evaluate_at, indices, where
from cnnctl.graph.maths import minimum
from cnnctl.graph.ops import Conv, Map, Store
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.kernels.bfloat16 import dot_pairs, make_pair
from cnnctl.kernels.cpu.conv.direct import DirectConv, DirectFilterGradient
from cnnctl.kernels.cpu.conv.scratch_tile import CHANNEL_AXIS, ChannelRange, ScratchTile, TilePosition
from cnnctl.kernels.cpu.conv.template import Block, ConvTemplate, Knobs
from cnnctl.kernels.cpu.maps import build_map_specs
from cnnctl.kernels.cpu.prefetch import find_feature_maps
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.sizes import ceil_div, round_up
from cnnctl.kernels.spec import KernelSpec

IMAGE_AXIS = 0
FILTER_AXES = {"forward": 2, "backward_data": 3}  # The source channels lie along this axis of HWIO filters.


def pair_terms(conv: Conv, channel_multiple: int = 1) -> tuple[Conv, list[Map]]:
    """Return a pass with half as many terms, whose operands are pairs, and the maps to run before it.

    Pairs of channels are padded with zeros to a multiple of `channel_multiple`.
    """
    g, (a, b) = conv.geometry, conv.operands
    a_shape, b_shape, _ = g.shapes(conv.kind)
    if conv.kind == "backward_filter":
        half = ceil_div(g.batch, 2)
        operands = (_pair_along(a, a_shape, IMAGE_AXIS, half), _pair_along(b, b_shape, IMAGE_AXIS, half))
        return replace(conv, geometry=replace(g, batch=half), operands=operands), []

    half = round_up(ceil_div(a_shape[CHANNEL_AXIS], 2), channel_multiple)
    g = replace(g, in_channels=half) if conv.kind == "forward" else replace(g, out_channels=half)
    # The pairs of constant filters are made once, and so they can be packed once too.
    filters = Tensor(g.filter_shape, conv.dtype, conv.layer, constant=b.attr.root.constant)
    store = Store(filters, _pair_along(b, b_shape, FILTER_AXES[conv.kind], half))
    operands = (_pair_along(a, a_shape, CHANNEL_AXIS, half), filters.over(filters.shape))
    return replace(conv, geometry=g, operands=operands), [Map(filters.shape, (store,), conv.layer)]


def _pair_along(formula: Expr, shape: Shape, axis: int, half: int) -> Expr:
    """Turn a formula over `shape` into a formula of pairs, over a shape whose `axis` has the size `half`."""
    size = shape[axis]
    position = indices((*shape[:axis], half, *shape[axis + 1 :]))

    def evaluate(i: Expr) -> Expr:
        (value,) = evaluate_at([formula], [*position[:axis], minimum(i, size - 1), *position[axis + 1 :]])
        return where(i < size, value, 0)

    i = position[axis]
    first, second = (2 * i, 2 * i + 1) if axis == IMAGE_AXIS else (i, i + half)
    return make_pair(evaluate(first), evaluate(second))


class _Bfloat16Template(ConvTemplate):
    """`conv` is the pass over pairs. Its prologues read the tensors of the `unpaired` pass."""

    unpaired: Conv

    def start_block(
        self, args: Arguments, number: Expr, sources: ChannelRange, results: ChannelRange
    ) -> Block:
        block = super().start_block(args, number, sources, results)
        if self.has_next_block:
            _prefetch_operand(block, self.unpaired, 0, block.source, self.locate_source(number + 1))
            if self.conv.kind == "backward_filter":
                _prefetch_operand(block, self.unpaired, 1, block.result, self.locate_result(number + 1))
        return replace(block, gemm=replace(block.gemm, fma=dot_pairs))


class Bfloat16Conv(_Bfloat16Template, DirectConv):
    """Computes the forward pass or the data gradient."""

    channel_multiple: ClassVar[int] = 1

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        self.unpaired = conv
        paired, self.filter_maps = pair_terms(conv, self.channel_multiple)
        super().__init__(paired, target, threads, knobs)

    def build_specs(self) -> list[KernelSpec]:
        pairing = [spec for op in self.filter_maps for spec in build_map_specs(op, self.target)]
        return [*pairing, *super().build_specs()]


class Bfloat16FilterGradient(_Bfloat16Template, DirectFilterGradient):
    """Computes the filter gradient."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        self.unpaired = conv
        super().__init__(pair_terms(conv)[0], target, threads, knobs)


def _prefetch_operand(block: Block, conv: Conv, operand: int, tile: ScratchTile, at: TilePosition) -> None:
    """Schedule prefetches for what a tile of pairs will read from an operand of the unpaired `conv`."""
    shape = conv.geometry.shapes(conv.kind)[operand]
    (image, row, column), (images, rows, columns) = at.origin, tile.extent
    channels = tile.channels.length
    if conv.kind == "backward_filter":
        image, images = 2 * image, 2 * images
    else:
        channels = shape[CHANNEL_AXIS]
    origin = (image, row, column, tile.channels.start)
    for tensor in find_feature_maps([conv.operands[operand]], shape):
        block.gemm.prefetcher.add_region(tensor, origin, (images, rows, columns, channels), at.spacing)
