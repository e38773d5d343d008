"""Draws samples as pictures."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.data.preprocessing import WHITE
from cnnctl.tasks.targets.base import TargetKind

if TYPE_CHECKING:
    from PIL.Image import Image

SIDE = TargetKind.picture_side
GAP, CAPTION = 6, 18  # This is the space around a picture, in pixels.
SHEET_WIDTH = 1280  # The pictures in a row of a contact sheet are at most this wide together.


def stretch(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Scale values so that the brightest is 1. A 12-bit image in a 16-bit file would otherwise look black."""
    values = pixels.astype(np.float32)
    low, high = min(values.min(), 0), values.max()
    return np.asarray((values - low) / (high - low or 1), np.float32)


def to_image(pixels: NDArray[Any]) -> Image:
    """Return an 8-bit image of (H, W, C) pixels. It shows the first three bands, or the mean of fewer."""
    from PIL import Image

    shown = pixels[..., :3]
    if pixels.dtype == np.uint8 and shown.shape[2] == 3:
        return Image.fromarray(shown)
    if pixels.dtype == np.uint16:
        values = stretch(shown)
    else:
        values = shown / np.float32(WHITE.get(pixels.dtype.name, 1))
    values = values if values.shape[2] == 3 else values.mean(axis=2)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return Image.fromarray(np.rint((values - low) * (255 / (high - low))).astype(np.uint8))


def to_rgb(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the (H, W, 3) picture on which a target kind can draw."""
    return np.asarray(to_image(pixels).convert("RGB"))


def encode_thumbnail(pixels: NDArray[Any], side: int = SIDE) -> str:
    """Return a small picture as a data URL."""
    image = to_image(pixels)
    image.thumbnail((side, side))
    # The page enlarges tiny pictures, and would enlarge a JPEG's artefacts with them.
    kind = "png" if max(image.size) <= 64 else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(_encode(image, kind)).decode()}"


def draw_contact_sheet(images: NDArray[Any], captions: Sequence[str], side: int = SIDE) -> bytes:
    """Return a PNG file that shows (N, H, W, C) images, each above its caption."""
    from PIL import Image, ImageDraw

    height, width = (max(1, round(own * side / max(images.shape[1:3]))) for own in images.shape[1:3])
    resampling = Image.Resampling.NEAREST if height > images.shape[1] else Image.Resampling.BILINEAR
    columns, across, down = min(SHEET_WIDTH // side, len(images)), side + GAP, height + CAPTION + GAP
    sheet = Image.new("RGB", (columns * across + GAP, math.ceil(len(images) / columns) * down + GAP), "white")
    for place, (pixels, caption) in enumerate(zip(images, captions)):
        tile = Image.new("RGB", (side, height + CAPTION), "white")
        tile.paste(to_image(pixels).resize((width, height), resampling))
        ImageDraw.Draw(tile).text((0, height + 2), ascii(caption)[1:-1], "black", font_size=12)
        sheet.paste(tile, (GAP + place % columns * across, GAP + place // columns * down))
    return encode_png(sheet)


def encode_indexed_png(indices: NDArray[np.uint8], palette: bytes) -> bytes:
    from PIL.Image import fromarray

    image = fromarray(indices)
    image.putpalette(palette)
    return encode_png(image)


def encode_png(image: Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=3)  # The default level takes over twice as long.
    return content.getvalue()


def _encode(image: Image, kind: str) -> bytes:
    content = io.BytesIO()
    image.save(content, kind, quality=88, subsampling="4:4:4")  # Thin lines keep their colours.
    return content.getvalue()
