"""Reads small, plain JPEGs with libjpeg-turbo alone. The pixels are those that Pillow gives.

Pillow parses a JPEG's header in Python, which for a thumbnail takes several times as long as decoding it.
Any file that is unusual or damaged is left to Pillow, with its orientations, colour spaces and errors.
"""

from __future__ import annotations

import struct
from typing import BinaryIO

from cnnctl.data.decoder.base import Picture, read_start
from cnnctl.data.preprocessing import Native

SMALL_BYTES, SMALL_SIDE = 2**14, 96  # A larger image would gain little.
START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
BASELINE_FRAME, START_OF_SCAN = 0xFFC0, 0xFFDA
PLAIN_SEGMENTS = (0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE)  # JFIF, two kinds of table, restarts and comments
SEGMENT = struct.Struct(">2H")  # the marker, and the length of what follows it
FRAME = struct.Struct(">B2HB")  # the bits of a value, the height, the width and the channels


def read_small_jpeg(file: BinaryIO) -> Picture | None:
    """Return None for any other file."""
    content = read_start(file, SMALL_BYTES + 1)
    is_whole = len(content) <= SMALL_BYTES and content.endswith(END_OF_IMAGE)
    if not (is_whole and content.startswith(START_OF_IMAGE) and (native := _describe_if_plain(content))):
        return None
    import imagecodecs

    try:
        pixels = imagecodecs.jpeg8_decode(content)
    except imagecodecs.Jpeg8Error:
        return None
    return Picture(pixels if pixels.ndim == 3 else pixels[..., None], native)


def _describe_if_plain(content: bytes) -> Native | None:
    """Walk through the header. It must have one small frame of grey or colour, and no metadata."""
    native, place = None, len(START_OF_IMAGE)
    while place + SEGMENT.size + FRAME.size <= len(content):
        marker, length = SEGMENT.unpack_from(content, place)
        if marker == START_OF_SCAN:
            return native
        if marker == BASELINE_FRAME:
            bits, height, width, channels = FRAME.unpack_from(content, place + SEGMENT.size)
            if bits != 8 or channels not in (1, 3) or max(height, width) > SMALL_SIDE:
                return None
            native = Native((height, width), channels, "uint8", True)
        elif marker not in PLAIN_SEGMENTS:
            return None
        place += 2 + length
    return None
