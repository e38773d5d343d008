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
from typing import NamedTuple

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.maths import maximum, minimum
from cnnctl.graph.ops import Conv, Geometry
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

    The last may have reductions over whole images if it is the depthwise one.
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
        self.chain, self.target, self.lanes = chain, target, target.count_lanes(chain.dtype)
        self.blocking, self.last = chain.choose_blocking(target, threads), chain.convs[-1]
        self.weights = {
            conv: PackedWeights(
                conv.operands[1].attr, plan_gemm(conv.geometry, target, conv.dtype), conv.layer
            )
            for conv in (chain.dense, chain.pointwise)
            if conv
        }
        images, height, _, channels = self.last.shape
        self.partials, self.final_maps = split_reducing_stores(
            self.last.epilogue, (images, height, 1, channels)
        )

    def build_specs(self) -> list[KernelSpec]:
        """Return the kernels that pack the filters, the main kernel, and those that finish its reductions."""
        convs = self.chain.convs
        inner = {conv.writes[0] for conv in convs[:-1]}
        packed = {weights.weight for weights in self.weights.values()}
        reads = [t for conv in convs for t in conv.reads if t not in inner and t not in packed]
        reads += [tensor for weights in self.weights.values() for tensor in weights.tensors]
        writes = [self.partials.get(store, store.target) for store in self.last.stores]
        tensors = list(dict.fromkeys([*reads, *writes]))

        # The slots say which tensors the convolutions have in common, such as a residual.
        slots = [tensors.index(t) if t in tensors else None for conv in convs for t in conv.tensors]
        key = "\n".join(
            [f"chain {self.blocking.pixels} {self.blocking.channels} {slots}", *(c.signature for c in convs)]
        )
        packing = [spec for weights in self.weights.values() for spec in weights.build_specs()]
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
        last_gemm = pointwise and BlockGemm(args, self.weights[pointwise], pixels)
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
        gemm = BlockGemm(args, self.weights[conv], pixels)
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
