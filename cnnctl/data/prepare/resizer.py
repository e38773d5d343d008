"""Tells a target kind how images are resized, so that their targets can be resized in the same way."""

from __future__ import annotations

from dataclasses import dataclass

from cnnctl.data.preprocessing import Decoding
from cnnctl.data.samples import Array
from cnnctl.tasks.targets.base import Size, Window


@dataclass(frozen=True)
class ImageResizer:
    """Implements the `Resizer` protocol for the images of one input."""

    decoding: Decoding

    @property
    def stored_size(self) -> Size | None:
        return self.decoding.stored_size

    @property
    def decoder(self) -> int:
        return self.decoding.decoder

    @property
    def identity(self) -> str:
        return f"{self.stored_size} {self.decoding.resize} {self.decoder}"

    def resize_mask(self, mask: Array, padding: int) -> Array:
        from cnnctl.data.decoder import resize_mask  # This imports Pillow, which tables do not need.

        return resize_mask(mask, self.decoding, padding)

    def locate_image(self, size: Size) -> Window:
        if self.decoding.resize == "pad":
            return locate_padded(size, self.decoding.size)
        return slice(0, self.decoding.size[0]), slice(0, self.decoding.size[1])


def locate_padded(size: Size, padded_size: Size) -> Window:
    """Return where `resize: pad` puts an image of this size, as Pillow's `ImageOps.pad` does."""
    height, width = padded_size
    scale = min(height / size[0], width / size[1])
    inner_height, inner_width = (max(1, round(side * scale)) for side in size)
    top, left = round((height - inner_height) / 2), round((width - inner_width) / 2)
    return slice(top, top + inner_height), slice(left, left + inner_width)
