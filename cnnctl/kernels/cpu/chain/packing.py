"""Plans the GEMM of a dense convolution, and packs its filters for it."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr
from cnnctl.graph.ops import Geometry
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.cpu.chain import inner_product
from cnnctl.kernels.cpu.chain.matrix import Matrix
from cnnctl.kernels.cpu.loops import loop_strips
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, resize_vector
from cnnctl.kernels.sizes import ceil_div, round_up
from cnnctl.kernels.spec import KernelSpec

MAX_SLICE_DEPTH = 384  # A slice of a panel, and the next one that is being prefetched, stay in the L2 cache.
PLAIN_STEPS = 2  # The microkernel's loop is unrolled this many times.
SCALES_PER_CHUNK = 32 * inner_product.STEPS
PREFETCH_ROWS = 16


@dataclass(frozen=True)
class GemmPlan:
    """The sizes of C[pixel, column] = A[pixel, depth] @ B[depth, column].

    The depth covers all taps and source channels. It is cut into equal slices, and padded with zeros to fit.
    """

    depth: int
    columns: int
    lanes: int
    vectors: int  # The microkernel's tile of C is this many vectors wide, which is a panel.
    rows: int  # It is this many pixels high.
    is_paired: bool  # Whether it uses Winograd's inner product.

    @property
    def panel_width(self) -> int:
        return self.vectors * self.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.panel_width)

    @property
    def steps(self) -> int:
        """The part of the depth that one iteration of the microkernel covers."""
        return inner_product.STEPS if self.is_paired else PLAIN_STEPS

    @property
    def slices(self) -> int:
        return ceil_div(self.depth, MAX_SLICE_DEPTH)

    @property
    def slice_depth(self) -> int:
        return round_up(ceil_div(self.depth, self.slices), self.steps)

    @property
    def padded_depth(self) -> int:
        return self.slices * self.slice_depth


@functools.cache
def plan_gemm(g: Geometry, target: Target, dtype: DType) -> GemmPlan:
    """Choose the microkernel. The choice fixes the order of the sums, so it ignores the number of pixels."""
    lanes, depth = target.count_lanes(dtype), math.prod(g.kernel) * g.in_channels
    total = ceil_div(g.out_channels, lanes)
    has_room = target.registers >= 32
    vectors = min(total, 3 if has_room and total not in (4, 8) else 2)
    rows = (7 if has_room else 6) * (2 if vectors == 1 else 1)
    # These are the cycles that pairing saves for each pixel, and those that equilibration costs.
    saving, cost = depth * total / 6, 20 + 4 * depth / lanes + total
    is_paired = target.has_separate_adders and saving > 1.5 * cost
    return GemmPlan(depth, g.out_channels, lanes, vectors, rows, is_paired)


class PackedWeights:
    """B in the order (panel, depth, panel width), with the constants of Winograd's inner product."""

    def __init__(self, weight: Tensor, plan: GemmPlan, layer: str) -> None:
        self.weight, self.plan, dtype = weight, plan, weight.dtype.widened
        self.packed = Tensor((plan.panels, plan.padded_depth, plan.panel_width), dtype, layer)
        self.scales = Tensor((2, round_up(plan.padded_depth, SCALES_PER_CHUNK)), dtype, layer)
        self.terms = Tensor((2, plan.panels * plan.panel_width), dtype, layer)
        self.tensors = [self.packed, self.scales, self.terms] if plan.is_paired else [self.packed]

    def build_specs(self) -> list[KernelSpec]:
        key = f"{self.plan} {self.weight.dtype}"
        writes = [tensor for tensor in self.tensors if tensor is not self.scales]
        panels = KernelSpec(f"panels {key}", self._trace_panels, [self.weight, *self.tensors], writes)
        scales = KernelSpec(f"scales {key}", self._trace_scales, [self.weight, self.scales], [self.scales])
        return [scales, panels] if self.plan.is_paired else [panels]

    def view_panel(self, args: Arguments, first_column: Expr) -> Matrix:
        return Matrix(args[self.packed] + first_column * self.plan.padded_depth, self.plan.panel_width)

    def view_scales(self, args: Arguments) -> Matrix:
        return Matrix(args[self.scales], self.scales.shape[1])

    def view_terms(self, args: Arguments) -> Matrix:
        return Matrix(args[self.terms], self.terms.shape[1])

    def _trace_scales(self) -> Kernel:
        plan, k = self.plan, Kernel(self.scales.shape[1] // SCALES_PER_CHUNK)
        args = Arguments(k, [self.weight, self.scales])
        b, scales = Matrix(args[self.weight], plan.columns), self.view_scales(args)
        with k.loop(SCALES_PER_CHUNK, inner_product.STEPS) as row:
            first = k.group * SCALES_PER_CHUNK + row
            inner_product.write_scales(k, b, (plan.depth, plan.columns), first, scales, plan.lanes)
        return k

    def _trace_panels(self) -> Kernel:
        """Generate the packing kernel, in which each chunk packs one panel."""
        plan, k = self.plan, Kernel(self.plan.panels)
        args, first = Arguments(k, [self.weight, *self.tensors]), k.group * plan.panel_width
        source, panel = Matrix(args[self.weight] + first, plan.columns), self.view_panel(args, first)
        # This loop runs once. It picks the code for a full panel or for a narrower last one.
        for _, width in loop_strips(k, plan.columns, plan.panel_width, first, plan.panel_width):
            self._copy_panel(k, source, panel, width)
            if plan.is_paired:
                with k.loop(width, plan.lanes) as c:
                    scales, terms = self.view_scales(args), self.view_terms(args).from_column(first + c)
                    b = panel.from_column(c)
                    inner_product.equilibrate_columns(k, b, plan.padded_depth, scales, terms, plan.lanes)
        return k

    def _copy_panel(self, k: Kernel, source: Matrix, panel: Matrix, width: int) -> None:
        plan = self.plan
        with k.loop(plan.depth) as row:
            for c in range(0, width, plan.lanes):
                k.prefetch(source.at(row + PREFETCH_ROWS, c))
                values = k.load(source.at(row, c), min(plan.lanes, width - c))
                k.store(panel.at(row, c), resize_vector(values, plan.lanes))
        with k.loop(plan.padded_depth, start=plan.depth) as row, k.loop(width, plan.lanes) as column:
            k.store(panel.at(row, column), 0, plan.lanes)
