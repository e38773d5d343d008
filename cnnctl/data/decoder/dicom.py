"""Reads medical images in DICOM files, with pydicom."""

from __future__ import annotations

import warnings
from typing import BinaryIO

import numpy as np

from cnnctl.data.decoder.base import Raster, Unreadable, check_pages, check_size, stack_pages
from cnnctl.data.samples import Array
from cnnctl.installation import needs_extra

with needs_extra("dicom", "Reading DICOM images"):
    from pydicom import Dataset, dcmread, uid
    from pydicom.encaps import generate_frames
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
    from pydicom.pixels.utils import pixel_array

# These scanners measure a quantity, so a value means the same in files of any bit depth.
MEASURING_MODALITIES = ("CT", "MR", "PT", "NM", "RTDOSE")
PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# pydicom would need further packages for these compressions. imagecodecs, which we have, decodes them.
CODECS = {
    uid.JPEGExtended12Bit: "jpeg8_decode",
    uid.JPEGLossless: "jpeg_decode",
    uid.JPEGLosslessSV1: "jpeg_decode",
    uid.JPEGLSLossless: "jpegls_decode",
    uid.JPEGLSNearLossless: "jpegls_decode",
}

# pydicom would warn of every tag that bends the standard, and most real files have some.
warnings.filterwarnings("ignore", module=r"pydicom\.")


def read_dicom(file: BinaryIO, pages: bool) -> Raster:
    """Apply the file's rescaling and inversion, but not its window, which is only a choice for display."""
    file.seek(0)
    dataset = dcmread(file)
    if not any(name in dataset for name in PIXEL_ELEMENTS):
        raise Unreadable("is a DICOM file that holds no image")
    count = int(dataset.get("NumberOfFrames") or 1)
    check_pages(count, pages)
    check_size(dataset.Rows * dataset.Columns * count, dataset.SamplesPerPixel)
    frames = [
        _interpret_frame(dataset, index, frame) for index, frame in enumerate(_decode_frames(dataset, count))
    ]
    if count == 1:
        return frames[0]
    return frames[0]._replace(values=stack_pages([frame.values for frame in frames]), pages=count)


def _decode_frames(dataset: Dataset, count: int) -> list[Array]:
    """Return each frame's stored values. Colour is RGB, unless it has a palette."""
    codec = CODECS.get(dataset.file_meta.get("TransferSyntaxUID", ""))
    if codec is None or dataset.PhotometricInterpretation.startswith("YBR"):
        return [pixel_array(dataset, index=index) for index in range(count)]
    import imagecodecs

    frames = []
    for content in generate_frames(dataset.PixelData, number_of_frames=count):
        values = getattr(imagecodecs, codec)(content)
        if dataset.PixelRepresentation:  # The codecs know no sign, so the highest stored bit is extended.
            unused = 8 * values.itemsize - dataset.BitsStored
            values = (values << unused).view(f"i{values.itemsize}") >> unused
        frames.append(values)
    return frames


def _interpret_frame(dataset: Dataset, index: int, values: Array) -> Raster:
    kind, bits = dataset.PhotometricInterpretation, dataset.get("BitsStored", 8 * values.itemsize)
    if kind == "PALETTE COLOR":
        values = apply_color_lut(values, dataset)[..., :3]
        return Raster(values, min(8 * values.itemsize, dataset.RedPaletteColorLookupTableDescriptor[2]))
    if values.ndim == 3:
        return Raster(values, bits)

    scaling, is_inverted = _find_scaling(dataset, index), kind == "MONOCHROME1"
    slope, intercept = float(scaling.get("RescaleSlope") or 1), float(scaling.get("RescaleIntercept") or 0)
    has_table = bool(scaling.get("ModalityLUTSequence"))
    is_measured = has_table or (slope, intercept) != (1, 0) or dataset.get("Modality") in MEASURING_MODALITIES
    if not is_measured and values.dtype.kind == "u" and bits <= 16:
        return Raster(
            np.minimum(values, 2**bits - 1)[..., None],
            bits,
            white_is_zero=is_inverted,
            inverted_for_display=True,
        )

    def rescale(stored: Array) -> Array:
        return apply_modality_lut(stored, scaling).astype(float) if has_table else stored * slope + intercept

    measured = rescale(values)
    if is_inverted:  # Mirror within the range that the file can store, so that similar files agree.
        lowest = -(2 ** (bits - 1)) if values.dtype.kind == "i" else 0
        ends = np.zeros(2) if values.dtype.kind == "f" else rescale(np.array([lowest, lowest + 2**bits - 1]))
        measured = ends.sum() - measured
    return Raster(measured[..., None].astype(np.float32), 32)


def _find_scaling(dataset: Dataset, index: int) -> Dataset:
    """An enhanced file keeps its rescaling with each frame, or with what its frames share."""
    own = dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1]
    for group in (*own, *dataset.get("SharedFunctionalGroupsSequence", [])):
        if found := group.get("PixelValueTransformationSequence"):
            scaling: Dataset = found[0]
            return scaling
    return dataset
