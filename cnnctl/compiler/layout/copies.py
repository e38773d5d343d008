"""Writes the copies that bring one convolution's tensors into a layout, and its result back out of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cnnctl.backends.layout import ConvLayout
from cnnctl.graph.expr import Expr, indices
from cnnctl.graph.maths import minimum
from cnnctl.graph.ops import ROLES, Conv, Map, Pair, Store, conv_result
from cnnctl.graph.tensor import Tensor, flat_offset, load_or_zero, unravel


class ConvertedConv(NamedTuple):
    """A convolution with the copies that go before and after it. Each copy has one load and one store."""

    before: list[Map]
    conv: Conv
    after: list[Map]


def convert_conv(conv: Conv, layout: ConvLayout | None) -> ConvertedConv:
    """Put a copy in the place of each tensor that does not fit `layout`. Fused formulas stay as they are."""
    if layout is None:
        return ConvertedConv([], conv, [])
    operands, epilogue = list(conv.operands), conv.epilogue
    before, after = list[Map](), list[Map]()
    for slot in layout.find_misfits(conv):
        native, shape = conv.direct_tensors[slot], layout.list_shapes(conv)[slot]
        assert native
        converted = Tensor(shape, layout.dtype, conv.layer)
        index_map = _build_index_map(conv, layout, ROLES[conv.kind][slot])
        if slot < len(operands):
            before.append(_copy_in(native, converted, index_map, conv.layer))
            operands[slot] = converted.over(shape)
        else:
            after.append(_copy_out(native, converted, index_map, conv.layer))
            epilogue = Map(shape, (Store(converted, conv_result(conv.dtype)),), conv.layer)
    if conv.filter_gradient:
        more_before, filter_gradient, more_after = convert_conv(conv.filter_gradient, layout)
        conv, before, after = (
            replace(conv, filter_gradient=filter_gradient),
            before + more_before,
            after + more_after,
        )
    geometry, (a, b) = layout.transform(conv.geometry), operands
    conv = replace(
        conv, geometry=geometry, operands=(a, b), epilogue=epilogue, filter_order=layout.filter_order
    )
    return ConvertedConv(before, conv, after)


def only_appends_channels(copy: Map) -> bool:
    """Whether the copy keeps every element at its position, and adds channels of zeros behind them."""
    (source,), (target,) = copy.reads, copy.writes
    if source.dtype is not target.dtype or source.shape[:3] != target.shape[:3]:
        return False
    padding = _copy_in(source, target, _IndexMap(source.shape[3]), copy.layer)
    # A single channel does not count. Maps broadcast it, so they would not read the padded tensor alike.
    return 1 < source.shape[3] < target.shape[3] and copy.formulas == padding.formulas


@dataclass(frozen=True)
class _IndexMap:
    """Maps positions between the native layout of one tensor and its converted layout."""

    channels: int  # This is how many channels the native tensor has, or input channels if it is a filter.
    block: Pair = (1, 1)  # Space-to-depth turns so many pixels into one.
    padding: Pair = (0, 0)  # The converted tensor starts so many pixels before the native one.
    native_axes: str = "NHWC"  # In a filter, N is the output channel and C is the input channel.
    converted_axes: str = "NHWC"

    def to_native(self, position: Sequence[Expr]) -> tuple[Sequence[Expr], Expr]:
        """Return the native position, and whether the channel is a real one rather than an appended one."""
        n, y, x, c = _permute(position, self.converted_axes, "NHWC")
        real_channels = math.prod(self.block) * self.channels
        dy, dx, channel = unravel(minimum(c, real_channels - 1), (*self.block, self.channels))
        row = y * self.block[0] + dy - self.padding[0]
        column = x * self.block[1] + dx - self.padding[1]
        return _permute((n, row, column, channel), "NHWC", self.native_axes), c < real_channels

    def to_converted(self, position: Sequence[Expr]) -> Sequence[Expr]:
        n, y, x, c = _permute(position, self.native_axes, "NHWC")
        height, width = self.block
        y, x = y + self.padding[0], x + self.padding[1]
        channel = flat_offset((height, width, self.channels), (y % height, x % width, c))
        return _permute((n, y // height, x // width, channel), "NHWC", self.converted_axes)

    @property
    def transposes(self) -> bool:
        return self.native_axes != self.converted_axes


def _permute(position: Sequence[Expr], old_axes: str, new_axes: str) -> list[Expr]:
    return [position[old_axes.index(axis)] for axis in new_axes]


def _build_index_map(conv: Conv, layout: ConvLayout, role: str) -> _IndexMap:
    g = conv.geometry
    uses_space_to_depth = layout.transform(g).stride != g.stride
    block, padding = (g.stride, g.padding) if uses_space_to_depth else ((1, 1), (0, 0))
    if role == "w":
        converted_axes = "NHWC" if layout.filter_order == "OHWI" else "HWCN"
        return _IndexMap(g.in_channels // g.groups, block, native_axes="HWCN", converted_axes=converted_axes)
    return _IndexMap(g.in_channels, block, padding) if role == "x" else _IndexMap(g.out_channels)


def _copy_in(native: Tensor, converted: Tensor, index_map: _IndexMap, layer: str) -> Map:
    position, is_real = index_map.to_native(indices(converted.shape))
    store = Store(converted, load_or_zero(native, position, is_real))
    return Map(converted.shape, (store,), layer, transpose_at=1 if index_map.transposes else 0)


def _copy_out(native: Tensor, converted: Tensor, index_map: _IndexMap, layer: str) -> Map:
    position = index_map.to_converted(indices(native.shape))
    store = Store(native, load_or_zero(converted, position))
    return Map(native.shape, (store,), layer, transpose_at=3 if index_map.transposes else 0)
