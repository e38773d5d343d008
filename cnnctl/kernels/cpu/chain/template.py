"""The outer loops of a chain's kernel.

for each chunk (a block of pixels, and a range of channels), in parallel:
    gather the dense convolution's source
    for each panel of channels:
        run the dense convolution, on all pixels that the depthwise one reads
        run the depthwise convolution
    for each panel of the 1x1 convolution's channels: run it
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.maths import maximum, minimum
from cnnctl.graph.ops import Conv, Geometry, Map, Store
from cnnctl.graph.tensor import Tensor, unravel
from cnnctl.kernels.cpu.chain.blocking import Blocking, ChainShape, choose_blocking
from cnnctl.kernels.cpu.chain.depthwise import convolve_rows
from cnnctl.kernels.cpu.chain.epilogue import Epilogue
from cnnctl.kernels.cpu.chain.gemm import BlockGemm
from cnnctl.kernels.cpu.chain.matrix import Matrix, Pixels
from cnnctl.kernels.cpu.chain.packing import PackedWeights, plan_gemm
from cnnctl.kernels.cpu.chain.sources import gather_panel, gather_pixels, gather_windows
from cnnctl.kernels.cpu.loops import loop_strips
from cnnctl.kernels.cpu.maps import build_map_specs
from cnnctl.kernels.cpu.prefetch import PrefetchStream, find_feature_maps
from cnnctl.kernels.cpu.stores import split_reducing_stores
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.sizes import ceil_div
from cnnctl.kernels.spec import KernelSpec


class Chain(NamedTuple):
    """Forward convolutions, of which each reads the result of the one before. Only the last stores anything.

    The last may have reductions, for each channel or for each channel of each image.
    """

    dense: Conv | None = None
    depthwise: Conv | None = None
    pointwise: Conv | None = None

    @property
    def convs(self) -> list[Conv]:
        return [conv for conv in self if conv]

    @property
    def dtype(self) -> DType:
        return self.convs[0].dtype

    def choose_blocking(self, target: Target, threads: int) -> Blocking:
        shape = ChainShape(*(conv.geometry if conv else None for conv in self))
        return choose_blocking(shape, target, self.dtype, threads)


class ChainTemplate:
    """Generates the kernels of one chain."""

    def __init__(self, chain: Chain, target: Target, threads: int) -> None:
        self.target, self.lanes = target, target.count_lanes(chain.dtype)
        self.blocking = chain.choose_blocking(target, threads)
        self.first_weights, self.last_weights = map(self._pack, (chain.dense, chain.pointwise))
        convs, self.partials = self._equilibrate(chain.convs), dict[Store, Tensor]()
        if chain.depthwise and not chain.pointwise:
            images, height, _, channels = convs[-1].shape
            partial_shape = (images, height, 1, channels)
            self.partials, self.final_maps = split_reducing_stores(convs[-1].epilogue, partial_shape)
        else:
            convs[-1], self.final_maps = _unfuse_reductions(convs[-1])
        self.chain = Chain(*(convs.pop(0) if conv else None for conv in chain))

    def _pack(self, conv: Conv | None) -> PackedWeights | None:
        if conv is None:
            return None
        return PackedWeights(
            conv.operands[1].attr, plan_gemm(conv.geometry, self.target, conv.dtype), conv.layer
        )

    def _equilibrate(self, convs: list[Conv]) -> list[Conv]:
        """Scale the source channels of each GEMM, in the prologue or the epilogue that computes them."""
        if self.first_weights:
            source, weight = convs[0].operands
            source = self.first_weights.equilibrate_sources(source, convs[0].geometry.input_shape)
            convs[0] = replace(convs[0], operands=(source, weight))
        if self.last_weights:
            (store,) = convs[-2].stores
            value = self.last_weights.equilibrate_sources(store.value, convs[-2].shape)
            convs[-2] = convs[-2].with_stores([replace(store, value=value)])
        return convs

    def build_specs(self) -> list[KernelSpec]:
        """Return the kernels that pack the filters, the main kernel, and those that finish its reductions."""
        convs = self.chain.convs
        inner = {conv.writes[0] for conv in convs[:-1]}
        all_weights = [weights for weights in (self.first_weights, self.last_weights) if weights]
        packed = {weights.weight for weights in all_weights}
        reads = [t for conv in convs for t in conv.reads if t not in inner and t not in packed]
        reads += [weights.packed for weights in all_weights]
        writes = [self.partials.get(store, store.target) for store in convs[-1].stores]
        tensors = list(dict.fromkeys([*reads, *writes]))

        # The slots say which tensors the convolutions have in common, such as a residual.
        slots = [tensors.index(t) if t in tensors else None for conv in convs for t in conv.tensors]
        key = "\n".join(
            [f"chain {self.blocking.pixels} {self.blocking.channels} {slots}", *(c.signature for c in convs)]
        )
        packing = [spec for weights in all_weights for spec in weights.build_specs()]
        final = [spec for op in self.final_maps for spec in build_map_specs(op, self.target)]
        return [*packing, KernelSpec(key, lambda: self._trace(tensors), tensors, writes), *final]

    def _trace(self, tensors: Sequence[Tensor]) -> Kernel:
        (dense, depthwise, pointwise), blocking = self.chain, self.blocking
        middle = depthwise or self.chain.convs[0]
        channels, spans = middle.shape[3], math.prod(middle.shape[:3]) // blocking.span
        grid = (spans, ceil_div(blocking.span, blocking.pixels), ceil_div(channels, blocking.channels))
        k = Kernel(math.prod(grid))
        args, (span, block, split) = Arguments(k, tensors), unravel(k.group, grid)
        start, first_channel = block * blocking.pixels, split * blocking.channels
        length = minimum(blocking.span - start, blocking.pixels)
        pixels = Pixels(span * blocking.span + start, length, blocking.pixels)
        sources = self._locate_sources(depthwise.geometry, span, start, length) if depthwise else pixels

        first_gemm = dense and self._start_gemm(args, dense, sources)
        last_gemm = self.last_weights and BlockGemm(args, self.last_weights, pixels)
        tile = depthwise and Matrix.allocate(k, self.chain.dtype, sources.limit, blocking.panel_width)
        for offset, width in loop_strips(k, channels, blocking.panel_width, first_channel, blocking.channels):
            c = first_channel + offset
            result = last_gemm.a.from_column(c) if last_gemm else None
            if dense and first_gemm:
                epilogue = Epilogue(args, dense.epilogue, self.lanes, sources.first, c, width, tile or result)
                first_gemm.multiply_panel(epilogue, self._list_upcoming(args, dense, sources, offset))
            if depthwise and tile:
                if not dense:
                    gather_panel(args, depthwise, sources, c, width, tile, self.lanes)
                epilogue = Epilogue(
                    args, depthwise.epilogue, self.lanes, pixels.first, c, width, result, self.partials
                )
                convolve_rows(depthwise, tile, sources, pixels, epilogue, strip=self.target.registers // 2)
        if pointwise and last_gemm:
            last_gemm.prepare()
            for c, width in loop_strips(k, last_gemm.plan.columns, last_gemm.plan.panel_width):
                last_gemm.multiply_panel(
                    Epilogue(args, pointwise.epilogue, self.lanes, pixels.first, c, width)
                )
        return k

    def _locate_sources(self, g: Geometry, image: Expr, start: Expr, length: Expr) -> Pixels:
        """Return the rows that the depthwise convolution reads for a band of its result."""
        (height, width), result_width = g.size, g.out_size[1]
        top = start // result_width * g.stride[0] - g.padding[0]
        bottom = top + (length // result_width - 1) * g.stride[0] + (g.kernel[0] - 1) * g.dilation[0] + 1
        top, bottom = maximum(top, as_index(0)), minimum(bottom, height)
        return Pixels((image * height + top) * width, (bottom - top) * width, self.blocking.source_pixels)

    def _start_gemm(self, args: Arguments, conv: Conv, pixels: Pixels) -> BlockGemm:
        assert self.first_weights is not None
        gemm = BlockGemm(args, self.first_weights, pixels)
        gather = gather_pixels if conv.geometry.kernel == (1, 1) else gather_windows
        gather(args, conv, pixels, gemm.a, self.lanes)
        gemm.prepare()
        return gemm

    def _list_upcoming(
        self, args: Arguments, conv: Conv, pixels: Pixels, offset: Expr
    ) -> list[PrefetchStream]:
        """Return the share of the next block's source that the panel at `offset` should prefetch."""
        g, blocking = conv.geometry, self.blocking
        if (g.kernel, g.stride) != ((1, 1), (1, 1)) or blocking.channels < g.out_channels:
            return []
        streams, panels = [], ceil_div(g.out_channels, blocking.panel_width)
        for tensor in find_feature_maps(conv.operands[:1], g.input_shape):
            pitch = tensor.storage_shape[3]
            share = ceil_div(pixels.limit * pitch, panels)
            start = (pixels.first + pixels.length) * pitch + offset // blocking.panel_width * share
            streams.append(PrefetchStream(args[tensor] + start, share))
        return streams


def _unfuse_reductions(conv: Conv) -> tuple[Conv, list[Map]]:
    """Store what the epilogue would reduce, and return the map that reduces it.

    A GEMM's blocks depend on the number of threads, so they must not set the order of a sum.
    """
    stores, reductions = [], []
    for store in conv.stores:
        if store.reduce:
            terms = Tensor(conv.shape, store.value.dtype, conv.layer)
            reductions.append(replace(store, value=terms.over(conv.shape)))
            store = Store(terms, store.value)
        stores.append(store)
    return conv.with_stores(stores), [Map(conv.shape, tuple(reductions), conv.layer)] if reductions else []
