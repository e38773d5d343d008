"""Reads a segmentation mask's values as they are stored: a palette's indices stay indices."""

from __future__ import annotations

import numpy as np
from PIL import Image

from cnnctl.data.decoder.base import Raster, Unreadable, check_size, explain_errors, open_file
from cnnctl.data.decoder.pillow import load_upright, open_image
from cnnctl.data.decoder.rasters import is_tiff, read_raster, select_pages
from cnnctl.data.preprocessing import DECODER, PILLOW_DECODER
from cnnctl.data.samples import Array
from cnnctl.tasks.masks import Mask


def read_mask(path: str, decoder: int = DECODER) -> Mask:
    with explain_errors(), open_file(path) as file:
        if decoder != PILLOW_DECODER and (raster := read_raster(file, pages=True)):
            return _convert_raster(raster)
        image = open_image(file)
        check_size(image.width * image.height)
        frames = select_pages(file, image) if is_tiff(file) else getattr(image, "n_frames", 1)
        if frames > 1:
            raise Unreadable("has several pages or frames")
        return _convert_image(load_upright(image), lossy=image.format in ("JPEG", "MPO"))


def _convert_image(image: Image.Image, lossy: bool) -> Mask:
    if image.mode == "P":
        palette = np.resize(np.array(image.getpalette("RGB"), np.uint8), (256, 3))
        return Mask(np.asarray(image), palette)
    if image.mode[0] in "IF":
        return Mask(_to_integers(np.asarray(image)))
    if image.has_transparency_data:  # Nothing was drawn where the mask is transparent.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return Mask(np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB")), lossy=lossy)


def _convert_raster(raster: Raster) -> Mask:
    values = raster.values
    bands = values.shape[2] - raster.alpha
    if raster.pages > 1:
        raise Unreadable("has several pages or frames")
    if bands not in (1, 3):
        raise Unreadable(f"has {bands} bands, but a mask has one band of classes or three of colour")
    if raster.alpha:
        values = np.where(values[..., -1:] > values[..., -1].max() / 2, values[..., :-1], 0)
    if raster.bits == 1:
        values = values * np.uint8(255)
    # A mask of more than 8 bits holds class numbers, so it is never inverted.
    if raster.white_is_zero and raster.bits in (1, 8) and not raster.inverted_for_display:
        values = 255 - values
    if bands == 1:
        return Mask(_to_integers(values[..., 0]), lossy=raster.lossy)
    return Mask(_to_colours(values, raster.bits), lossy=raster.lossy)


def _to_integers(values: Array) -> Array:
    if values.dtype.kind == "f" and not (np.isfinite(values) & (np.rint(values) == values)).all():
        raise Unreadable("holds fractions, which are not classes")
    return values if values.dtype == np.uint8 else values.astype(np.int32)


def _to_colours(values: Array, bits: int) -> Array:
    """Return 8-bit colours. Small values in a deep file are class indices or 8-bit colours already."""
    integers = _to_integers(values)
    if integers.min() < 0 or (integers.max() > 255 and bits > 16):
        raise Unreadable("has three bands whose values are not colours")
    return (integers >> (bits - 8) if integers.max() > 255 else integers).astype(np.uint8)
