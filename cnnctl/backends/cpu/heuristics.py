"""Ranks the CPU's convolution algorithms and chooses their knobs from the shape alone, with no timing.

An untuned run uses these choices, and `cnnctl tune` starts from them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from cnnctl.graph.ops import Conv, Pair
from cnnctl.kernels.cpu.conv.axis import count_cells, make_axes
from cnnctl.kernels.cpu.conv.depthwise import count_row_cells
from cnnctl.kernels.cpu.conv.direct_bf16 import pair_terms
from cnnctl.kernels.cpu.conv.scratch_tile import FEW_CHANNELS
from cnnctl.kernels.cpu.conv.space_to_depth import can_fold
from cnnctl.kernels.cpu.conv.template import Knobs
from cnnctl.kernels.cpu.conv.winograd_matrices import count_products
from cnnctl.kernels.cpu.gemm import rank_panel_widths
from cnnctl.kernels.cpu.paired_gemm import count_pairs
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.sizes import balance_block_size, ceil_div

WINOGRAD_TILE_SIZES = {f"winograd_{size}x{size}": size for size in range(2, 7)}

MICRO_PANEL_BYTES = 32 << 10  # A micro-panel of packed filters should stay in the L1 cache.
BLOCK_BYTES = 256 << 10  # A block's scratch tiles should stay in the core's own L2 cache.
CACHED_FILTER_BYTES = 4 << 20  # Larger transformed filters have to come from main memory.
MAX_WINDOW_BYTES = 5 << 20  # This limits the transformed windows of a block that repacks its filters.
SMALL_FILTER_BYTES = 1 << 20  # Each processor with AVX-512 has an L2 cache of at least about this size.
WINOGRAD_GRADIENT_CELLS = 64
# These limit and describe the Winograd convolutions that stream their constant filters from memory.
MAX_STREAMED_TILES, MAX_STREAMED_BYTES, STREAMED_DEPTH = 50, 32 << 20, 128
STREAM_CYCLES = 9  # One core fetches a vector of filters in this time.
AMX_CELLS = 256
FUSED_WINOGRAD_CELLS = 32
MAX_FUSED_FILTER_BYTES = 160 << 10
MIN_FUSED_PIXELS = 2048

PAIRING_GAIN = 0.27  # The paired microkernel saves this share of the plain one's time.
NORMALIZATION_CYCLES = 4  # This is for each vector of an operand.
ROW_CYCLES = 12  # This is for summing across the lanes of a row.
MAX_PAIRED_DEPTH = 512
# With fewer channels, the GEMMs are too short to gain anything.
MIN_PAIRED_TAP_CHANNELS = 96
MIN_PAIRED_WINOGRAD_CHANNELS = 256

FMAS_PER_CYCLE = 2
TRANSFORM_CYCLES = 5  # This is the time that Winograd's transforms take for each vector that they move.
# These scale the time of the bare FMAs. The 0 puts `depthwise` first wherever it is supported.
OVERHEADS = {"depthwise": 0, "im2col": 1.3}
DIRECT_OVERHEAD = 1.05
# On AMD's cores `vdpbf16ps` is as fast as an FMA. On Intel's, its GEMMs are reported to take twice the time
# of float32 ones, although they have half as many instructions.
INTEL_DOT_SLOWDOWN = 4


@dataclass(frozen=True)
class WinogradTiling:
    """A pass is covered by `count` tiles of this `shape`, which each take `products` multiplications."""

    shape: Pair
    count: int
    products: int


def plan_winograd_tiling(conv: Conv, name: str) -> WinogradTiling:
    """Fit a Winograd algorithm's tile to a pass.

    The tile is never larger than the feature map. It has size 1 along an axis on which neighbouring windows
    do not overlap, because a larger one would save nothing there.
    """
    axes, size = make_axes(conv, use_space_to_batch=True), WINOGRAD_TILE_SIZES[name]
    sides = count_cells(conv, axes)[1:]
    rows, columns = (min(size, side) if axis.kernel > axis.stride else 1 for axis, side in zip(axes, sides))
    tile = (rows, columns)
    return WinogradTiling(tile, math.prod(count_cells(conv, axes, tile)), count_products(axes, tile))


def can_pair(conv: Conv, name: str) -> bool:
    """Whether the named algorithm can run this pass with the GEMM of `paired_gemm`."""
    g = conv.geometry
    direct = "1x1" if g.kernel == (1, 1) else "direct"  # Pinning `direct` for a 1x1 thus avoids pairing.
    has_template = name == direct or name in WINOGRAD_TILE_SIZES
    if is_worth_fusing(conv, name) and (g.kernel, g.stride) != ((1, 1), (1, 1)):
        return False  # A paired kernel for both backward passes exists only for 1x1 with stride 1.
    return has_template and g.groups == 1 and min(g.in_channels, g.out_channels) > FEW_CHANNELS


def is_worth_fusing(conv: Conv, name: str) -> bool:
    """Whether this pass is a data gradient whose kernel should also compute the filter gradient.

    That saves memory traffic, which matters if the feature maps are large and the filters small. The filters
    and their gradient must also fit in the cache together.
    """
    g = conv.geometry
    if conv.kind != "backward_data" or name not in ("depthwise", "direct", "1x1", *WINOGRAD_TILE_SIZES):
        return False
    has_small_filters = math.prod(g.filter_shape) * conv.dtype.itemsize <= MAX_FUSED_FILTER_BYTES
    return name == "depthwise" or (has_small_filters and math.prod(g.output_shape[:3]) >= MIN_FUSED_PIXELS)


class Heuristics:
    """The cost model and the default knobs for one convolution pass on one target."""

    def __init__(self, conv: Conv, target: Target) -> None:
        g, self.target = conv.geometry, target
        self.conv, self.axes, self.groups, self.taps = conv, make_axes(conv), g.groups, math.prod(g.kernel)
        self.lanes, self.itemsize = target.count_lanes(conv.dtype), conv.dtype.itemsize
        self.source_channels, self.result_channels = g.in_channels, g.out_channels
        if conv.kind == "backward_data":
            self.source_channels, self.result_channels = g.out_channels, g.in_channels
        self.cells = math.prod(count_cells(conv, self.axes))
        self.panel_widths = rank_panel_widths(target, self.result_channels // g.groups, conv.dtype)

    def estimate_cycles(self, name: str) -> float:
        """Estimate an algorithm's time on one core. The estimate only has to rank the algorithms."""
        if name == "amx":
            return math.inf  # Its speed has never been measured.
        if name == "direct_bf16":
            slowdown = 1 if self.target.is_amd else INTEL_DOT_SLOWDOWN
            return slowdown * self._pair_terms().estimate_plain_cycles("direct")
        if name in WINOGRAD_TILE_SIZES and can_fold(self.conv):
            return self._fold().estimate_plain_cycles(name)
        saved = self._estimate_pairing_gain(name) if self.should_pair(name) else 0
        return self.estimate_plain_cycles(name) - saved

    def estimate_plain_cycles(self, name: str) -> float:
        """Estimate an algorithm's time with the plain GEMM."""
        source_vectors = self.groups * ceil_div(self.source_channels // self.groups, self.lanes)
        result_vectors = self.groups * ceil_div(self.result_channels // self.groups, self.lanes)
        fmas = self.source_channels // self.groups * result_vectors  # These are for one cell and one tap.
        if name not in WINOGRAD_TILE_SIZES:
            return self.cells * self.taps * fmas / FMAS_PER_CYCLE * OVERHEADS.get(name, DIRECT_OVERHEAD)

        tiling = plan_winograd_tiling(self.conv, name)
        tile_cycles = fmas / FMAS_PER_CYCLE + TRANSFORM_CYCLES * (source_vectors + result_vectors)
        if self._streams_filters(tiling):
            return tiling.products * max(tiling.count * tile_cycles, STREAM_CYCLES * fmas)
        filter_cycles = TRANSFORM_CYCLES * fmas
        if self.conv.kind == "backward_filter":  # Each block transforms its sums back.
            filter_cycles *= ceil_div(tiling.count, WINOGRAD_GRADIENT_CELLS)
        filter_bytes = tiling.products * fmas * self.lanes * self.itemsize
        cache_penalty = math.pow(max(1, filter_bytes / CACHED_FILTER_BYTES), 0.08)
        return tiling.products * (tiling.count * tile_cycles + filter_cycles) * cache_penalty

    def should_pair(self, name: str) -> bool:
        """Whether an algorithm is expected to be faster with the GEMM of `paired_gemm`.

        A dense layer is never paired by default. It sums over few samples, so many of its gradients are
        exactly zero, and an optimizer such as Adam would magnify the rounding errors in their place.
        """
        is_possible = self.target.has_separate_adders and can_pair(self.conv, name)
        is_dense = self.conv.geometry.out_size == (1, 1)
        return is_possible and not is_dense and self._estimate_pairing_gain(name) > 0

    def _estimate_pairing_gain(self, name: str) -> float:
        """Estimate the cycles that pairing saves in the GEMMs, less those that normalising takes."""
        sources, results = self.source_channels, self.result_channels
        source_vectors, result_vectors = ceil_div(sources, self.lanes), ceil_div(results, self.lanes)
        cells, products, fmas = self.cells, self.taps, sources * result_vectors
        is_gradient = self.conv.kind == "backward_filter"
        if name in WINOGRAD_TILE_SIZES:
            tiling = plan_winograd_tiling(self.conv, name)
            if min(sources, results) < MIN_PAIRED_WINOGRAD_CHANNELS or self._streams_filters(tiling):
                return 0
            cells, products = tiling.count, tiling.products
        elif products > 1 and not is_gradient and sources < MIN_PAIRED_TAP_CHANNELS:
            return 0
        if not count_pairs(cells if is_gradient else sources):
            return 0
        if is_gradient:
            overhead = cells * NORMALIZATION_CYCLES * (source_vectors + result_vectors)
        else:
            overhead = cells * (NORMALIZATION_CYCLES * source_vectors + ROW_CYCLES + result_vectors)
            overhead += 0 if self.has_constant_filters else NORMALIZATION_CYCLES * fmas
        return products * (PAIRING_GAIN * cells * fmas / FMAS_PER_CYCLE - overhead)

    @property
    def has_constant_filters(self) -> bool:
        return bool(self.conv.operands[1].attr.root.constant)

    def choose_knobs(self, name: str, paired: bool | None = None) -> Knobs:
        """Choose the knobs of an algorithm, mainly so that the data it reuses stays in the caches."""
        paired = self.should_pair(name) if paired is None else paired
        if name in WINOGRAD_TILE_SIZES and can_fold(self.conv):
            return replace(self._fold().choose_knobs(name, paired=False), folded=1)
        if name in WINOGRAD_TILE_SIZES:
            return self._choose_winograd_knobs(name, paired)
        if paired:
            return self._choose_paired_knobs()
        if name == "direct_bf16":
            return self._pair_terms().choose_knobs("direct", paired=False)
        if name == "amx":
            return Knobs(AMX_CELLS)
        if name == "depthwise":
            return Knobs(cells=count_row_cells(self.conv))
        vectors = self.panel_widths[0]
        if self.conv.kind == "backward_filter":
            return Knobs(cells=256 if self.source_channels <= FEW_CHANNELS else 128, vectors=vectors)

        cells = max(100, min(self._count_fitting_cells(name) // 2, 512))
        depth = self.source_channels if name == "im2col" else self._choose_depth(vectors)
        # A single block uses each packed filter once, so it may as well pack them itself. Constant filters
        # are the exception, because their packing kernel runs only once for all steps.
        repack = self.cells <= cells and not self.has_constant_filters
        return Knobs(cells, vectors, depth, int(repack))

    def _choose_paired_knobs(self) -> Knobs:
        """Choose the knobs of a direct convolution with the paired GEMM.

        Each depth range is normalised and scaled back by itself, so it is long. Its micro-panel then comes
        from the L2 cache, and must be narrow.
        """
        if self.conv.kind == "backward_filter":
            return Knobs(cells=128, vectors=self.panel_widths[0], paired=1)
        filter_bytes = self.taps * self.source_channels * self.result_channels * self.itemsize
        cells = 60 if filter_bytes <= SMALL_FILTER_BYTES else 100
        if is_worth_fusing(self.conv, "1x1"):
            cells = 84  # The filter gradient's sums run over the cells.
        depth = balance_block_size(self.source_channels, MAX_PAIRED_DEPTH, self.lanes)
        repack = self.cells <= cells and not self.has_constant_filters
        return Knobs(cells, self.narrow_panel_width, depth, int(repack), paired=1)

    @property
    def narrow_panel_width(self) -> int:
        """The least panel width that leaves no single vector for the last panel, if there is one."""
        total = ceil_div(self.result_channels, self.lanes)
        return min(self.panel_widths, key=lambda width: (total % width == 1, width))

    def _fold(self) -> Heuristics:
        """Return the heuristics of the convolution that space-to-depth turns this one into."""
        return Heuristics(replace(self.conv, geometry=self.conv.geometry.apply_space_to_depth()), self.target)

    def _pair_terms(self) -> Heuristics:
        """Return the heuristics of the direct convolution with half as many terms that `direct_bf16` runs."""
        return Heuristics(pair_terms(self.conv)[0], self.target)

    def _count_fitting_cells(self, name: str) -> int:
        """Count the cells whose source and result pixels fit in the cache together."""
        rows, columns = self.axes
        source_pixels = self.taps if name == "im2col" else rows.step * columns.step
        elements = self.source_channels * source_pixels + self.result_channels * rows.phases * columns.phases
        return BLOCK_BYTES // (elements * self.itemsize)

    def _choose_depth(self, vectors: int) -> int:
        """Choose how many source channels a direct convolution's micro-panel holds."""
        bytes_per_channel = self.taps * vectors * self.lanes * self.itemsize
        limit = max(32, MICRO_PANEL_BYTES // bytes_per_channel)
        return balance_block_size(self.source_channels // self.groups, limit, self.lanes)

    def _streams_filters(self, tiling: WinogradTiling) -> bool:
        """Whether one block should read large filters that are already transformed, as for a single image.

        The GEMMs then prefetch the filters, so the slower of the two sets the time.
        """
        elements = tiling.products * self.source_channels // self.groups * self.result_channels
        has_right_size = CACHED_FILTER_BYTES < elements * self.itemsize <= MAX_STREAMED_BYTES
        is_trained = self.conv.kind == "forward" and self.has_constant_filters
        return is_trained and has_right_size and tiling.count <= MAX_STREAMED_TILES

    def _choose_winograd_knobs(self, name: str, paired: bool) -> Knobs:
        tiling, is_fused = plan_winograd_tiling(self.conv, name), is_worth_fusing(self.conv, name)
        vectors, (rows, columns) = self.panel_widths[0], tiling.shape
        if self.conv.kind == "backward_filter" and paired:
            return Knobs(144, self.narrow_panel_width, 48, 0, rows, columns, paired=1)
        if self.conv.kind == "backward_filter":
            return Knobs(WINOGRAD_GRADIENT_CELLS, vectors, 32, 0, rows, columns)

        sources, results = self.source_channels // self.groups, self.result_channels
        if self._streams_filters(tiling):
            depth = balance_block_size(sources, STREAMED_DEPTH, self.lanes)
            return Knobs(tiling.count, vectors, depth, 0, rows, columns, int(paired))
        bytes_per_channel = tiling.products * self.itemsize  # These are for one transformed tile.
        filter_bytes = bytes_per_channel * sources * results
        # Late layers have large filters and few tiles. Transforming the filters again for each of a few large
        # blocks is then cheaper than writing them to main memory and reading them back.
        repack = filter_bytes > CACHED_FILTER_BYTES and tiling.count <= 256
        if is_fused:
            cells = FUSED_WINOGRAD_CELLS
        elif repack:
            cells = min(tiling.count, 128, max(32, MAX_WINDOW_BYTES // (bytes_per_channel * sources)))
        else:
            # Filters that stay in the L2 cache cost little to read again, so a block can be smaller.
            is_cached = self.target.vector_bytes == 64 and filter_bytes <= SMALL_FILTER_BYTES
            cells = max(16 if is_cached else 32, BLOCK_BYTES // (bytes_per_channel * (sources + results)))
        depth = balance_block_size(sources, 128 if repack else 512, self.lanes)
        return Knobs(cells, vectors, depth, int(repack), rows, columns, int(paired))
