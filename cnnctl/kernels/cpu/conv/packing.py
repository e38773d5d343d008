"""Packing: copies the filters into the order in which the GEMM's microkernel reads its B operand.

The weights are stored as (taps, in / groups, out). They are packed as

    (groups, panels, depth ranges, matrices, depth, panel width)
                                   |------ a micro-panel -----|

so that the microkernel reads consecutive addresses. A direct convolution has one matrix for each tap.
Winograd's algorithm has one for each element of the transformed filter. A matrix's rows are source channels
and its columns are result channels, so the data gradient transposes the weights as it packs them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Tensor, flat_offset, unravel
from cnnctl.kernels.cpu.conv.feature_map_pass import FeatureMapPass
from cnnctl.kernels.cpu.conv.scratch_tile import pad_stride
from cnnctl.kernels.cpu.conv.template import Block
from cnnctl.kernels.cpu.conv.winograd_transforms import TileTransform
from cnnctl.kernels.cpu.gemm import Gemm
from cnnctl.kernels.cpu.loops import loop_strips
from cnnctl.kernels.cpu.maps import build_map_specs
from cnnctl.kernels.cpu.paired_gemm import (
    SPARE_ELEMENTS,
    invert_scale,
    multiply_paired,
    normalize_columns,
    normalize_rows,
)
from cnnctl.kernels.cpu.strided_view import StridedView, view_rows
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer, resize_vector
from cnnctl.kernels.sizes import ceil_div
from cnnctl.kernels.spec import KernelSpec
from cnnctl.kernels.vectors import transpose_vectors

MIN_PARALLEL_ELEMENTS = 1 << 14  # One thread packs smaller filters alone.
PREFETCH_ROWS = 16  # The copy prefetches this many rows ahead.


class MicroPanel(NamedTuple):
    """The packed filters at `start`, for `depth` source channels and `width` result channels of one group."""

    start: Pointer
    group: Expr
    first_source: Expr
    first_result: Expr
    depth: int
    width: int


class PackedFilters:
    """Packs the filters of one pass, and applies Winograd's filter `transform` to them if there is one.

    Usually a kernel of its own packs them all, once in each step. With the `repack` knob, the main kernel
    packs each micro-panel into scratch memory just before it is used, which saves a trip through main memory.

    A paired GEMM adds weights to activations, so it is accurate only if the source channels have similar
    magnitudes. But a network can make any channel a million times larger and its weights as much smaller, and
    still compute the same. So the product is *equilibrated*: each source channel's weights are divided by the
    sum of their magnitudes, and the channel is multiplied by that sum.
    """

    def __init__(self, template: FeatureMapPass, transform: TileTransform | None = None) -> None:
        self.template, self.transform, self.weight = template, transform, template.weight
        self.lanes, self.panel_width = template.lanes, template.panel_width
        self.taps = math.prod(template.conv.geometry.kernel)
        self.depth = min(template.knobs.depth, template.sources_per_group)
        self.is_paired = bool(template.knobs.paired)
        self.matrix_stride = (self.depth + SPARE_ELEMENTS * self.is_paired) * self.panel_width
        if transform:  # It touches all the matrices at once, so they must not share cache sets.
            self.matrix_stride = pad_stride(self.matrix_stride, template.dtype)
        self.micro_panel_size = self.matrix_stride * template.products_per_cell
        panels = ceil_div(template.results_per_group, self.panel_width)
        self.grid = (template.groups, panels, ceil_div(template.sources_per_group, self.depth))
        self.packed = Tensor((*self.grid, self.micro_panel_size), template.dtype, template.conv.layer)
        self.channel_scales = Tensor((template.source_channels,), template.dtype, template.conv.layer)

    def build_specs(self) -> list[KernelSpec]:
        """Return the kernels that run before the main one, which may do the packing itself."""
        specs = build_map_specs(self._sum_magnitudes(), self.template.target) if self.is_paired else []
        if self.template.knobs.repack:
            return specs
        weights = f"{self.template.conv.kind} {self.weight.shape} {self.weight.dtype}"
        layout = f"{self.grid} {self.panel_width} {self.depth} {self.is_paired}"
        key = f"pack {weights} {layout} {self._chunk_depth} {self.transform}"
        return [*specs, KernelSpec(key, self._trace, self._packing_tensors, [self.packed])]

    @property
    def _packing_tensors(self) -> list[Tensor]:
        return [self.weight, self.packed, *[self.channel_scales] * self.is_paired]

    def _sum_magnitudes(self) -> Map:
        """Return the map that computes `channel_scales`."""
        shape, scales = self.weight.shape, self.channel_scales
        target = scales.view((scales.size, 1)) if self.template.conv.kind == "forward" else scales
        return Map(shape, (Store(target, abs(self.weight.over(shape)), "sum"),), self.template.conv.layer)

    def equilibrate_sources(self, formula: Expr) -> Expr:
        """Return the formula of the source that belongs with the packed filters."""
        return formula * self.channel_scales.over(self.template.source_shape) if self.is_paired else formula

    def _equilibrate_weights(self, args: Arguments, weights: Expr, source: Expr, channels: int) -> Expr:
        """Scale a vector of the weights of one source channel, or of one channel in each lane."""
        if not self.is_paired:
            return weights
        return weights * invert_scale(args.kernel.load(args[self.channel_scales] + source, channels))

    def loop_micro_panels(self, block: Block, group: Expr, offset: Expr, width: int) -> Iterator[MicroPanel]:
        """Loop over the source channels for one of a chunk's panels, and yield each packed micro-panel."""
        k, start_channel, per_group = block.k, block.result.channels.start, self.template.results_per_group
        if self.template.groups > 1:
            group, first_result = start_channel // per_group + group, offset
        else:
            first_result = start_channel + offset
        for first_source, depth in loop_strips(k, self.template.sources_per_group, self.depth):
            if self.template.knobs.repack:
                start = k.array("shared", self.template.dtype, self.micro_panel_size)
            else:
                position = (group, first_result // self.panel_width, first_source // self.depth, 0)
                start = block.args.element(self.packed, position)
            panel = MicroPanel(start, group, first_source, first_result, depth, width)
            if self.template.knobs.repack:
                self._pack(block.args, panel, self._allocate_untransformed(k))
            yield panel

    def view_matrix(self, panel: MicroPanel, number: Value) -> StridedView:
        """Return the rows of one of a micro-panel's matrices."""
        return view_rows(panel.start + number * self.matrix_stride, panel.depth, self.panel_width)

    def count_spare_channels(self) -> int:
        """Count the elements after the source channels in a row of A, which a paired GEMM needs."""
        return SPARE_ELEMENTS * self.grid[2] * self.is_paired

    def normalize_sources(self, k: Kernel, rows: StridedView) -> None:
        """Normalise evenly spaced rows of source channels for a paired GEMM, one depth range at a time."""
        for first, depth in loop_strips(k, self.template.source_channels, self.depth):
            part = view_rows(rows.start + first, rows.size, rows.strides[0])
            normalize_rows(k, part, depth, self._locate_spare(first), self.lanes)

    def multiply(
        self,
        gemm: Gemm,
        a: StridedView,
        panel: MicroPanel,
        matrix: Value,
        c: StridedView,
        width: int,
        accumulate: Expr,
    ) -> None:
        """Multiply A, whose rows start at the micro-panel's first source channel, by one of its matrices."""
        b = self.view_matrix(panel, matrix)
        if self.is_paired:
            multiply_paired(gemm, a, b, c, width, 1, accumulate, self._locate_spare(panel.first_source))
        else:
            gemm.multiply(a, b, c, width, 1, accumulate)

    def _locate_spare(self, first_source: Expr) -> Expr:
        """Return the distance, in a row of A, from a depth range's first channel to its spare elements."""
        return self.template.source_channels - first_source + first_source // self.depth * SPARE_ELEMENTS

    @property
    def _chunk_depth(self) -> int:
        """The rows of a micro-panel that one chunk packs. A paired GEMM needs whole columns to normalise."""
        has_few_panels = math.prod(self.grid) < 2 * self.template.threads
        can_cut = not self.is_paired and self.depth % self.lanes == 0
        return self.lanes if has_few_panels and can_cut else self.depth

    def _trace(self) -> Kernel:
        """Generate the packing kernel. A single chunk packs small filters."""
        sources, results, rows = (
            self.template.sources_per_group,
            self.template.results_per_group,
            self._chunk_depth,
        )
        grid = (*self.grid[:2], ceil_div(sources, rows))
        count, is_parallel = math.prod(grid), self.packed.size >= MIN_PARALLEL_ELEMENTS
        k = Kernel(count if is_parallel else 1)
        args = Arguments(k, self._packing_tensors)
        untransformed = self._allocate_untransformed(k)
        with k.loop(1 if is_parallel else count) as i:
            group, column, row = unravel(k.group + i, grid)
            first_source, first_result = row * rows, column * self.panel_width
            position = (
                group,
                column,
                first_source // self.depth,
                first_source % self.depth * self.panel_width,
            )
            start = args.element(self.packed, position)
            # Each of these loops runs once. It picks the code for a full part or for a smaller last one.
            for _, width in loop_strips(k, results, self.panel_width, first_result, self.panel_width):
                for _, depth in loop_strips(k, sources, rows, first_source, rows):
                    panel = MicroPanel(start, group, first_source, first_result, depth, width)
                    self._pack(args, panel, untransformed)
        return k

    def _allocate_untransformed(self, k: Kernel) -> Pointer | None:
        """Allocate the scratch memory in which a micro-panel waits for its transform, if there is one."""
        if self.transform is None:
            return None
        return k.array("shared", self.template.dtype, self.taps * self.matrix_stride)

    def _pack(self, args: Arguments, panel: MicroPanel, untransformed: Pointer | None) -> None:
        """Fill a micro-panel from the weights."""
        k = args.kernel
        self._copy_taps(args, panel, untransformed or panel.start)
        if self.transform and untransformed:
            with k.routine(), k.loop(panel.depth) as d, k.loop(panel.width, self.lanes) as c:
                offset = d * self.panel_width + c
                source = self.transform.view_input(untransformed + offset, self.matrix_stride)
                target = self.transform.view_output(panel.start + offset, self.matrix_stride)
                self.transform.apply(k, source, target, self.lanes)
        if self.is_paired:
            with k.loop(self.template.products_per_cell) as i:
                normalize_columns(k, self.view_matrix(panel, i), panel.width, self.lanes)

    def _copy_taps(self, args: Arguments, panel: MicroPanel, target: Pointer) -> None:
        """Copy a micro-panel's weights to `target`, as one matrix for each tap."""
        k, (_, _, inputs, outputs) = args.kernel, self.weight.shape
        if self.template.conv.kind == "backward_data":
            copy, first_input, first_output = self._transpose_matrix, panel.first_result, panel.first_source
        else:
            copy, first_input, first_output = self._copy_matrix, panel.first_source, panel.first_result
        column = panel.group * (outputs // self.template.groups) + first_output
        with k.routine(), k.loop(self.taps) as tap:
            source = args[self.weight] + flat_offset((self.taps, inputs, outputs), (tap, first_input, column))
            copy(args, source, target + tap * self.matrix_stride, panel)

    def _copy_matrix(self, args: Arguments, source: Pointer, target: Pointer, panel: MicroPanel) -> None:
        """Copy one tap's weights row by row, and pad each row to whole vectors."""
        k, stride = args.kernel, self.weight.shape[3]
        with k.loop(panel.depth) as d:
            k.prefetch(source + (d + PREFETCH_ROWS) * stride)
            for c in range(0, panel.width, self.lanes):
                value = k.load(source + d * stride + c, min(self.lanes, panel.width - c))
                value = self._equilibrate_weights(args, value, panel.first_source + d, 1)
                k.store(target + d * self.panel_width + c, resize_vector(value, self.lanes))

    def _transpose_matrix(self, args: Arguments, source: Pointer, target: Pointer, panel: MicroPanel) -> None:
        """Transpose one tap's weights in registers, in squares whose side is one vector."""
        k, stride, side = args.kernel, self.weight.shape[3], self.lanes
        for c, height in loop_strips(k, panel.width, side):
            for d, length in loop_strips(k, panel.depth, side):
                rows = [k.load(source + (c + i) * stride + d, length) for i in range(height)]
                rows = [self._equilibrate_weights(args, row, panel.first_source + d, length) for row in rows]
                rows += rows[-1:] * (side - height)  # A square at the edge is filled up with any values.
                columns = transpose_vectors([resize_vector(row, side) for row in rows])
                for j in range(length):
                    k.store(target + (d + j) * self.panel_width + c, columns[j])
