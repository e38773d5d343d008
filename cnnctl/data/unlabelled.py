"""What predict is given, decoded as the training data was."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from cnnctl.cache import cache_folder
from cnnctl.data.arrays import as_images
from cnnctl.data.conform import is_conformed
from cnnctl.data.preprocessing import Decoding
from cnnctl.data.samples import Array, Progress, Samples
from cnnctl.data.sources.folders import files_under
from cnnctl.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

    from cnnctl.data.decoder import Item

Given: TypeAlias = "str | os.PathLike[str] | Image | Array"
MOST_IN_MEMORY = 2**28  # bytes; more go to a temporary file


def load_images(
    images: Given | Iterable[Given], preprocessing: Decoding, progress: Progress | None = None
) -> Samples:
    """Files, folders, PIL images and (H,W) or (H,W,C) arrays, alone or in a list, or one array of images."""
    if isinstance(images, np.ndarray):
        items: Array | list[Item] = _batch(images, preprocessing)
    else:
        several = images if isinstance(images, Iterable) and not isinstance(images, str) else [images]
        items = [item for given in several for item in _items(given)]
    if not len(items):
        raise InputError("found no images. Give image files, or folders that hold some.")
    names = [item if isinstance(item, str) else str(place) for place, item in enumerate(items)]
    ready = isinstance(items, np.ndarray) and is_conformed(items, preprocessing, "the array")
    x = np.asarray(items) if ready else _decoded(items, names, preprocessing, progress)
    return Samples(x, np.zeros(len(x), np.int32), np.arange(len(x), dtype=np.int32), names)


def _batch(array: Array, decoding: Decoding) -> Array:
    """An array with too few axes for a batch is one sample."""
    if decoding.size == (1, 1):
        alone = array.ndim == 1
    else:
        alone = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 2, 3, 4, decoding.channels))
        if not alone and array.ndim == 3 and len(array) == decoding.shape[2] > 1:
            raise InputError(f"the array's shape {array.shape} has its channels first. Put them last.")
    return as_images(array[None] if alone else array, "the array")


def _items(given: object) -> Iterator[Item]:
    from PIL.Image import Image

    if isinstance(given, Image):
        yield given
    elif isinstance(given, np.ndarray):
        yield from as_images(given[None], "an array")
    elif not isinstance(given, str | os.PathLike):
        raise InputError(f"expected a path, a PIL image or a NumPy array, not {type(given).__name__}.")
    else:
        try:
            yield from files_under(os.fspath(given)) if Path(given).is_dir() else [os.fspath(given)]
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read: {error.strerror}.") from None


def _decoded(
    items: Array | list[Item], names: list[str], decoding: Decoding, progress: Progress | None
) -> Array:
    from cnnctl.data.workers import decode_all

    x, done, causes = _empty(len(items), decoding), 0, list[str]()
    for chunk in decode_all(items, decoding):
        x[done : done + len(chunk.pixels)] = chunk.pixels
        causes += [f"  {names[row]}: {cause}" for row, cause in chunk.failures.items()]
        done += len(chunk.pixels)
        if progress:
            progress(done, len(items))
    if causes:
        raise InputError(
            "\n".join([f"{len(causes):,} image(s) cannot be used:", *causes, "Repair or remove them."])
        )
    return x


def _empty(count: int, decoding: Decoding) -> Array:
    if count * decoding.nbytes <= MOST_IN_MEMORY:
        return np.empty((count, *decoding.shape), decoding.dtype)
    with tempfile.TemporaryFile(dir=cache_folder("images")) as file:
        return np.memmap(file, decoding.dtype, "w+", shape=(count, *decoding.shape))
