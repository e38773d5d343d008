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
from cnnctl.data.conform import as_stored
from cnnctl.data.masks import canvas, own_sizes
from cnnctl.data.preprocessing import Decoding
from cnnctl.data.samples import Array, Progress, Samples
from cnnctl.data.sources.folders import files_under
from cnnctl.errors import InputError
from cnnctl.layers import INPUT

if TYPE_CHECKING:
    from PIL.Image import Image

    from cnnctl.data.decoder import Item

Given: TypeAlias = "str | os.PathLike[str] | Image | Array"
Items: TypeAlias = "Array | list[Item]"
MOST_IN_MEMORY = 2**28  # bytes; more go to a temporary file


def load_images(
    images: Given | Iterable[Given], rule: Decoding, progress: Progress | None = None, name: str = INPUT
) -> Samples:
    """Files, folders, PIL images and (H,W) or (H,W,C) arrays, alone or in a list, or one array of images."""
    return samples_of(listed(images, rule), rule, progress, name)


def listed(images: Given | Iterable[Given], rule: Decoding) -> Items:
    if isinstance(images, np.ndarray):
        items: Items = _batch(images, rule)
    else:
        several = images if isinstance(images, Iterable) and not isinstance(images, str) else [images]
        items = [item for given in several for item in _items(given)]
    if not len(items):
        raise InputError("found no images. Give image files, or folders that hold some.")
    return items


def samples_of(items: Items, rule: Decoding, progress: Progress | None = None, name: str = INPUT) -> Samples:
    """As the input of that `name`."""
    names = [item if isinstance(item, str) else str(place) for place, item in enumerate(items)]
    sizes = own_sizes(items) if rule.resize == "patch" else None
    if sizes is not None:
        rule = rule.model_copy(update={"size": canvas(sizes, rule.size)})
    x = as_stored(items, rule, "the array") if isinstance(items, np.ndarray) else None
    x = _decoded(items, names, rule, progress) if x is None else x
    return Samples({name: x}, {}, np.arange(len(x), dtype=np.int32), names, sizes=sizes)


def _batch(array: Array, decoding: Decoding) -> Array:
    """An array with too few axes for a batch is one sample."""
    if decoding.size == (1, 1):
        alone = array.ndim == 1
    else:
        alone = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 2, 3, 4, decoding.channels))
        if not alone and array.ndim == 3 and len(array) == decoding.shape[2] > 1:
            raise InputError(f"the array's shape {array.shape} has its channels first. Put them last.")
    batch = array[None] if alone else array
    checked = as_images(batch, "the array")
    return batch.astype(np.float64).reshape(checked.shape) if decoding.dtype == "float64" else checked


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


def _decoded(items: Items, names: list[str], decoding: Decoding, progress: Progress | None) -> Array:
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
