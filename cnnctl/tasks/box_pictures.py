"""Draws boxes on pictures."""

from __future__ import annotations

import colorsys
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cnnctl.tasks.arrays import Array

Colour = tuple[int, int, int]
GREY: Colour = (160, 160, 160)
# A picture's longer side is this many times the width of a line, and the height of the text.
LINES_PER_SIDE, TEXTS_PER_SIDE = 320, 56
SMALLEST_TEXT = 11


class Outline(NamedTuple):
    corners: Sequence[float]
    colour: Colour
    caption: str = ""


def choose_colour(index: int) -> Colour:
    """Return a bright colour for a class, or grey for a negative index."""
    red, green, blue = (round(value) for value in colorsys.hsv_to_rgb((index + 1) * 0.618 % 1, 0.7, 255))
    return GREY if index < 0 else (red, green, blue)


def draw_outlines(picture: Array, outlines: Sequence[Outline], side: int | None = None) -> Array:
    """Return a copy of an (H, W, 3) picture with these boxes, scaled to have a longer side of `side`.

    Earlier boxes lie on top. A caption is left out if it would cover an earlier one, or does not fit.
    """
    from PIL import Image, ImageDraw, ImageFont

    image, side = Image.fromarray(picture), side or max(picture.shape[:2])
    scale = side / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    pen, line = ImageDraw.Draw(image), -(-side // LINES_PER_SIDE) + (side >= LINES_PER_SIDE)
    boxes = [[round(corner * scale) for corner in outline.corners] for outline in outlines]
    for (left, top, right, bottom), outline in reversed([*zip(boxes, outlines)]):
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), None, outline.colour, line)

    size = max(SMALLEST_TEXT, side // TEXTS_PER_SIDE)
    font, height, margin = ImageFont.load_default(size), round(1.25 * size), size // 5
    is_covered = np.zeros((image.height, image.width), np.bool_)
    for (left, top, _, _), (_, colour, caption) in zip(boxes, outlines):
        top = max(top - height, 0)
        if not caption or is_covered[top : top + height, left : left + 1].any():
            continue  # Measuring a text is slow, and most captions in a crowd end here.
        text = _spell_in_ascii(caption)
        width = round(font.getlength(text)) + 2 * margin
        left = min(left, image.width - width)
        area = is_covered[top : top + height, left : left + width]
        if text and left >= 0 and not area.any():
            area[...] = True
            pen.rectangle((left, top, left + width - 1, top + height - 1), colour)
            pen.text((left + margin, top), text, "black", font)
    return np.asarray(image)


def _spell_in_ascii(text: str) -> str:
    """Drop accents and escape other letters, because Pillow's own font has few beyond ASCII."""
    letters = (letter for letter in unicodedata.normalize("NFD", text) if not unicodedata.combining(letter))
    return "".join(letters).encode("unicode_escape").decode()
