"""Lays a heat map over the image that it explains."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageEnhance

from cnnctl.data.prepare.resizer import ImageResizer
from cnnctl.data.preprocessing import Decoding
from cnnctl.data.samples import Array
from cnnctl.tasks.targets.base import Size

# From no heat to the most, the colours are dark blue, blue, green, yellow and red.
COLOURS = np.array([(20, 20, 110), (0, 130, 255), (40, 220, 120), (255, 230, 0), (255, 0, 0)])
PALETTE = np.column_stack(
    [np.interp(range(256), np.linspace(0, 255, len(COLOURS)), band) for band in COLOURS.T]
).astype(np.uint8)
UNSEEN_BRIGHTNESS = 0.4  # The parts of an image that a crop hides from the network are this dark.


def draw_heat(picture: Array, heat: Array) -> Array:
    """Tint an (H, W, 3) picture by a heat map that covers all of it. NaN marks what the network never saw."""
    heat = _resize(heat, picture.shape[:2])
    is_seen = np.isfinite(heat)
    shares = np.where(is_seen, heat, 0) / (heat.max(initial=0, where=is_seen) or 1)
    tint = Image.fromarray(np.rint(255 * shares.clip(0)).astype(np.uint8))
    tint.putpalette(PALETTE.tobytes())
    grey = Image.fromarray(picture).convert("L").convert("RGB")
    dark = ImageEnhance.Brightness(grey).enhance(UNSEEN_BRIGHTNESS)
    return np.asarray(
        Image.composite(Image.blend(grey, tint.convert("RGB"), 0.5), dark, Image.fromarray(is_seen))
    )


def undo_resize(plane: Array, rule: Decoding, size: Size) -> Array:
    """Take a plane that covers the network's input, and return it in the frame of an image of this size.

    Padding is cut off. Where a crop left out a part of the image, the result is NaN.
    """
    plane = _resize(plane, rule.size)[ImageResizer(rule).locate_image(size)]
    if rule.resize != "crop":
        return _resize(plane, size)
    scale = min(size[0] / rule.size[0], size[1] / rule.size[1])
    height, width = (max(1, round(side * scale)) for side in rule.size)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    result = np.full(size, np.nan, np.float32)
    result[top : top + height, left : left + width] = _resize(plane, (height, width))
    return result


def _resize(plane: Array, size: Size) -> Array:
    return np.asarray(Image.fromarray(plane.astype(np.float32)).resize(size[::-1], Image.Resampling.BILINEAR))
