"""The loops within one block of a depthwise convolution.

    for each row of cells:
        for each vector of channels:
            run the prologue on the source rows that are new, into a line buffer
            convolve the line buffer with the filters, into a row buffer
            run the epilogue on the row buffer

Both buffers stay in the L1 cache. The innermost loops run along a row, so that everything that belongs to a
channel stays in registers: a batch norm's scale and shift, the weights, and the sums for the statistics.

The filter gradient multiplies the same pairs of a source pixel and a result pixel, but sums the products for
each tap. So one kernel can compute both backward passes from a single line buffer of dy.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cnnctl.graph.expr import Expr, const
from cnnctl.graph.maths import maximum, minimum, where
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.cpu.conv.scratch_tile import ChannelRange
from cnnctl.kernels.cpu.conv.template import ConvTemplate
from cnnctl.kernels.cpu.loops import clip_extent, loop_strips
from cnnctl.kernels.cpu.prefetch import find_feature_maps
from cnnctl.kernels.cpu.stores import ReductionBuffer, should_bypass_cache, write_stores
from cnnctl.kernels.cpu.target import CACHE_LINE
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Pointer, Variable, resize_vector
from cnnctl.kernels.sizes import balance_block_size, ceil_div, round_up

MIN_CHAINS = 5  # With fewer independent sums, the FMA units would wait for earlier results.
MIN_PREFETCHED_BYTES = 1 << 20  # A smaller tensor is probably in the core's own cache.
PREFETCH_DISTANCE = 2  # This counts rows of cells.

Products = list[tuple[int, int]]  # These are the pairs (tap, result pixel) that use one source pixel.


@dataclass(frozen=True)
class _Row:
    """One row of a block's cells, for the vector of `lanes` channels that starts at the chunk's `c`."""

    image: Expr
    source_top: Expr
    source_left: Expr
    result_top: Expr
    result_left: Expr
    c: Expr
    lanes: int


class RowPipeline:
    """Generates the work on a chunk's blocks, and owns the buffers. Each buffer holds whole vectors."""

    def __init__(
        self, template: ConvTemplate, args: Arguments, channels: ChannelRange, reductions: ReductionBuffer
    ) -> None:
        self.template, self.args, self.channels, self.reductions = template, args, channels, reductions
        self.k, self.conv, self.lanes = args.kernel, template.conv, template.lanes
        self.convolves = self.conv.kind != "backward_filter"
        self.filter_gradient = self.conv.filter_gradient if self.convolves else self.conv
        self.rows, self.columns = template.axes
        _, self.source_height, self.source_width, _ = template.source_shape
        self.sources = _select_large(find_feature_maps(self.conv.operands[:1], template.source_shape))
        # This is the filter gradient's operand on the side of the result, if there is a filter gradient.
        self.others = (
            [self.filter_gradient.operands[0 if self.convolves else 1]] if self.filter_gradient else []
        )
        # Stores along a row lie far apart, so a non-temporal one must fill a cache line by itself.
        self.may_bypass = template.target.vector_bytes == CACHE_LINE
        self.results = _select_large(self._find_result_tensors())
        self.width, self.window = template.blocks.extent[2], self.rows.count_window_pixels(1)
        self.taps, self.padded_channels = (
            self.rows.kernel * self.columns.kernel,
            round_up(channels.length, self.lanes),
        )
        # A strip of this many cells is unrolled. Its results take half of the registers.
        self.strip = balance_block_size(self.width, template.target.registers // 2 // self.columns.phases)

        # The line buffer is a ring of the last few source rows, with the axes (vector, row, column, lane).
        self.lines = min(self.window, self.source_height)
        self.line_width = self.columns.count_window_pixels(self.width)
        self.line_buffer = self._allocate(self.padded_channels * self.lines * self.line_width)
        self.row_buffer = self._allocate(self.width * self.columns.phases * self.lanes)
        if self.filter_gradient:
            self.tap_sums = self._allocate(self.padded_channels * self.taps)
            with self.k.loop(self.padded_channels * self.taps, self.lanes) as i:
                self.k.store(self.tap_sums + i, 0, self.lanes)

    def locate_tap_sum(self, c: Expr, tap: Expr) -> Pointer:
        """Return where the filter gradient is summed, for one tap and the vector of channels at `c`."""
        return self.tap_sums + c * self.taps + tap * self.lanes

    def run_block(self, number: Expr) -> None:
        k, template, rows = self.k, self.template, self.rows
        image, source_top, source_left = template.locate_source(number).origin
        _, result_top, result_left = template.locate_result(number).origin
        result_height, first_cell = template.result_shape[1], template.blocks.locate(number)[1]
        cells = clip_extent(template.blocks.extent[1], first_cell, ceil_div(result_height, rows.phases))
        self._zero_padding(source_left)
        with k.routine(), k.loop(cells) as i:
            source_y, result_y = source_top + i * rows.step * rows.spacing, result_top + i * rows.phases
            # The line buffer already holds the rows that this window shares with the one before.
            shared_rows = where(i > 0, const(max(0, self.window - rows.step), i.dtype), 0)
            first, stop = (
                maximum(source_y + shared_rows, 0),
                minimum(source_y + self.window, self.source_height),
            )
            for c, lanes in self.channels.loop_strips(k, self.lanes):
                row = _Row(image, source_y, source_left, result_y, result_left, c, lanes)
                with k.loop(stop, start=first) as y:
                    self._run_prologue(row, y)
                with k.loop(clip_extent(rows.phases, result_y, result_height)) as phase:
                    if self.convolves:
                        self._convolve(row, phase)
                    self._visit_result_row(row, phase)
                    if self.filter_gradient:
                        self._sum_filter_gradient(row, phase)

    def _find_result_tensors(self) -> list[Tensor]:
        """Return the feature maps on the side of the result that are read or written through the cache."""
        epilogue = self.conv.epilogue
        tensors = find_feature_maps([*epilogue.formulas, *self.others], self.template.result_shape)
        for store in epilogue.stores if self.convolves else ():
            bypasses = self.may_bypass and should_bypass_cache(epilogue, store.target, self.lanes)
            if not (store.reduce or bypasses or store.target in tensors):
                tensors.append(store.target)
        return tensors

    def _allocate(self, size: int) -> Pointer:
        return self.k.array("shared", self.template.dtype, size)

    def _locate_line(self, c: Expr, y: Expr) -> Pointer:
        """Return where the line buffer holds row `y` of the source, for the vector of channels at `c`."""
        return self.line_buffer + (c * self.lines + y % self.lines * self.lanes) * self.line_width

    def _find_inside_columns(self, left: Expr) -> tuple[Expr, Expr]:
        """Return the range of the line buffer's columns that lie inside the source feature map."""
        spacing = self.columns.spacing
        first, stop = (maximum(edge - left + (spacing - 1), 0) // spacing for edge in (0, self.source_width))
        return minimum(first, self.line_width), minimum(stop, self.line_width)

    def _zero_padding(self, left: Expr) -> None:
        """Zero the columns that lie outside the source. The prologue leaves them alone for a whole block."""
        k, (first, stop) = self.k, self._find_inside_columns(left)
        with k.loop(self.padded_channels // self.lanes * self.lines) as line:
            for start, end in ((0, first), (stop, self.line_width)):
                with k.loop(end, start=start) as x:
                    k.store(self.line_buffer + (line * self.line_width + x) * self.lanes, 0, self.lanes)

    def _run_prologue(self, row: _Row, y: Expr) -> None:
        """Evaluate the source's formula along its row `y`, into the line buffer."""
        first, stop = self._find_inside_columns(row.source_left)
        with self.k.loop(stop, start=first) as x:
            position = [row.image, y, row.source_left + x * self.columns.spacing, self.channels.start + row.c]
            self._prefetch(self.sources, position, PREFETCH_DISTANCE * self.rows.step * self.rows.spacing)
            (value,) = self.args.evaluate(self.conv.operands[:1], position, lanes=row.lanes, width=self.lanes)
            self.k.store(self._locate_line(row.c, y) + x * self.lanes, value, self.lanes)

    def _locate_below(self, tensors: Sequence[Tensor], position: Sequence[Expr], rows: int) -> list[Pointer]:
        return [self.args.element(x, position) + rows * math.prod(x.storage_shape[2:]) for x in tensors]

    def _prefetch(self, tensors: Sequence[Tensor], position: Sequence[Expr], rows_down: int) -> None:
        for pointer in self._locate_below(tensors, position, rows_down):
            self.k.prefetch(pointer)

    def _convolve(self, row: _Row, phase: Expr) -> None:
        """Fill the row buffer with one row of the result. A strip of it at a time is summed in registers."""
        k, filters, zero = self.k, self.conv.operands[1].attr, const(0, self.template.dtype)
        for x, cells in loop_strips(k, self.width, self.strip):
            sums = [k.variable(zero, self.lanes) for _ in range(cells * self.columns.phases)]
            for i, line in self._loop_filter_rows(row, phase):
                weights: dict[int, Expr] = {}  # Each is loaded when it is first needed, to spare registers.
                upcoming = self._list_upcoming_sources(row, i, x, cells)
                for pixel, products in self._load_pixels(line, x, cells, upcoming):
                    for tap, j in products:
                        if tap not in weights:
                            pointer = self.args.element(filters, (i, tap, 0, self.channels.start + row.c))
                            weights[tap] = resize_vector(k.load(pointer, row.lanes), self.lanes)
                        k.set(sums[j], pixel * weights[tap] + k.get(sums[j]))
            for j, total in enumerate(sums):
                k.store(self.row_buffer + (x * self.columns.phases + j) * self.lanes, k.get(total))

    def _visit_result_row(self, row: _Row, phase: Expr) -> None:
        """Run the epilogue on the row buffer, and refill that with the filter gradient's other operand.

        The two share one loop because they often share work, such as an activation and its derivative.
        """
        k, epilogue, shape = self.k, self.conv.epilogue, self.template.result_shape
        length = self.width * self.columns.phases
        inside = clip_extent(length, row.result_left, shape[2])
        with self.reductions.gather(row.c, self.lanes) as accumulate, k.loop(inside) as x:
            position = [row.image, row.result_top + phase, row.result_left + x, self.channels.start + row.c]
            self._prefetch(self.results, position, PREFETCH_DISTANCE * self.rows.phases)
            pixel = self.row_buffer + x * self.lanes
            values = self.args.evaluate(self.others, position, lanes=row.lanes, width=self.lanes)
            if self.convolves:
                widths, result = (row.lanes, self.lanes), k.load(pixel, self.lanes)
                accumulate(
                    write_stores(self.args, epilogue, position, *widths, result, may_bypass=self.may_bypass)
                )
            for value in values:
                k.store(pixel, value, self.lanes)
        if self.others:
            with k.loop(length, start=inside) as x:
                k.store(self.row_buffer + x * self.lanes, 0, self.lanes)

    def _sum_filter_gradient(self, row: _Row, phase: Expr) -> None:
        """Add the products of the row buffer and the line buffer to the sum of each tap."""
        k, columns = self.k, self.columns
        chains_per_tap = ceil_div(MIN_CHAINS, columns.kernel)
        for x, cells in loop_strips(k, self.width, self.strip):
            start = self.row_buffer + x * columns.phases * self.lanes
            values = [k.load(start + j * self.lanes, self.lanes) for j in range(cells * columns.phases)]
            last_result = dict(itertools.chain(*self._list_products(cells).values()))
            for i, line in self._loop_filter_rows(row, phase):
                chains: dict[int, deque[Variable]] = defaultdict(deque)  # A tap's partial sums take turns.
                upcoming = self._list_upcoming_results(row, phase, i, x, cells)
                upcoming += [] if self.convolves else self._list_upcoming_sources(row, i, x, cells)
                for pixel, products in self._load_pixels(line, x, cells, upcoming):
                    for tap, j in products:
                        sums, product = chains[tap], pixel * values[j]
                        if len(sums) < chains_per_tap:
                            sums.append(k.variable(product))
                        else:
                            k.set(sums[0], product + k.get(sums[0]))
                            sums.rotate(-1)
                        if j == last_result[tap]:
                            total = self.locate_tap_sum(row.c, i * columns.kernel + tap)
                            k.store(total, sum(map(k.get, sums)) + k.load(total, self.lanes))

    def _loop_filter_rows(self, row: _Row, phase: Expr) -> Iterator[tuple[Expr, Pointer]]:
        """Loop over the filter's rows, except those that meet only padding. Yield each with its line."""
        for tap, down in self.rows.loop_taps(self.k, phase):
            y = row.source_top + down
            with self.k.when((y >= 0) & (y < self.source_height)):
                yield tap, self._locate_line(row.c, y)

    def _load_pixels(
        self, line: Pointer, x: Expr, cells: int, upcoming: Sequence[Pointer]
    ) -> Iterator[tuple[Expr, Products]]:
        """Load each pixel of a line that the strip at cell `x` reads. Yield it with the products it is in.

        The prefetches of the prologue and the epilogue come in bursts, of which a processor drops some. So
        the `upcoming` addresses are asked for once more, spread over the arithmetic.
        """
        pixels = self._list_products(cells)
        for number, (offset, products) in enumerate(pixels.items()):
            for pointer in upcoming[number :: len(pixels)]:
                self.k.prefetch(pointer)
            yield self.k.load(line + (x * self.columns.step + offset) * self.lanes, self.lanes), products

    def _list_upcoming_sources(self, row: _Row, filter_row: Expr, x: Expr, cells: int) -> list[Pointer]:
        """List one filter row's share of the source pixels that a strip needs in the next row of cells."""
        columns, upcoming = self.columns, []
        share = ceil_div(self.line_width if cells == self.width else cells * columns.step, self.rows.kernel)
        for down, across in itertools.product(range(self.rows.step), range(share)):
            left = row.source_left + (x * columns.step + filter_row * share + across) * columns.spacing
            position = (row.image, row.source_top, left, self.channels.start + row.c)
            upcoming += self._locate_below(self.sources, position, self.window * self.rows.spacing + down)
        return upcoming

    def _list_upcoming_results(
        self, row: _Row, phase: Expr, filter_row: Expr, x: Expr, cells: int
    ) -> list[Pointer]:
        """List one filter row's share of the result pixels that a strip needs in the next row of cells."""
        phases, upcoming = self.rows.phases, []
        share = ceil_div(cells * self.columns.phases, ceil_div(self.rows.kernel, phases))
        for across in range(share):
            left = row.result_left + x * self.columns.phases + filter_row // phases * share + across
            position = (row.image, row.result_top + phase, left, self.channels.start + row.c)
            upcoming += self._locate_below(self.results, position, phases)
        return upcoming

    def _list_products(self, cells: int) -> dict[int, Products]:
        """Map each source pixel of a strip of cells, from left to right, to the products that it is in.

        The windows of neighbouring results overlap, so a pixel is loaded once for all of them. If one strip
        covers the feature map's whole width, the padding is known here, and is left out.
        """
        columns, uses = self.columns, defaultdict(list)
        is_whole_width = self.template.blocks.grid[2] == 1 and cells == self.width
        for cell, term in itertools.product(range(cells), columns.list_terms()):
            pixel = cell * columns.step + term.pixel
            if not is_whole_width or 0 <= pixel * columns.spacing + columns.window_start < self.source_width:
                uses[pixel].append((term.tap, cell * columns.phases + term.phase))
        return {pixel: sorted(uses[pixel]) for pixel in sorted(uses)}


def _select_large(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.nbytes >= MIN_PREFETCHED_BYTES]
