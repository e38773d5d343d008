"""Direct convolution after copying each pixel's window into one row of a matrix."""

from __future__ import annotations

import math

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.tensor import flat_offset
from cnnctl.kernels.cpu.direct import Direct, DirectFilter, Lattice, tiles
from cnnctl.kernels.cpu.loops import nest
from cnnctl.kernels.cpu.slabs import Channels, Slab
from cnnctl.kernels.cpu.template import ConvTemplate
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Pointer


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

    def core(self, args: Arguments, source: Slab, result: Slab) -> None:
        k, matrix, pixels = args.kernel, _unfolded(self, source), (self.boxes.cells,)
        for group, offset, width in self.panels(k, result.channels):
            for _, _, block in self.filters.blocks(args, group, result.channels.start + offset, width):
                a = Lattice(matrix.start, pixels, (matrix.stride,))
                for tile, find in tiles(self, k, a, width):
                    tile.multiply(find(a), 1, block, self.panel, matrix.channels.length)
                    tile.store(find(Lattice(result.start + offset, pixels, (result.stride,))))


class Im2colFilter(DirectFilter):
    def core(self, source: Slab, result: Slab, gradient: Pointer, adding: Expr) -> None:
        matrix, channels = _unfolded(self, source), source.channels.length
        pixels = Lattice(matrix.start, (self.boxes.cells,), (matrix.stride,))
        self.multiply(pixels, (self.slides[1].kernel * channels, channels, 1), result, gradient, adding)
