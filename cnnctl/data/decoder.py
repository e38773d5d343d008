"""The one decoder, for training, evaluation and prediction: a file, PIL image or array to stored pixels."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from cnnctl.data.arrays import native_of
from cnnctl.data.limits import MAX_PAGES, MAX_PIXELS
from cnnctl.data.preprocessing import LUMA, WHITE, Decoding, Native, Resize
from cnnctl.data.samples import Array

Item: TypeAlias = "str | Image.Image | Array"  # an array is (H,W,C), as `as_images` gives its rows

# Not all that Pillow opens: some formats start other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
RESIZERS: dict[Resize, Callable[..., Image.Image]] = {
    "stretch": Image.Image.resize,
    "crop": ImageOps.fit,
    "pad": ImageOps.pad,
}
BACKGROUND = "white"  # behind transparent pixels, as viewers show them
DRAFT_MARGIN = 3  # a JPEG is decoded at a reduced scale only while it stays this many times too large

# Pillow would print about odd metadata, and about sizes that are within our own limit.
warnings.filterwarnings("ignore", module=r"PIL\.")


class Unreadable(Exception):
    """An image cannot be used. The message gives the cause."""


class Picture(NamedTuple):
    """An upright, opaque image: one 8-bit L or RGB layer, or else a layer of floats for each channel."""

    layers: list[Image.Image]
    native: Native


def read_picture(item: Item, pages: bool, size: tuple[int, int]) -> Picture:
    """`size` is what the picture will be brought to, which may spare decoding all of it."""
    if isinstance(item, np.ndarray):
        return _from_array(item)
    try:
        return _from_image(item, pages) if isinstance(item, Image.Image) else _from_file(item, pages, size)
    except UnidentifiedImageError:
        raise Unreadable(f"not an image in a supported format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        raise Unreadable(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's readers raise almost any type on a damaged file
        raise Unreadable(getattr(error, "strerror", None) or str(error) or type(error).__name__) from None


def conformed(picture: Picture, decoding: Decoding) -> Array:
    """Pixels of `decoding.dtype` that broadcast to `decoding.shape`."""
    planes = [np.asarray(_resized(layer, decoding)) for layer in _with_channels(picture, decoding.shape[2])]
    pixels = planes[0] if planes[0].ndim == 3 else np.stack(planes, axis=-1)
    return _with_depth(pixels, picture.native, decoding)


def _from_file(path: str, pages: bool, size: tuple[int, int]) -> Picture:
    if not os.path.isfile(path):  # noqa: PTH113 - a pipe would block, and Path is slow
        raise Unreadable("no such file")
    with Image.open(path, formats=FORMATS) as image:
        return _from_image(image, pages, draft_for=size)


def _from_array(pixels: Array) -> Picture:
    native, channels = native_of(pixels), pixels.shape[2]
    if pixels.dtype == np.uint8 and channels in (1, 3):
        return Picture([Image.fromarray(pixels[..., 0] if channels == 1 else pixels)], native)
    return Picture([Image.fromarray(pixels[..., c].astype(np.float32)) for c in range(channels)], native)


def _from_image(image: Image.Image, pages: bool, draft_for: tuple[int, int] | None = None) -> Picture:
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a phone's extras are previews
    if count > 1:
        return _from_pages(image, count, pages)
    _check_pixels(image, 1)
    reduction = _draft(image, draft_for) if draft_for else 1
    image = _upright(image)
    if image.mode[0] in "IF":
        return _from_array(_deep_pixels(image)[..., None])
    image = _opaque(image)
    size = (image.height * reduction, image.width * reduction)
    return Picture([image], Native(size, len(image.mode), "uint8", True))


def _from_pages(image: Image.Image, count: int, allowed: bool) -> Picture:
    if not allowed:
        raise Unreadable(f"has {count} pages or frames; set data.pages to channels if that is what they are")
    if count > MAX_PAGES:
        raise Unreadable(f"has {count} pages, over the limit of {MAX_PAGES}")
    planes = []
    for page in ImageSequence.Iterator(image):
        _check_pixels(page, count)
        page = _upright(page)
        planes.append(_deep_pixels(page) if page.mode[0] in "IF" else np.asarray(_opaque(page)))
    if len({(plane.shape, plane.dtype) for plane in planes}) > 1 or planes[0].ndim != 2:
        raise Unreadable("to be channels, its pages must be grey, and of one size and depth")
    return _from_array(np.stack(planes, axis=-1))


def _check_pixels(image: Image.Image, pages: int) -> None:
    if image.width * image.height * pages > MAX_PIXELS:
        raise Image.DecompressionBombError


def _draft(image: Image.Image, size: tuple[int, int]) -> int:
    """Have a large JPEG decoded at 1/2, 1/4 or 1/8. The factor must divide its sides, or the image shifts."""
    width, height = image.size
    for factor in (8, 4, 2):
        if width % factor == height % factor == 0 and min(width, height) >= factor * DRAFT_MARGIN * max(size):
            image.draft(None, (width // factor, height // factor))
            break
    return width // image.width


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # a TIFF turns itself as it loads
    turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return ImageOps.exif_transpose(image) if turned else image


def _opaque(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _deep_pixels(image: Image.Image) -> Array:
    """Grey pixels of more than eight bits, as uint16 or float32."""
    pixels = np.asarray(image)
    if image.mode == "F":
        if not np.isfinite(pixels).all():
            raise Unreadable("holds NaN or infinity")
        return pixels
    if pixels.min() < 0 or pixels.max() > WHITE["uint16"]:
        raise Unreadable("holds integers beyond 0..65535; save it as 16-bit unsigned or as 32-bit float")
    if image.getexif().get(ExifTags.Base.BitsPerSample) in (12, (12,)) and image.format == "TIFF":
        pixels = np.rint(pixels * (WHITE["uint16"] / 4095))
    return pixels.astype(np.uint16)


def _with_channels(picture: Picture, channels: int) -> list[Image.Image]:
    """Colour becomes grey here. Grey is repeated only after it has been resized."""
    layers, own = picture.layers, picture.native.channels
    if own == channels or (own, channels) == (1, 3):
        return layers
    if (own, channels) != (3, 1):
        raise Unreadable(f"has {own} channel(s) where {channels} are needed")
    if len(layers) == 1:
        return [layers[0].convert("L")]
    return [Image.fromarray(np.average(np.array(layers), axis=0, weights=LUMA).astype(np.float32))]


def _resized(layer: Image.Image, decoding: Decoding) -> Image.Image:
    size = decoding.size[::-1]
    if layer.size == size:
        return layer
    try:
        return RESIZERS[decoding.resize](layer, size, Image.Resampling[decoding.interpolation.upper()])
    except (ValueError, ZeroDivisionError):
        raise Unreadable(
            f"is too thin to {decoding.resize}: {layer.height} by {layer.width} pixels"
        ) from None


def _with_depth(pixels: Array, native: Native, decoding: Decoding) -> Array:
    if native.dtype != "float32" and not decoding.unit_range:
        raise Unreadable("has integer pixels, but the training data has floats beyond 0..1; give such floats")
    if decoding.dtype != "float32" and not native.unit_range:
        raise Unreadable(
            "has floats beyond 0..1, but the training data has integer pixels; scale or convert it"
        )
    if native.dtype == decoding.dtype and pixels.dtype == decoding.dtype:
        return pixels
    white = WHITE[decoding.dtype]
    scaled = np.clip(pixels * (white / WHITE[native.dtype]), 0, white)
    return np.asarray(scaled if decoding.dtype == "float32" else np.rint(scaled), decoding.dtype)
