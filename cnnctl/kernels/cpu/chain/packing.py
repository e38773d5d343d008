"""Plans the GEMM of a dense convolution, and packs its filters for it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.ops import Geometry, Map, Store
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.kernels.cpu.conv.packing import PREFETCH_ROWS
from cnnctl.kernels.cpu.loops import loop_strips
from cnnctl.kernels.cpu.maps import build_map_specs
from cnnctl.kernels.cpu.paired_gemm import SPARE_ELEMENTS, count_pairs, invert_scale, normalize_columns
from cnnctl.kernels.cpu.strided_view import StridedView, view_rows
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer, resize_vector
from cnnctl.kernels.sizes import ceil_div
from cnnctl.kernels.spec import KernelSpec

MAX_SLICE_DEPTH = 384  # A slice of a panel, and the next one that is being prefetched, stay in the L2 cache.


@dataclass(frozen=True)
class GemmPlan:
    """The sizes of C[pixel, column] = A[pixel, depth] @ B[depth, column].

    The depth covers all taps and source channels. It is cut into equal slices, and padded with zeros to fit.
    """

    target: Target
    depth: int
    columns: int
    lanes: int
    vectors: int  # The microkernel's tile of C is this many vectors wide, which is a panel.
    rows: int  # It is this many pixels high.
    is_paired: bool  # Whether it uses the microkernel of `paired_gemm`.

    @property
    def panel_width(self) -> int:
        return self.vectors * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.panel_width)

    @property
    def slices(self) -> int:
        return ceil_div(self.depth, MAX_SLICE_DEPTH)

    @property
    def slice_depth(self) -> int:
        return ceil_div(self.depth, self.slices)

    @property
    def slice_rows(self) -> int:
        """The rows of a slice of B, with the spare ones."""
        return self.slice_depth + SPARE_ELEMENTS * self.is_paired

    @property
    def padded_depth(self) -> int:
        return self.slices * self.slice_depth

    def locate_spare(self, part: Expr) -> Expr:
        """Return the distance from a slice of a row of A to its spare elements, which follow the row."""
        return self.padded_depth + part * (SPARE_ELEMENTS - self.slice_depth)


@functools.cache
def plan_gemm(g: Geometry, target: Target, dtype: DType) -> GemmPlan:
    """Choose the microkernel. The choice fixes the order of the sums, so it ignores the number of pixels."""
    lanes, depth = target.count_lanes(dtype), math.prod(g.kernel) * g.in_channels
    total = ceil_div(g.out_channels, lanes)
    has_room = target.registers >= 32
    vectors = min(total, 3 if has_room and total not in (4, 8) else 2)
    rows = (7 if has_room else 6) * (2 if vectors == 1 else 1)
    # These are the cycles that pairing saves for each pixel, and those that normalising costs.
    saving, cost = count_pairs(depth) * total / 2, 20 + 4 * depth / lanes + total
    is_paired = target.has_separate_adders and saving > 1.5 * cost
    return GemmPlan(target, depth, g.out_channels, lanes, vectors, rows, is_paired)


class PackedWeights:
    """B in the order (panel, slice, row, panel width).

    For a paired GEMM, the source channels are equilibrated with `channel_scales`, as in `PackedFilters`.
    """

    def __init__(self, weight: Tensor, plan: GemmPlan, layer: str) -> None:
        self.weight, self.plan, dtype = weight, plan, weight.dtype.widened
        self.packed = Tensor((plan.panels, plan.slices, plan.slice_rows, plan.panel_width), dtype, layer)
        self.channel_scales, self.layer = Tensor((weight.shape[2],), dtype, layer), layer

    def equilibrate_sources(self, formula: Expr, shape: Shape) -> Expr:
        """Return the formula of the source that belongs with the packed filters."""
        return formula * self.channel_scales.over(shape) if self.plan.is_paired else formula

    def build_specs(self) -> list[KernelSpec]:
        tensors, specs = [self.weight, self.packed], []
        if self.plan.is_paired:
            shape, scales = self.weight.shape, self.channel_scales
            total = Store(scales.view((scales.size, 1)), abs(self.weight.over(shape)), "sum")
            specs = build_map_specs(Map(shape, (total,), self.layer), self.plan.target)
            tensors.append(scales)
        key = f"panels {self.plan} {self.weight.shape} {self.weight.dtype}"
        return [*specs, KernelSpec(key, lambda: self._trace(tensors), tensors, [self.packed])]

    def view_slice(self, args: Arguments, first_column: Expr, part: Expr) -> StridedView:
        plan = self.plan
        start = args[self.packed] + (first_column * plan.slices + part * plan.panel_width) * plan.slice_rows
        return view_rows(start, plan.slice_depth, plan.panel_width)

    def _trace(self, tensors: list[Tensor]) -> Kernel:
        """Generate the packing kernel, in which each chunk packs one panel."""
        plan, k = self.plan, Kernel(self.plan.panels)
        args, first = Arguments(k, tensors), k.group * plan.panel_width
        # The outer loop runs once. It picks the code for a full panel or for a narrower last one.
        for _, width in loop_strips(k, plan.columns, plan.panel_width, first, plan.panel_width):
            with k.loop(plan.slices) as part:
                rows = self.view_slice(args, first, part)
                with k.loop(plan.slice_depth) as row:
                    self._copy_row(args, part * plan.slice_depth + row, first, width, rows.at(row))
                if plan.is_paired:
                    normalize_columns(k, rows, width, plan.lanes)
        return k

    def _copy_row(self, args: Arguments, row: Expr, first_column: Expr, width: int, target: Pointer) -> None:
        """Copy part of one row of B, padded to whole vectors. A row beyond the depth is zero."""
        k, plan = args.kernel, self.plan
        source = args[self.weight] + row * plan.columns + first_column
        with k.when(row < plan.depth):
            factor: Value = 1
            if plan.is_paired:
                factor = invert_scale(k.load(args[self.channel_scales] + row % self.channel_scales.size))
            for c in range(0, width, plan.lanes):
                k.prefetch(source + PREFETCH_ROWS * plan.columns + c)
                values = k.load(source + c, min(plan.lanes, width - c))
                k.store(target + c, resize_vector(values, plan.lanes) * factor)
        with k.when(row >= plan.depth), k.loop(width, plan.lanes) as column:
            k.store(target + column, 0, plan.lanes)
