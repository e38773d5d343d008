"""The base class of all CPU convolutions. It chooses the pixel blocks and sets up their scratch tiles."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from cnnctl.graph.expr import Expr
from cnnctl.graph.ops import Conv, Map, Pair
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.cpu.conv.axis import count_cells, make_axes
from cnnctl.kernels.cpu.conv.blocking import choose_pixel_blocks
from cnnctl.kernels.cpu.conv.chunking import ChunkChannels, Chunking
from cnnctl.kernels.cpu.conv.scratch_tile import ChannelRange, ScratchTile, TilePosition
from cnnctl.kernels.cpu.gemm import Gemm, count_tile_rows
from cnnctl.kernels.cpu.loops import Strips, loop_strips
from cnnctl.kernels.cpu.maps import build_map_specs
from cnnctl.kernels.cpu.paired_gemm import count_paired_tile_rows
from cnnctl.kernels.cpu.prefetch import Prefetcher, find_feature_maps
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.sizes import ceil_div
from cnnctl.kernels.spec import KernelSpec

MAX_PARTITIONS = 64
# Costs are counted in flops: the arithmetic that a core could have done in the same time.
MIN_PARTITION_COST = 1 << 20
MIN_DIVIDED_COST = 4 << 20  # The channels of a cheaper pass are not divided among threads.
COPY_COST = 25  # This is for moving one element between a tensor and a scratch tile.
RUN_COST = 3000  # This is for starting on a contiguous run of pixels.


@dataclass(frozen=True)
class Knobs:
    """The tunable parameters of a kernel. Checkpoints and `cnnctl tune` record them under these names.

    The knobs and the shape fix the order of every sum. The number of threads has no effect on it.
    """

    cells: int  # A pixel block has at most this many cells.
    vectors: int = 1  # A panel is this many vectors wide.
    depth: int = 0  # The GEMM takes this many source channels at a time.
    repack: int = 0  # If this is 1, each block packs the filters itself. That pays if there are few blocks.
    rows: int = 1  # This and `columns` give the size of a Winograd tile.
    columns: int = 1
    paired: int = 0  # If this is 1, the GEMM is that of `paired_gemm`, which needs fewer multiplications.
    folded: int = 0  # If this is 1, a strided first layer runs as `space_to_depth` describes.


@dataclass(frozen=True)
class Block:
    """What an algorithm needs to compute one pixel block. The prologue has already filled the source tile."""

    k: Kernel
    args: Arguments
    source: ScratchTile
    result: ScratchTile
    gemm: Gemm


class ConvTemplate(ABC):
    """Generates the kernels of one convolution pass, for one target and one choice of knobs."""

    uses_space_to_batch: ClassVar[bool] = False
    min_vectors: ClassVar[int] = 1  # Panels may be narrowed to this width, to give more threads work.
    # The subclass of each pass chooses how the work is divided into chunks.
    partitions: int
    sources_per_chunk: int
    results_per_chunk: int
    groups_per_chunk: int = 1

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        self.conv, self.target, self.threads, self.knobs = conv, target, threads, knobs
        self.dtype, self.lanes = conv.dtype, target.count_lanes(conv.dtype)
        self.panel_width = knobs.vectors * self.lanes

        self.source_shape, second_operand, output = conv.geometry.shapes(conv.kind)
        self.result_shape = second_operand if conv.kind == "backward_filter" else output
        self.source_channels, self.result_channels = self.source_shape[3], self.result_shape[3]
        self.groups = conv.geometry.groups
        self.sources_per_group = self.source_channels // self.groups
        self.results_per_group = self.result_channels // self.groups

        self.axes = rows, columns = make_axes(conv, self.uses_space_to_batch)
        self.space_to_batch: Pair = (rows.space_to_batch, columns.space_to_batch)
        self.winograd_tile: Pair = (knobs.rows, knobs.columns)
        # These are the distances, in rows and columns of each scratch tile, from one cell to the next.
        self.source_steps: Pair = (knobs.rows * rows.step, knobs.columns * columns.step)
        self.result_steps: Pair = (knobs.rows * rows.phases, knobs.columns * columns.phases)
        self._plan_blocks()

    def _plan_blocks(self) -> None:
        """Estimate the cost of the pass, and from it choose the pixel blocks and limit the partitions."""
        cells = count_cells(self.conv, self.axes, self.winograd_tile)
        flops = 2 * self.products_per_cell * self.sources_per_group * self.result_channels
        cell_cost = flops + 2 * COPY_COST * math.prod(self.result_steps) * self.result_channels
        pixel_cost = COPY_COST * self.source_channels
        run_cost = RUN_COST * (self.source_steps[0] + self.result_steps[0])  # A cell spans this many rows.
        costs = (pixel_cost / cell_cost, run_cost / cell_cost)
        self.blocks = choose_pixel_blocks(cells, self.knobs.cells, self.axes, self.winograd_tile, *costs)
        self.cost = (cell_cost + pixel_cost * math.prod(self.source_steps)) * math.prod(cells)
        self.max_partitions = min(MAX_PARTITIONS, ceil_div(self.cost, MIN_PARTITION_COST))

    @property
    def products_per_cell(self) -> int:
        """The multiplications that one cell needs for each pair of a source channel and a result channel."""
        return math.prod(self.conv.geometry.kernel)

    @property
    def source_formula(self) -> Expr:
        """The formula that the prologue evaluates."""
        return self.conv.operands[0]

    @property
    def has_next_block(self) -> bool:
        """Whether a partition may have several blocks, so that one block can prefetch the next."""
        return self.blocks.count > self.partitions

    @abstractmethod
    def build_specs(self) -> list[KernelSpec]:
        """Return all kernels of the pass, in the order in which they run."""

    @abstractmethod
    def trace(self, tensors: Sequence[Tensor]) -> Kernel:
        """Generate the main kernel, whose arguments are `tensors`."""

    def build_main_spec(
        self, chunk_channels: Pair, reads: Sequence[Tensor], writes: Sequence[Tensor]
    ) -> KernelSpec:
        """Describe the main kernel. A chunk's source and result channel counts go into its cache key."""
        key = f"{type(self).__name__} {self.knobs} {chunk_channels}\n{self.conv.signature}"
        tensors = list(dict.fromkeys([*reads, *writes]))
        return KernelSpec(key, lambda: self.trace(tensors), tensors, writes)

    def build_final_specs(self, final_maps: Sequence[Map]) -> list[KernelSpec]:
        """Return the kernels of the maps that combine the partitions' partial results."""
        return [spec for op in final_maps for spec in build_map_specs(op, self.target)]

    def cut_channels(self, splits_sources: bool = False, limit: float = math.inf) -> None:
        """Choose the channels of a chunk, as `Chunking` describes. That may make the panels narrower."""
        # With few pixels, as in a classifier's last layer, reading the filters takes longest.
        cost = self.cost + COPY_COST * math.prod(self.conv.geometry.filter_shape)
        threads = self.threads if cost >= MIN_DIVIDED_COST else 1
        chunking = Chunking(self.partitions, threads, self.lanes)
        sources, results, vectors = self.sources_per_group, self.results_per_group, self.knobs.vectors
        if self.groups == 1:
            whole = ChunkChannels(sources, results, vectors)
            sources, results, vectors = chunking.choose_channels(
                whole, self.min_vectors, splits_sources, limit
            )
        elif sources > 1:
            self.groups_per_chunk = chunking.choose_groups(self.groups, sources, results)
        else:
            self.groups_per_chunk = self.groups
        self.sources_per_chunk = self.groups_per_chunk * sources
        self.results_per_chunk = self.groups_per_chunk * results
        self.knobs, self.panel_width = replace(self.knobs, vectors=vectors), vectors * self.lanes

    def loop_panels(self, block: Block) -> Iterator[tuple[Expr, Expr, int]]:
        """Loop over a chunk's panels. Yield each one's group in the chunk, offset in it, and width."""
        with block.k.loop(self.groups_per_chunk) as group:
            for offset, width in self.loop_group_panels(block):
                yield group, offset, width

    def loop_group_panels(self, block: Block) -> Strips:
        """Loop over a chunk's panels in one group. With several groups, a chunk has whole groups."""
        if self.groups == 1:
            return block.result.channels.loop_strips(block.k, self.panel_width)
        return loop_strips(block.k, self.results_per_group, self.panel_width)

    def locate_source(self, number: Expr) -> TilePosition:
        """Return where the source tile of the block with this number lies in the source feature map."""
        (image, row, column), (rows, columns) = self.blocks.locate(number), self.axes
        top = row * self.source_steps[0] * rows.spacing + rows.window_start
        left = column * self.source_steps[1] * columns.spacing + columns.window_start
        return TilePosition([image, top, left], (rows.spacing, columns.spacing), self.space_to_batch)

    def locate_result(self, number: Expr) -> TilePosition:
        """Return where the result tile of the block with this number lies in the result feature map."""
        image, row, column = self.blocks.locate(number)
        top = row * (self.result_steps[0] * self.space_to_batch[0])
        left = column * (self.result_steps[1] * self.space_to_batch[1])
        return TilePosition([image, top, left], self.space_to_batch, self.space_to_batch)

    def start_block(
        self, args: Arguments, number: Expr, sources: ChannelRange, results: ChannelRange
    ) -> Block:
        """Allocate a block's scratch tiles, fill its source tile, and plan to prefetch the next source."""
        k, formula = args.kernel, self.source_formula
        source, result = self._allocate_tiles(k, sources, results)
        self.fill_source(args, source, self.locate_source(number))
        prefetcher = Prefetcher(args, self.count_gemm_steps(sources.length))
        if self.has_next_block:
            tensors = find_feature_maps([formula], self.source_shape)
            source.prefetch(prefetcher, tensors, self.locate_source(number + 1))
        gemm = Gemm(k, self.target, self.dtype, self.knobs.vectors, prefetcher)
        return Block(k, args, source, result, gemm)

    def fill_source(self, args: Arguments, source: ScratchTile, position: TilePosition) -> None:
        source.run_prologue(args, self.source_formula, self.source_shape, position)

    def _allocate_tiles(
        self, k: Kernel, sources: ChannelRange, results: ChannelRange
    ) -> tuple[ScratchTile, ScratchTile]:
        images, rows, columns = self.blocks.extent
        height = self.axes[0].count_window_pixels(rows * self.winograd_tile[0])
        width = self.axes[1].count_window_pixels(columns * self.winograd_tile[1])
        source_spare, result_spare = self.count_spare_room()
        source = ScratchTile(k, (images, height, width), sources, self.dtype, self.lanes, source_spare)
        result_extent = (images, rows * self.result_steps[0], columns * self.result_steps[1])
        return source, ScratchTile(k, result_extent, results, self.dtype, self.lanes, result_spare)

    def count_spare_room(self) -> tuple[Pair, Pair]:
        """Return the spare pixels and channels that `compute` needs in the source and the result tile."""
        return (0, 0), (0, 0)

    def count_gemm_steps(self, source_channels: int) -> int:
        """Estimate how many rank-1 updates the microkernels make for one block."""
        panels = ceil_div(self.results_per_chunk // self.groups_per_chunk, self.panel_width)
        count_rows = count_paired_tile_rows if self.knobs.paired else count_tile_rows
        rows = count_rows(self.target, self.knobs.vectors)
        return ceil_div(self.blocks.cells * self.products_per_cell * source_channels * panels, rows)
