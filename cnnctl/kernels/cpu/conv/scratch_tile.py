"""Scratch tiles, which hold one block of a feature map, and the prologue and epilogue that move the data."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import NEVER, Expr, Value, as_index
from cnnctl.graph.ops import Map, Pair
from cnnctl.graph.tensor import Shape, Tensor, flat_offset
from cnnctl.kernels.cpu.loops import Strips, clip_extent, loop_nest, loop_segments, loop_strips
from cnnctl.kernels.cpu.prefetch import Prefetcher
from cnnctl.kernels.cpu.stores import ReductionBuffer, loop_map_axis, write_stores
from cnnctl.kernels.cpu.strided_view import StridedView
from cnnctl.kernels.cpu.target import CACHE_LINE
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer, resize_vector
from cnnctl.kernels.sizes import round_up

CHANNEL_AXIS = 3  # Feature maps are NHWC.
FEW_CHANNELS = 4  # An image has at most this many. They are not padded to a whole vector.


def pad_stride(elements: int, dtype: DType) -> int:
    """Add a cache line to a stride that is a multiple of 256 bytes, whose rows would share few cache sets."""
    if elements * dtype.itemsize % 256 == 0:
        return elements + CACHE_LINE // dtype.itemsize
    return elements


@dataclass(frozen=True)
class ChannelRange:
    """The `length` channels from `start` on, out of a tensor's `total`. The last range may be cut short."""

    total: int
    start: Expr
    length: int

    @property
    def is_whole(self) -> bool:
        return self.length == self.total

    def loop_strips(self, k: Kernel, size: int) -> Strips:
        """Loop over the range in strips of `size` channels, whose offsets count from its start."""
        return loop_strips(k, self.total, size, self.start, self.length)


@dataclass(frozen=True)
class TilePosition:
    """Says where a scratch tile's pixels lie in a feature map.

    The first pixel is at `origin` (image, row, column), and rows and columns are `spacing` pixels apart. With
    `space_to_batch` factors (a, b), each image of the feature map counts as a * b smaller images.
    """

    origin: Sequence[Expr]
    spacing: Pair
    space_to_batch: Pair

    @property
    def uses_space_to_batch(self) -> bool:
        return self.space_to_batch != (1, 1)

    def locate_pixel(self, local: Sequence[Expr]) -> list[Expr]:
        """Convert the image, row and column of a pixel in the tile to those in the feature map."""
        image, y, x = (start + i * step for start, i, step in zip(self.origin, local, (1, *self.spacing)))
        rows, columns = self.space_to_batch
        return [image // (rows * columns), y + image // columns % rows, x + image % columns]


class ScratchTile:
    """An NHWC array in scratch memory, for `extent` (images, rows, columns) and a range of channels.

    An algorithm may ask for `spare` room: so many pixels after the last, and so many elements in each pixel.
    """

    def __init__(
        self, k: Kernel, extent: Shape, channels: ChannelRange, dtype: DType, lanes: int, spare: Pair = (0, 0)
    ) -> None:
        self.k, self.extent, self.channels, self.lanes = k, extent, channels, lanes
        # Each pixel is padded to whole, aligned vectors, unless that would be mostly padding.
        self.alignment = lanes if channels.length > FEW_CHANNELS else 1
        self.pixel_stride = pad_stride(round_up(channels.length + spare[1], self.alignment), dtype)
        # The extra lanes let a vector load at the last pixel reach past the end.
        self.start = k.array("shared", dtype, (math.prod(extent) + spare[0]) * self.pixel_stride + lanes)

    def at(self, image: Value, row: Value, column: Value) -> Pointer:
        """Return the address of a pixel's first channel."""
        return self.start + flat_offset(self.extent, (image, row, column)) * self.pixel_stride

    def slice_channels(self, first: Expr, count: int) -> ScratchTile:
        """Return a view of a few channels, which are not padded to a vector, as a tile of its own."""
        view = copy.copy(self)
        view.start, view.channels, view.alignment = (
            self.start + first,
            ChannelRange(count, as_index(0), count),
            1,
        )
        return view

    def pad_lanes(self, lanes: int) -> int:
        """Return how many lanes to store for `lanes` channels: a whole vector, if the pixels are padded."""
        return max(lanes, self.alignment)

    def view_cells(self, start: Pointer, cells: Shape, steps: Pair) -> StridedView:
        """Return a view with an address for each cell of a block. Cells are `steps` pixels apart."""
        _, height, width = self.extent
        pixels = (height * width, steps[0] * width, steps[1])
        return StridedView(start, cells, [count * self.pixel_stride for count in pixels])

    def view_pixels(self) -> StridedView:
        return self.view_cells(self.start, self.extent, (1, 1))

    def prefetch(self, prefetcher: Prefetcher, tensors: Sequence[Tensor], position: TilePosition) -> None:
        """Schedule prefetches for the part of each tensor that this tile covers at `position`."""
        if position.uses_space_to_batch:
            return  # That part is not a strided view.
        origin, extent = [*position.origin, self.channels.start], (*self.extent, self.channels.length)
        for tensor in tensors:
            prefetcher.add_region(tensor, origin, extent, position.spacing)

    def run_prologue(self, args: Arguments, formula: Expr, shape: Shape, position: TilePosition) -> None:
        """Fill the tile with the values of a formula over `shape`, and with zeros where it lies outside."""
        k, channels = self.k, self.channels
        with k.routine(), loop_nest(k, self.extent) as local:
            pixel = position.locate_pixel(local)
            is_inside = _is_inside(pixel, shape)
            with k.when(is_inside):
                if channels.is_whole:
                    vectors = loop_segments(k, [formula], CHANNEL_AXIS, channels.total, self.lanes)
                else:
                    vectors = channels.loop_strips(k, self.lanes)
                for c, lanes in vectors:
                    element = [*pixel, channels.start + c]
                    (value,) = args.evaluate([formula], element, lanes=lanes, width=self.lanes)
                    k.store(self.at(*local) + c, resize_vector(value, self.pad_lanes(lanes)))
            with k.when(~is_inside):
                for c, lanes in channels.loop_strips(k, self.lanes):
                    k.store(self.at(*local) + c, 0, self.pad_lanes(lanes))

    def run_epilogue(
        self, args: Arguments, epilogue: Map, position: TilePosition, reductions: ReductionBuffer
    ) -> None:
        """Pass the tile's values to the epilogue map, skipping the pixels outside the feature map."""
        k, channels, shape = self.k, self.channels, epilogue.shape
        # Shorter loops skip the outside. With space-to-batch, each pixel has to be tested instead.
        tests_pixels = position.uses_space_to_batch
        extent = self.extent if tests_pixels else list(map(clip_extent, self.extent, position.origin, shape))
        with k.routine(), loop_nest(k, extent) as local:
            pixel = position.locate_pixel(local)
            with k.when(_is_inside(pixel, shape) if tests_pixels else ~NEVER):
                if channels.is_whole:
                    vectors = loop_map_axis(k, epilogue, CHANNEL_AXIS, channels.total, self.lanes)
                else:
                    vectors = channels.loop_strips(k, self.lanes)
                for c, lanes in vectors:
                    element = [*pixel, channels.start + c]
                    result = k.load(self.at(*local) + c, self.lanes)
                    values = write_stores(args, epilogue, element, lanes, self.lanes, result)
                    reductions.accumulate(c, values, self.lanes)


def _is_inside(pixel: Sequence[Expr], shape: Shape) -> Expr:
    image, row, column = ((i >= 0) & (i < size) for i, size in zip(pixel, shape))
    return image & row & column
