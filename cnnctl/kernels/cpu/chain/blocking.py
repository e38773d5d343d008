"""Cuts a chain's work into chunks, by a cost model. No choice here changes the order of a sum."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry
from cnnctl.kernels.cpu.chain.packing import GemmPlan, plan_gemm
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.sizes import balance_block_size, ceil_div, round_up

MAX_BLOCK_PIXELS = 256  # This is for blocks that need not be whole rows.
MAX_BAND_ROWS = 64
CACHE_BYTES = 512 << 10  # A chunk's scratch memory should leave half of the L2 cache to filters and tensors.
DEPTHWISE_PANEL_VECTORS = 3  # This applies if no dense convolution sets the panel's width.

# These costs are in cycles.
LAUNCH_CYCLES, CHUNK_CYCLES = 3000, 400
EPILOGUE_CYCLES = 4  # This and the next two are for one vector.
NEAR_CYCLES = 4  # A vector is moved to or from a tensor, and the same thread has its neighbours in time.
FAR_CYCLES = 14  # Threads divide the channels, so most vectors travel from one core to another.
PAIRED_SPEED_UP = 1.4
FILTER_BYTES_PER_CYCLE = 32  # Prefetching hides most, but not all, of the time for filters beyond the cache.
MEMORY_BYTES_PER_CYCLE = 5  # One core cannot stream them faster than this.


class ChainShape(NamedTuple):
    """The geometries of a chain's convolutions, of which at least one of the first two exists."""

    dense: Geometry | None
    depthwise: Geometry | None
    pointwise: Geometry | None

    @property
    def middle(self) -> Geometry:
        """The last convolution that is computed panel by panel. Chunks divide its result."""
        geometry = self.depthwise or self.dense
        assert geometry is not None
        return geometry

    @property
    def needs_bands(self) -> bool:
        """Whether a block must be a band, which is some whole rows of one image."""
        return self.dense is None or self.depthwise is not None or self.dense.kernel != (1, 1)


@dataclass(frozen=True)
class Blocking:
    """A chunk computes `channels` channels of a block of `pixels` pixels, in panels of `panel_width`.

    Blocks do not cross a multiple of `span` pixels. A depthwise convolution reads up to `source_pixels`.
    """

    pixels: int
    span: int
    source_pixels: int
    channels: int
    panel_width: int
    cycles: float  # This is the estimated time of the launch.
    scratch_bytes: int  # This is an estimate too.


@functools.cache
def choose_blocking(shape: ChainShape, target: Target, dtype: DType, threads: int) -> Blocking:
    """Return the quickest way to divide a chain among so many threads."""
    model, g = _CostModel(shape, target, dtype, threads), shape.middle
    height, width = g.out_size
    if shape.needs_bands:
        sizes = {balance_block_size(height, rows) * width for rows in range(1, MAX_BAND_ROWS + 1)}
    else:
        limits = range(4 * model.tile_rows, MAX_BLOCK_PIXELS, model.tile_rows)
        sizes = {balance_block_size(model.span, limit, model.tile_rows) for limit in limits}
    # A 1x1 convolution at the end needs all channels of its pixels.
    splits = range(1, 2 if shape.pointwise else threads + 1)
    ranges = {
        balance_block_size(g.out_channels, ceil_div(g.out_channels, n), model.panel_width) for n in splits
    }
    candidates = (model.estimate(pixels, channels) for pixels in sorted(sizes) for channels in sorted(ranges))
    return min(candidates, key=lambda blocking: blocking.cycles)


class _CostModel:
    def __init__(self, shape: ChainShape, target: Target, dtype: DType, threads: int) -> None:
        self.shape, self.threads, self.itemsize = shape, threads, dtype.itemsize
        self.lanes = target.count_lanes(dtype)
        self.dense, self.pointwise = (
            g and plan_gemm(g, target, dtype) for g in (shape.dense, shape.pointwise)
        )
        self.panel_width = self.dense.panel_width if self.dense else DEPTHWISE_PANEL_VECTORS * self.lanes
        self.tile_rows = self.dense.rows if self.dense else 1
        self.total = math.prod(shape.middle.output_shape[:3])
        self.span = math.prod(shape.middle.out_size) if shape.needs_bands else self.total

    def estimate(self, pixels: int, channels: int) -> Blocking:
        """Estimate the time of a launch whose chunks have so many pixels and channels."""
        shape, vectors = self.shape, ceil_div(channels, self.lanes)
        splits = ceil_div(shape.middle.out_channels, channels)
        sources = _count_source_pixels(shape.depthwise, pixels) if shape.depthwise else pixels
        moved = sources * (shape.dense.in_channels if shape.dense else channels)
        moved += pixels * (self.pointwise.columns if self.pointwise else channels)
        cycles = CHUNK_CYCLES + moved / self.lanes * (FAR_CYCLES if splits > 1 else NEAR_CYCLES)
        scratch = filters = 0
        if shape.depthwise:
            cycles += pixels * vectors * (math.prod(shape.depthwise.kernel) / 2 + EPILOGUE_CYCLES)
            scratch += sources * self.panel_width
        last_columns = self.pointwise.columns if self.pointwise else 0
        for plan, rows, columns in (self.dense, sources, channels), (self.pointwise, pixels, last_columns):
            if plan:
                cycles += _estimate_gemm(plan, rows, columns)
                scratch += rows * round_up(plan.depth + 1, self.lanes)
                filters += plan.depth * columns

        scratch_bytes, filter_bytes = scratch * self.itemsize, filters * self.itemsize
        cycles *= 1 + 0.1 * math.log2(max(1, scratch_bytes / CACHE_BYTES))
        if filter_bytes > CACHE_BYTES / 2:
            cycles = max(
                cycles + filter_bytes / FILTER_BYTES_PER_CYCLE, filter_bytes / MEMORY_BYTES_PER_CYCLE
            )
        chunks = self.total // self.span * ceil_div(self.span, pixels) * splits
        # Threads differ in speed, so the last chunk keeps the others waiting for a part of its time.
        cycles = LAUNCH_CYCLES + (ceil_div(chunks, self.threads) + 0.05) * cycles
        return Blocking(pixels, self.span, sources, channels, self.panel_width, cycles, scratch_bytes)


def _estimate_gemm(plan: GemmPlan, rows: int, columns: int) -> float:
    per_vector = plan.depth / 2 / (PAIRED_SPEED_UP if plan.is_paired else 1) + EPILOGUE_CYCLES
    preparation = plan.depth / plan.lanes * (6 if plan.is_paired else 2)
    return round_up(rows, plan.rows) * ceil_div(columns, plan.lanes) * per_vector + rows * preparation


def _count_source_pixels(g: Geometry, pixels: int) -> int:
    """Count the most pixels that a band of this size reads. The first and last bands read fewer."""
    rows, reach = pixels // g.out_size[1], (g.kernel[0] - 1) * g.dilation[0]
    tops = range(-g.padding[0], g.out_size[0] * g.stride[0] - g.padding[0], rows * g.stride[0])
    height = (rows - 1) * g.stride[0] + reach + 1
    return max(min(top + height, g.size[0]) - max(top, 0) for top in tops) * g.size[1]
