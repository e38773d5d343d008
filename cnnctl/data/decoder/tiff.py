"""Reads TIFF files with tifffile, which keeps every bit and band."""

from __future__ import annotations

import logging
import math
from typing import BinaryIO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, FILETYPE, PHOTOMETRIC, TiffFile, TiffPage

from cnnctl.data.decoder.base import Raster, Unreadable, check_pages, check_size, stack_pages, turn_upright
from cnnctl.data.samples import Array

# Pillow converts these to RGB, and tifffile does not.
COLOUR_SPACES = (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)

# Without a handler, tifffile's remarks on odd tags would be printed.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(file: BinaryIO, pages: bool) -> Raster | None:
    """Return None for an image in a colour space that Pillow must convert."""
    with TiffFile(file, offset=0) as tiff:
        if _has_a_page_for_each_line(tiff):
            height, width, bands = tiff.series[0].shape
            check_size(height * width, bands)
            return Raster(tiff.series[0].asarray(maxworkers=1), tiff.pages.first.bitspersample)
        images = _list_images(tiff)
        check_pages(len(images), pages)
        first = images[0]
        if (first.photometric in COLOUR_SPACES and first.dtype != np.uint16) or _is_old_jpeg(first):
            return None
        rasters = [_read_page(page, len(images)) for page in images]
    if len(rasters) == 1:
        return rasters[0]
    return rasters[0]._replace(values=stack_pages([raster.values for raster in rasters]), pages=len(rasters))


def find_images(file: BinaryIO) -> list[int]:
    """Return the indices of the pages that are images in their own right."""
    with TiffFile(file, offset=0) as tiff:
        return [page.treeindex[0] for page in _list_images(tiff)]


def has_straight_alpha(file: BinaryIO) -> bool:
    """Whether the last band is tagged as alpha that is not premultiplied."""
    with TiffFile(file, offset=0) as tiff:
        first = _list_images(tiff)[0]
        return _has_alpha(first) and not _is_premultiplied(first)


def _list_images(tiff: TiffFile) -> list[TiffPage]:
    """Return the pages, without the thumbnails, overviews and validity masks among them.

    Not every writer tags a thumbnail, so a page that is at most half as high and wide as another is one too.
    """
    if not tiff.pages:
        raise Unreadable("is truncated: it has no image")
    pages = [page.aspage() for page in tiff.pages]
    extras = FILETYPE.REDUCEDIMAGE | FILETYPE.MASK
    images = [page for page in pages if not page.subfiletype & extras]
    if not images:  # TIFF/EP puts the thumbnail first, and the image in a directory below it.
        images = [max([pages[0], *(page.aspage() for page in pages[0].pages or ())], key=_measure_area)]
    largest = max(images, key=_measure_area)
    height, width = (largest.imagelength + 1) // 2, (largest.imagewidth + 1) // 2
    is_reduced = _measure_area(largest) > height * width
    return [
        page
        for page in images
        if not (is_reduced and page.imagelength <= height and page.imagewidth <= width)
    ]


def _measure_area(page: TiffPage) -> int:
    return page.imagelength * page.imagewidth


def _has_a_page_for_each_line(tiff: TiffFile) -> bool:
    """Whether tifffile was given an (H, W, bands) array, which it takes for H pages unless it could be RGB.

    A true stack is (pages, H, W). We take the bands to be last if that axis is the shortest, or if the
    other two are equal and it is not.
    """
    if not tiff.pages or not tiff.pages.is_multipage or not tiff.is_shaped or tiff.series[0].axes != "QYX":
        return False
    first, second, last = tiff.series[0].shape
    return last < min(first, second) or first == second != last


def _read_page(page: TiffPage, count: int) -> Raster:
    values = _read_values(page, count)
    if page.photometric == PHOTOMETRIC.SEPARATED and values.shape[2] == 4:
        values = _convert_cmyk(values)
    elif page.photometric in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB):
        raise Unreadable("has 16-bit YCbCr or Lab colours; save it as RGB")
    elif page.photometric == PHOTOMETRIC.CFA:
        raise Unreadable("holds a camera's raw mosaic; develop it, and save it as RGB")
    # tifffile marks any array of booleans as white-is-zero, and ImageJ any image with an inverting table.
    is_boolean_array = page.bitspersample == 1 and page.is_shaped
    return Raster(
        turn_upright(values, page.tags.valueof("Orientation", 1)),
        page.bitspersample if isinstance(page.bitspersample, int) else 8,  # tifffile widens RGB565 to bytes.
        alpha=_has_alpha(page),
        premultiplied=_is_premultiplied(page),
        white_is_zero=page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags,
        inverted_for_display=is_boolean_array or page.is_imagej,
        lossy=page.compression == COMPRESSION.JPEG,
    )


def _read_values(page: TiffPage, count: int) -> Array:
    """Decode one of `count` pages as (H, W, bands), whether its bands are interleaved or lie in planes."""
    planes, depth, height, width, interleaved = page.shaped
    check_size(height * width * count, planes * interleaved)
    check_size(math.prod(page.chunks) // interleaved, interleaved)  # A tile may be larger than its image.
    if depth > 1 or page.dtype is None or page.dtype.kind not in "biuf":
        raise Unreadable("holds a volume, or values that are not real numbers")
    ends = (offset + length for offset, length in zip(page.dataoffsets, page.databytecounts))
    if max(ends) > page.parent.filehandle.size:
        raise Unreadable("is truncated")
    values = page.asarray(squeeze=False, maxworkers=1)
    return np.moveaxis(values[:, 0], 0, 2).reshape(height, width, -1)


def _convert_cmyk(inks: Array) -> Array:
    white = np.iinfo(inks.dtype).max
    light = 1 - inks.astype(np.float32) / white
    return np.asarray(np.rint(light[..., :3] * light[..., 3:] * white), inks.dtype)


def _has_alpha(page: TiffPage) -> bool:
    if not page.extrasamples:  # OpenCV writes four bands without tagging the last.
        return page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel == 4
    return page.samplesperpixel > 1 and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED


def _is_premultiplied(page: TiffPage) -> bool:
    return _has_alpha(page) and EXTRASAMPLE.ASSOCALPHA in page.extrasamples[-1:]


def _is_old_jpeg(page: TiffPage) -> bool:
    return page.compression == COMPRESSION.OJPEG
