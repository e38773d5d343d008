"""Draws boxes on pictures."""

from __future__ import annotations

import colorsys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cnnctl.tasks.arrays import Array

Colour = tuple[int, int, int]
GREY: Colour = (160, 160, 160)
LINE_SPAN = 200  # Lines get one pixel thicker for this many pixels of the picture's longer side.


class Outline(NamedTuple):
    corners: Sequence[float]
    colour: Colour
    text: str = ""


def choose_colour(index: int) -> Colour:
    """Return a bright colour for a class, or grey for a negative index."""
    red, green, blue = (round(value) for value in colorsys.hsv_to_rgb((index + 1) * 0.618 % 1, 0.7, 255))
    return GREY if index < 0 else (red, green, blue)


def draw_outlines(picture: Array, outlines: Iterable[Outline]) -> Array:
    """Return a copy of an (H, W, 3) picture with these boxes. Later ones are drawn over earlier ones."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.fromarray(picture)
    pen, width = ImageDraw.Draw(image), max(1, round(max(image.size) / LINE_SPAN))
    font = ImageFont.load_default(7 + 3 * width)
    for (x0, y0, x1, y1), colour, text in outlines:
        left, top = round(x0), round(y0)
        pen.rectangle((left, top, max(left, round(x1) - 1), max(top, round(y1) - 1)), None, colour, width)
        if text:
            text = ascii(text)[1:-1]  # Pillow's own font has few letters beyond ASCII.
            *_, right, bottom = pen.textbbox((left + width, top), text, font)
            pen.rectangle((left, top, right + width, bottom + width), colour)
            pen.text((left + width, top), text, "black", font)
    return np.asarray(image)
