"""Direct convolution in bfloat16 on AMX's tile registers. Its operands are the pairs of `direct_bf16`.

A tile is always 16 pairs deep, so each sum is padded with zeros to a multiple of that. The tile registers
also fix the width of a panel, so the knobs `vectors` and `depth` have no effect.
"""

from __future__ import annotations

import math
import sys
from dataclasses import replace

from cnnctl.graph.expr import Expr, const, where
from cnnctl.graph.maths import minimum
from cnnctl.graph.ops import Conv, Pair
from cnnctl.graph.tensor import unravel
from cnnctl.kernels.cpu.amx import SIDE, TILES_PER_SIDE, TileMicrokernel, TileRegisters
from cnnctl.kernels.cpu.conv.direct_bf16 import Bfloat16Conv, Bfloat16FilterGradient
from cnnctl.kernels.cpu.conv.template import Block, Knobs
from cnnctl.kernels.cpu.loops import loop_nest, loop_strips
from cnnctl.kernels.cpu.strided_view import StridedView
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.language import Kernel, Pointer, resize_vector
from cnnctl.kernels.sizes import balance_block_size, ceil_div, round_up
from cnnctl.kernels.vectors import store_accumulators, transpose_vectors

PANEL_WIDTH = TILES_PER_SIDE * SIDE


class AmxConv(Bfloat16Conv):
    """Computes the forward pass or the data gradient. One micro-panel holds all the source channels.

    The rows of a tile must be evenly spaced. So they are cut from one *run* of cells, which is usually a row
    of the block. If they do not divide it, the last tile overlaps the one before, and repeats its results.
    """

    channel_multiple = SIDE
    min_vectors = TILES_PER_SIDE

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        super().__init__(conv, target, threads, replace(knobs, vectors=TILES_PER_SIDE, depth=sys.maxsize))

    def compute(self, block: Block) -> None:
        k, source, result, (rows, columns) = block.k, block.source, block.result, self.axes
        windows = source.view_cells(source.start, self.blocks.extent, self.source_steps)
        targets = result.view_cells(result.start, self.blocks.extent, self.result_steps)
        run = min(windows.shape[-1], targets.shape[-1])
        height = balance_block_size(run, SIDE)
        tiles_per_run, registers = ceil_div(run, height), TileRegisters(k)

        def find_first_cell(tile: Expr) -> Expr:
            return tile // tiles_per_run * run + minimum(tile % tiles_per_run * height, run - height)

        with k.routine(), registers.configure(height):
            for group, offset, width in self.loop_panels(block):
                for panel in self.filters.loop_micro_panels(block, group, offset, width):
                    for first, count in loop_strips(k, windows.size // run * tiles_per_run, TILES_PER_SIDE):
                        cells = [find_first_cell(first + i) for i in range(count)]
                        with loop_nest(k, self.result_steps) as phase:
                            microkernel = TileMicrokernel(registers, count, ceil_div(width, SIDE))
                            for i, y in rows.loop_taps(k, phase[0]):
                                for j, x in columns.loop_taps(k, phase[1]):
                                    a = [windows.at(cell) + source.at(0, y, x).offset for cell in cells]
                                    b = panel.start + (i * columns.kernel + j) * self.filters.matrix_stride
                                    microkernel.multiply_add(
                                        a, windows.strides[-1], b, PANEL_WIDTH, panel.depth
                                    )
                            shift = result.at(0, *phase).offset + offset
                            microkernel.store(
                                [targets.at(cell) + shift for cell in cells], targets.strides[-1]
                            )


class AmxFilterGradient(Bfloat16FilterGradient):
    """Computes the filter gradient, as one GEMM for each tap.

    A tile of A must be contiguous along the depth, which here runs over the pixels. So x is transposed first.
    """

    min_vectors = TILES_PER_SIDE

    def __init__(self, conv: Conv, target: Target, threads: int, knobs: Knobs) -> None:
        super().__init__(conv, target, threads, replace(knobs, vectors=TILES_PER_SIDE))

    @property
    def depth(self) -> int:
        return round_up(self.blocks.cells, SIDE)

    def compute(self, block: Block, gradient: Pointer, accumulate: Expr) -> None:
        k, registers, kernel = block.k, TileRegisters(block.k), self.conv.geometry.kernel
        panels = self._pack_dy(block)
        transposed = k.array("shared", self.dtype, PANEL_WIDTH * self.depth)
        sums = k.array("shared", self.dtype, PANEL_WIDTH * PANEL_WIDTH)
        windows, (row_stride, column_stride, _) = self.view_windows(block.source)
        with k.routine(), registers.configure(SIDE), k.loop(math.prod(kernel)) as tap:
            i, j = unravel(tap, kernel)
            for first, height in loop_strips(k, self.sources_per_chunk, PANEL_WIDTH):
                self._transpose_x(k, windows, i * row_stride + j * column_stride + first, height, transposed)
                tops = range(0, height, SIDE)
                for offset, width in self.loop_group_panels(block):
                    microkernel = TileMicrokernel(registers, len(tops), ceil_div(width, SIDE))
                    a = [transposed + top * self.depth for top in tops]
                    microkernel.multiply_add(
                        a, self.depth, panels + offset * self.depth, PANEL_WIDTH, self.depth
                    )
                    microkernel.store([sums + top * PANEL_WIDTH for top in tops], PANEL_WIDTH)
                    corner = gradient + tap * self.tap_stride + first * self.result_channels + offset
                    self._write_sums(k, sums, corner, (height, width), accumulate)

    def _pack_dy(self, block: Block) -> Pointer:
        """Copy dy to the layout (panel, pixel, panel width), with zeros after the last pixel."""
        k, dy, cells = block.k, block.result, self.blocks.cells
        panels = k.array("shared", self.dtype, round_up(self.results_per_chunk, PANEL_WIDTH) * self.depth)
        with k.routine(), k.loop(self.depth) as pixel, k.loop(self.results_per_chunk, SIDE) as c:
            value = k.load(dy.start + minimum(pixel, cells - 1) * dy.pixel_stride + c, SIDE)
            target = panels + (c // PANEL_WIDTH * self.depth + pixel) * PANEL_WIDTH + c % PANEL_WIDTH
            k.store(target, where(pixel < cells, value, 0))
        return panels

    def _transpose_x(self, k: Kernel, windows: StridedView, shift: Expr, channels: int, to: Pointer) -> None:
        """Copy the `channels` at offset `shift` of each window to the layout (channel, pixel), and pad it."""
        with k.routine():
            for first, count in loop_strips(k, windows.size, SIDE):
                with k.loop(channels, SIDE) as c:
                    pixels = [k.load(windows.at(first + i) + shift + c, SIDE) for i in range(count)]
                    zeros = [resize_vector(const(0, self.dtype), SIDE)] * (SIDE - count)
                    for i, row in enumerate(transpose_vectors(pixels + zeros)):
                        k.store(to + (c + i) * self.depth + first, row)

    def _write_sums(self, k: Kernel, sums: Pointer, corner: Pointer, shape: Pair, accumulate: Expr) -> None:
        """Write the part of the tiles that lies inside the gradient, or add it if `accumulate` is true."""
        height, width = shape
        with k.loop(height) as row:
            vectors = []
            for c in range(0, width, SIDE):
                total = k.variable(k.load(sums + row * PANEL_WIDTH + c, SIDE))
                vectors.append((corner + row * self.result_channels + c, total, min(SIDE, width - c)))
            store_accumulators(k, vectors, accumulate)
