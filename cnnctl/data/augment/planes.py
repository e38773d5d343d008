"""Images in NCHW layout, for augmentations that do much arithmetic for each pixel.

Kernels are vectorised along the last axis. In NHWC that axis has only three values, whereas a line of a
colour plane fills whole vectors. Every tensor here is read through a view, which stops the compiler from
inlining its formula into a gather, where it would run one lane at a time.
"""

from __future__ import annotations

from dataclasses import dataclass

from cnnctl.data.augment.base import Images, Move, Pixel, interpolate, is_within
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.maths import maximum, where
from cnnctl.graph.tensor import Tensor


@dataclass(frozen=True)
class Planes:
    """A batch that is stored as (N, C, H * W) `values`, together with the `images` that read them."""

    images: Images
    values: Tensor

    @staticmethod
    def transpose(images: Images) -> Planes:
        """Compute the images in NHWC first, where a pixel's channels share the work of finding it."""
        rows, height, width, channels = images.shape
        pixels = images.graph.compute(images.shape, images.pixel).view((rows, height * width, channels))
        return _store(images, lambda n, y, x, c: pixels.at(n, y * width + x, c))

    def with_pixel(self, pixel: Pixel) -> Planes:
        return _store(self.images, pixel)

    def remap(self, move: Move) -> Planes:
        """Read each pixel from the whole-numbered position that an affine `move` gives, or make it black."""
        rows, height, width, _ = self.images.shape

        def compute_offset(n: Expr, y: Expr, x: Expr) -> Expr:
            y, x = move(n, y, x)
            return where(is_within(y, 0, height) & is_within(x, 0, width), y * width + x, -1)

        offsets = self.images.graph.compute((rows, height, width), compute_offset).view(
            (rows, height * width)
        )

        def pixel(n: Expr, y: Expr, x: Expr, c: Value) -> Expr:
            offset = offsets.at(n, y * width + x)
            return where(offset >= 0, self.values.at(n, c, maximum(offset, 0)), 0.0)

        return _store(self.images.remap(move, black=True, affine=True), pixel)


def _store(images: Images, pixel: Pixel) -> Planes:
    rows, height, width, channels = images.shape
    planes = images.graph.compute((rows, channels, height, width), lambda n, c, y, x: pixel(n, y, x, c))
    values = planes.view((rows, channels, height * width))
    read = interpolate(lambda n, y, x, c: values.at(n, c, y * width + x), images.size)
    return Planes(images.with_pixel(read), values)
