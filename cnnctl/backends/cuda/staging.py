"""How cuDNN wants a convolution's tensors, and the copies that make them so.

Filters are (out, height, width, in / groups), in the feature maps' type. Tensor cores want channels in
multiples of eight, which would be mostly zeros for an image. So a strided convolution over few channels
takes each stride by stride block of pixels as one pixel of many channels ("space to depth").
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cnnctl.backends.base import Padding, Staged
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import NEVER, Expr, indices, where
from cnnctl.graph.maths import clamp, minimum
from cnnctl.graph.ops import Conv, Geometry, Map, Pair, Pass, Store, conv_result
from cnnctl.graph.tensor import Tensor, flat_offset, unravel
from cnnctl.kernels.c import HALVES
from cnnctl.kernels.gpu.transposing import Transposition
from cnnctl.kernels.sizes import ceil_div, round_up

CUDNN = "cudnn_"  # begins the names of its algorithms
ALIGNMENT = 16  # bytes, of every pointer that cuDNN gets
CHANNELS = 8  # at a time
ROLES = {"forward": "xwy", "backward_data": "ywx", "backward_filter": "xyw"}  # of the operands and result


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on."""

    kind: Pass
    geometry: Geometry
    dtype: DType

    @classmethod
    def of(cls, conv: Conv) -> Problem:
        g, dtype = conv.geometry, conv.operands[0].attr.dtype
        if dtype in HALVES and g.groups == 1:
            options = [g, _blocked(g)] if g.in_channels < CHANNELS and g.dilation == (1, 1) else [g]
            g = min(map(_padded, options), key=lambda option: option.flops)
        return cls(conv.kind, g, dtype)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the two operands and the result."""
        g = self.geometry
        shapes = {"x": g.input_shape, "w": (g.out_channels, *g.filter_shape[:3]), "y": g.output_shape}
        return [shapes[role] for role in ROLES[self.kind]]


def _padded(g: Geometry) -> Geometry:
    return replace(
        g, in_channels=round_up(g.in_channels, CHANNELS), out_channels=round_up(g.out_channels, CHANNELS)
    )


def _blocked(g: Geometry) -> Geometry:
    """The same outputs, at a stride of one, from blocks that include the padding."""
    height, width = map(ceil_div, g.kernel, g.stride)
    size = (g.out_size[0] + height - 1, g.out_size[1] + width - 1)
    return Geometry(g.batch, size, g.in_channels * math.prod(g.stride), g.out_channels, (height, width))


class Ready(Conv):
    """A convolution whose tensors are as cuDNN wants them."""


@dataclass(frozen=True)
class _Layout:
    """Positions of one tensor as we keep it, and as cuDNN takes it. A filter is like a stack of images."""

    channels: int
    block: Pair = (1, 1)
    margin: Pair = (0, 0)

    def ours(self, n: Expr, y: Expr, x: Expr, c: Expr) -> tuple[Sequence[Expr], Expr]:
        """Also whether there is such a channel."""
        depth = math.prod(self.block) * self.channels
        *inside, channel = unravel(minimum(c, depth - 1), (*self.block, self.channels))
        y, x = (at * size + i - m for at, size, i, m in zip((y, x), self.block, inside, self.margin))
        return (n, y, x, channel), c < depth

    def theirs(self, n: Expr, y: Expr, x: Expr, c: Expr) -> Sequence[Expr]:
        (height, width), y, x = self.block, y + self.margin[0], x + self.margin[1]
        return (
            n,
            y // height,
            x // width,
            flat_offset((height, width, self.channels), (y % height, x % width, c)),
        )


def staged(conv: Conv) -> Staged:
    g, problem = conv.geometry, Problem.of(conv)
    block, margin = (g.stride, g.padding) if problem.geometry.stride != g.stride else ((1, 1), (0, 0))
    layouts = {
        "x": _Layout(g.in_channels, block, margin),
        "w": _Layout(g.in_channels // g.groups, block),
        "y": _Layout(g.out_channels),
    }
    ours, theirs = [*(operand.attr for operand in conv.operands), *conv.writes], []
    before, after = list[Map](), list[Map]()
    for slot, (tensor, role, shape) in enumerate(zip(ours, ROLES[conv.kind], problem.shapes)):
        fits = (tensor.shape, tensor.dtype, tensor.byte_offset % ALIGNMENT) == (shape, problem.dtype, 0)
        theirs.append(tensor if fits and role != "w" else Tensor(shape, problem.dtype, conv.layer))
        if theirs[-1] is not tensor:
            copy, copies = (_copy_in, before) if slot < 2 else (_copy_out, after)
            copies.append(copy(tensor, theirs[-1], layouts[role], role == "w", conv.layer))
    a, b, out = theirs
    result = Map(out.shape, (Store(out, conv_result(conv.dtype)),), conv.layer)
    call = Ready(conv.kind, problem.geometry, (a.over(a.shape), b.over(b.shape)), result, conv.layer)
    return Staged(before, call, after)


def _copy_in(ours: Tensor, theirs: Tensor, layout: _Layout, is_filter: bool, layer: str) -> Map:
    (n, *rest), exists = layout.ours(*indices(theirs.shape))
    stores = (Store(theirs, _or_zero(ours, (*rest, n) if is_filter else (n, *rest), exists)),)
    if is_filter:
        return Transposition(theirs.shape, stores, layer, 1)
    pads = layout.block == (1, 1) and 1 < ours.shape[3] < theirs.shape[3]
    return (Padding if pads else Map)(theirs.shape, stores, layer)


def _copy_out(ours: Tensor, theirs: Tensor, layout: _Layout, is_filter: bool, layer: str) -> Map:
    at = indices(ours.shape)
    position = layout.theirs(*((at[3], *at[:3]) if is_filter else at))
    stores = (Store(ours, _or_zero(theirs, position, ~NEVER)),)
    return Transposition(ours.shape, stores, layer, 3) if is_filter else Map(ours.shape, stores, layer)


def _or_zero(source: Tensor, position: Sequence[Expr], exists: Expr) -> Expr:
    for i, size in zip(position, source.shape):
        exists &= (i >= 0) & (i < size)
    return where(exists, source.at(*(clamp(i, 0, size - 1) for i, size in zip(position, source.shape))), 0)
