"""Reads a file, a Pillow image or an array as an upright picture."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import Image

from cnnctl.data.decoder.base import Item, Picture, Raster, Unreadable, explain_errors, open_file
from cnnctl.data.decoder.convert import to_picture
from cnnctl.data.decoder.pillow import count_frames, open_image, read_frames
from cnnctl.data.decoder.rasters import may_hide_data_in_alpha, read_raster, select_pages
from cnnctl.data.decoder.small_jpeg import read_small_jpeg
from cnnctl.data.preprocessing import DECODER, PILLOW_DECODER, WHITE
from cnnctl.data.samples import Array

DEEP_FORMATS = ("TIFF", "PNG", "JPEG2000", "PPM")


def read_picture(item: Item, pages: bool, size: tuple[int, int] | None, decoder: int = DECODER) -> Picture:
    """`size` is the size that the picture will get, if any, which may spare decoding all of its pixels."""
    if isinstance(item, np.ndarray):
        return to_picture(item)._replace(identity=_to_identity(hashlib.sha256(item.tobytes()).digest()))
    if isinstance(item, Image.Image):
        if decoder != PILLOW_DECODER and (path := _get_unread_file(item)):
            return read_picture(path, pages, size, decoder)
        with explain_errors():
            count = 1 if _is_read_as_a_still(item, pages, decoder) else count_frames(item)
            return read_frames(item, count, pages)
    with explain_errors(), open_file(item) as file:
        pixels, native, _ = _read_file(file, pages, size, decoder)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
    return Picture(pixels, native, _to_identity(digest))


def has_doubtful_alpha(path: str) -> bool:
    """Whether a file has an alpha band that may in truth be data, such as near infrared."""
    with suppress(Unreadable), explain_errors(), open_file(path) as file:
        return may_hide_data_in_alpha(file)
    return False


def has_data_in_alpha(path: str) -> bool:
    """Whether a file's alpha band is unlike transparency, which has more opaque pixels than translucent."""
    with suppress(Unreadable):
        picture = read_picture(path, pages=False, size=None)
        band = np.atleast_3d(np.asarray(picture.pixels))[..., -1]
        opaque = np.count_nonzero(band == WHITE[picture.native.dtype])
        translucent = np.count_nonzero(band) - opaque
        return bool(translucent >= opaque)
    return False


def _get_unread_file(image: Image.Image) -> str | None:
    """Return the path of an image that is opened but not loaded, if Pillow might lose some of its bits."""
    path = getattr(image, "filename", None)
    is_unread = image.format in DEEP_FORMATS and getattr(image, "tile", None)
    return path if is_unread and path and isinstance(path, str) else None


def _read_file(file: BinaryIO, pages: bool, size: tuple[int, int] | None, decoder: int) -> Picture:
    if decoder == PILLOW_DECODER:
        image = open_image(file, other_formats=())
        return read_frames(image, count_frames(image), pages, size)
    if picture := read_small_jpeg(file):
        return picture
    if raster := read_raster(file, pages):
        return to_picture(_interpret_values(raster), raster.alpha)
    image = open_image(file)
    count = 1 if _is_read_as_a_still(image, pages, decoder) else select_pages(file, image)
    return read_frames(image, count, pages, size)


def _is_read_as_a_still(image: Image.Image, pages: bool, decoder: int) -> bool:
    """An animation gives its first frame, unless its frames are channels. A TIFF's pages are no animation."""
    return not pages and image.format != "TIFF" and decoder != PILLOW_DECODER


def _interpret_values(raster: Raster) -> Array:
    """Return pixels of a type that can be stored, in which zero is black and colour is free of alpha."""
    pixels = _to_stored_type(raster.values, raster.bits)
    white = WHITE[pixels.dtype.name]
    colour = pixels[..., :-1] if raster.alpha else pixels
    if raster.white_is_zero:
        colour[...] = white - colour
    if raster.premultiplied:
        opacity = pixels[..., -1:].astype(np.float32) / white
        straight = colour / np.where(opacity > 0, opacity, 1)
        colour[...] = straight if pixels.dtype.kind == "f" else np.minimum(np.rint(straight), white)
    return pixels


def _to_stored_type(values: Array, bits: int) -> Array:
    """Scale unsigned values of up to 16 bits to fill their type. Keep all other values as they are."""
    if values.dtype.kind not in "bu" or bits > 16:
        with np.errstate(over="ignore"):
            return values.astype(np.float32, copy=False)
    dtype = "uint8" if bits <= 8 else "uint16"
    if bits not in (8, 16):
        values = np.rint(values * np.float32(WHITE[dtype] / (2**bits - 1)))
    return values.astype(dtype, copy=False)


def _to_identity(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little")
