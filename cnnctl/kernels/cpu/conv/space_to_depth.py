"""Winograd convolution of a strided first layer, by space-to-depth.

An image has too few channels to fill a vector, or to pay for Winograd's transforms. With stride 2, each
square of 2x2 pixels can be *folded* into one pixel with four times the channels. A 7x7 filter on 3 channels
then becomes a 4x4 filter on 12 channels, with stride 1 and with zeros in the taps that were added.

The prologue folds the image as it fills the source tile. Small maps fold the filters and unfold the gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from cnnctl.graph.expr import Expr, indices
from cnnctl.graph.maths import minimum, where
from cnnctl.graph.ops import Conv, Geometry, Map, Pair, Store
from cnnctl.graph.tensor import Tensor, flat_offset, unravel
from cnnctl.kernels.cpu.conv.scratch_tile import FEW_CHANNELS, ScratchTile, TilePosition
from cnnctl.kernels.cpu.conv.template import ConvTemplate, Knobs
from cnnctl.kernels.cpu.conv.winograd import WinogradConv, WinogradFilterGradient
from cnnctl.kernels.cpu.loops import loop_nest
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.spec import KernelSpec


def can_fold(conv: Conv) -> bool:
    """Whether this pass slides a strided window over an image."""
    g = conv.geometry
    reads_image = conv.kind != "backward_data" and g.in_channels <= FEW_CHANNELS and g.groups == 1
    return reads_image and max(g.stride) > 1 and g.dilation == (1, 1)


class _FoldedTemplate(ConvTemplate):
    """`conv` has the folded geometry, but its first operand is still a formula over the unfolded image."""

    unfolded: Geometry

    def fill_source(self, args: Arguments, source: ScratchTile, position: TilePosition) -> None:
        g, (image, top, left) = self.unfolded, position.origin
        with loop_nest(source.k, g.stride) as phase:
            corner = [i * s + j - p for i, s, j, p in zip((top, left), g.stride, phase, g.padding)]
            part = source.slice_channels(flat_offset(g.stride, phase) * g.in_channels, g.in_channels)
            at = TilePosition([image, *corner], g.stride, position.space_to_batch)
            part.run_prologue(args, self.source_formula, g.input_shape, at)

    def cut_channels(self, splits_sources: bool = False, limit: float = math.inf) -> None:
        super().cut_channels(splits_sources=False, limit=limit)

    def build_main_spec(
        self, chunk_channels: Pair, reads: Sequence[Tensor], writes: Sequence[Tensor]
    ) -> KernelSpec:
        spec = super().build_main_spec(chunk_channels, reads, writes)
        return replace(spec, key=f"{spec.key}\n{self.unfolded}")


class FoldedWinogradConv(_FoldedTemplate, WinogradConv):
    """Computes the forward pass."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        self.unfolded, g, weight = conv.geometry, conv.geometry.apply_space_to_depth(), conv.operands[1].attr
        # Constant filters are folded once, and so they can be packed once too.
        folded = Tensor(g.filter_shape, conv.dtype, conv.layer, constant=weight.root.constant)
        self.folding = Map(folded.shape, (Store(folded, self._fold_filters(weight, g)),), conv.layer)
        operands = (conv.operands[0], folded.over(folded.shape))
        super().__init__(replace(conv, geometry=g, operands=operands), target, threads, knobs)

    def _fold_filters(self, weight: Tensor, folded: Geometry) -> Expr:
        g, (*taps, channel, output) = self.unfolded, indices(folded.filter_shape)
        *phase, channel = unravel(channel, (*g.stride, g.in_channels))
        i, j = (tap * stride + shift for tap, stride, shift in zip(taps, g.stride, phase))
        value = weight.at(minimum(i, g.kernel[0] - 1), minimum(j, g.kernel[1] - 1), channel, output)
        return where((i < g.kernel[0]) & (j < g.kernel[1]), value, 0)

    def build_specs(self) -> list[KernelSpec]:
        return [*self.build_final_specs([self.folding]), *super().build_specs()]


class FoldedWinogradFilterGradient(_FoldedTemplate, WinogradFilterGradient):
    """Computes the filter gradient."""

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        self.unfolded, g, (store,) = conv.geometry, conv.geometry.apply_space_to_depth(), conv.stores
        folded = Tensor(g.filter_shape, conv.dtype, conv.layer)
        epilogue = Map(folded.shape, (Store(folded, store.value),), conv.layer)
        super().__init__(replace(conv, geometry=g, epilogue=epilogue), target, threads, knobs)
        self.final_maps.append(conv.epilogue.with_stores([Store(store.target, self._unfold_filters(folded))]))

    def _unfold_filters(self, folded: Tensor) -> Expr:
        (rows, columns), (i, j, channel, output) = self.unfolded.stride, indices(self.unfolded.filter_shape)
        phase = i % rows * columns + j % columns
        return folded.at(i // rows, j // columns, phase * self.unfolded.in_channels + channel, output)
