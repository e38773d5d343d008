"""Direct convolution after copying each pixel's window into one row of a matrix."""

from __future__ import annotations

import math

from cnnctl.graph.expr import as_index
from cnnctl.graph.tensor import Shape, flat_offset
from cnnctl.kernels.cpu.direct import Direct, DirectFilter
from cnnctl.kernels.cpu.lattice import Lattice, spaced_rows
from cnnctl.kernels.cpu.loops import nest
from cnnctl.kernels.cpu.slabs import Channels, Slab
from cnnctl.kernels.cpu.template import ConvTemplate, Work


def _unfolded(owner: ConvTemplate, source: Slab) -> Slab:
    """A slab whose channels are the taps' source channels. Each cell must have one phase."""
    k, (rows, columns), kernel = source.k, owner.slides, owner.conv.geometry.kernel
    channels = source.channels.length
    length = math.prod(kernel) * channels
    matrix = Slab(k, owner.boxes.extent, Channels(length, as_index(0), length), owner.dtype, owner.lanes)
    with nest(k, owner.boxes.extent) as (n, y, x), nest(k, kernel) as tap:
        i, j = (slide.meeting(as_index(0), t)[1] for slide, t in zip(owner.slides, tap))
        pixel = source.at(n, y * rows.step + i, x * columns.step + j)
        for c, lanes in source.channels.pieces(k, owner.lanes):
            k.store(matrix.at(n, y, x) + flat_offset(kernel, tap) * channels + c, k.load(pixel + c, lanes))
    return matrix


class Im2col(Direct):
    """The filters come in one block, so that all taps make a single run."""

    def core(self, work: Work) -> None:
        matrix, result, cells = _unfolded(self, work.source), work.result, self.boxes.cells
        a = spaced_rows(matrix.start, cells, matrix.stride)
        for group, offset, width in self.panels(work):
            for _, _, block in self.filters.blocks(work, group, offset, width):
                b = spaced_rows(block, matrix.channels.length, self.panel)
                work.product.run(a, b, spaced_rows(result.start + offset, cells, result.stride), width)


class Im2colFilter(DirectFilter):
    def windows(self, source: Slab) -> tuple[Lattice, Shape]:
        matrix, channels = _unfolded(self, source), source.channels.length
        strides = (self.slides[1].kernel * channels, channels, 1)
        return spaced_rows(matrix.start, self.boxes.cells, matrix.stride), strides
