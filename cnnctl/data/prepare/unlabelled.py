"""Decodes the images that `predict` is given, in the same way as the training data."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from cnnctl.data.prepare.arrays import convert_samples, convert_to_stored
from cnnctl.data.preprocessing import Decoding
from cnnctl.data.ragged import measure_sizes
from cnnctl.data.samples import Array, Indices, Samples
from cnnctl.data.sources.archives import is_archive, unpack
from cnnctl.data.sources.folders import list_images
from cnnctl.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

    from cnnctl.data.decoder import Item

Given: TypeAlias = "str | os.PathLike[str] | Image | Array"
Items: TypeAlias = "Array | list[Item]"
FindMasks: TypeAlias = Callable[[list[str]], Collection[str]]
# A block's size is a multiple of the largest batch, so that only the last batch is short.
BATCH_ROWS, BLOCK_ROWS, BLOCK_BYTES = 64, 1024, 2**26


def load_images(
    given: Mapping[str, Given | Iterable[Given]],
    rules: Mapping[str, Decoding],
    find_masks: FindMasks = lambda files: (),
) -> Iterator[Samples]:
    """Yield samples in blocks, so that few are in memory and the next are decoded while the network works.

    Each input is given as files, folders, PIL images and (H,W[,C]) arrays, alone or in a list, or as one
    array of all samples. Of the files in folders, those that `find_masks` returns are left out.
    """
    items = {name: _list_items(given[name], rule, find_masks) for name, rule in rules.items()}
    counts = [len(own) for own in items.values()]
    if len(set(counts)) > 1:
        raise InputError(f"{' and '.join(items)} need equally many samples, not {counts}.")
    main = min(rules, key=lambda name: rules[name].is_rows)
    spans = _split_into_blocks(items[main], rules.values())
    streams = [_load_blocks(items[name], rule, spans) for name, rule in rules.items()]
    for span, *loaded in zip(spans, *streams, strict=True):
        blocks = dict(zip(rules, loaded))
        inputs = {name: pixels for name, (pixels, _) in blocks.items()}
        names = [_get_name(items[main], row) for row in span]
        rows, originals = np.arange(len(span), dtype=np.int32), [items[main][row] for row in span]
        yield Samples(inputs, {}, rows, names, sizes=blocks[main][1], originals=originals)


def _list_items(images: Given | Iterable[Given], rule: Decoding, find_masks: FindMasks) -> Items:
    """Expand folders into their files, and check everything else that was given."""
    if isinstance(images, np.ndarray):
        return _make_batch(images, rule)
    several = list(images) if isinstance(images, Iterable) and not isinstance(images, str) else [images]
    contents = [_list_folder(given) for given in several]
    listed = [path for files in contents for path in files or ()]
    masks = find_masks(listed) if listed else ()
    items: list[Item] = []
    for given, files in zip(several, contents):
        items += (
            [_make_item(given)] if files is None else [path for path in files if not _is_among(path, masks)]
        )
    if not items:
        raise InputError("found no images. Give image files, or folders that hold some.")
    return items


def _is_among(path: str, masks: Collection[str]) -> bool:
    """A folder may be given as ./photos, and its masks then be found under photos."""
    return bool(masks) and (path in masks or os.path.normpath(path) in masks)


def _list_folder(given: object) -> list[str] | None:
    """Return the images in a folder or an archive, or None if this is neither."""
    try:
        if isinstance(given, str | os.PathLike) and is_archive(Path(given)):
            return list_images(str(unpack(Path(given))))
        if isinstance(given, str | os.PathLike) and Path(given).is_dir():
            return list_images(os.fspath(given))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}.") from None
    return None


def _make_item(given: object) -> Item:
    from PIL.Image import Image

    if isinstance(given, Image):
        return given
    if isinstance(given, np.ndarray):
        pixels: Array = convert_samples(given[None], "an array")[0]
        return pixels.astype(np.float32) if pixels.dtype == np.float64 else pixels
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"expected a path, a PIL image or a NumPy array, not {type(given).__name__}.")
    return str(os.fspath(given))


def _make_batch(array: Array, decoding: Decoding) -> Array:
    """Convert an array to a batch. If it has too few axes for a batch, it is one sample."""
    if decoding.is_rows:
        is_one = array.ndim == 1
    else:
        is_one = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 2, 3, 4, decoding.channels))
        if not is_one and array.ndim == 3 and len(array) == decoding.shape[2] > 1:
            raise InputError(f"the array's shape {array.shape} has its channels first. Put them last.")
    return convert_samples(array[None] if is_one else array, "the array")


def _get_name(items: Items, row: int) -> str:
    item = items[row]
    return item if isinstance(item, str) else str(row)


def _split_into_blocks(items: Items, rules: Collection[Decoding]) -> list[range]:
    """Divide the rows into blocks. An image that keeps its own size is a block by itself."""
    if isinstance(items, list) and not all(rule.stored_size for rule in rules):
        return [range(row, row + 1) for row in range(len(items))]
    fitting = min(BLOCK_ROWS, BLOCK_BYTES // sum(rule.nbytes for rule in rules))
    step = max(1, fitting // BATCH_ROWS) * BATCH_ROWS
    starts = range(0, max(1, len(items) - BATCH_ROWS + 1), step)
    return [range(*ends) for ends in itertools.pairwise([*starts, len(items)])]


def _load_blocks(items: Items, rule: Decoding, spans: list[range]) -> Iterator[tuple[Array, Indices]]:
    """Yield each block's pixels, and its images' own sizes."""
    if isinstance(items, np.ndarray):
        sizes = measure_sizes(items)
        if (x := convert_to_stored(items, rule, "the array")) is not None:
            yield from ((x[span.start : span.stop], sizes[span.start : span.stop]) for span in spans)
            return
    decoded = _decode_images(items, rule)
    for span in spans:
        pixels, own = zip(*itertools.islice(decoded, len(span)))
        yield np.stack(pixels), np.stack(own)


def _decode_images(items: Items, rule: Decoding) -> Iterator[tuple[Array, Indices]]:
    """Yield images up to the first unreadable one. After that, find all unreadable ones and refuse them."""
    from cnnctl.data.decoder.workers import decode_all

    causes = []
    for chunk in decode_all(items, rule):
        causes += [f"  {_get_name(items, row)}: {cause}" for row, cause in chunk.failures.items()]
        if not causes:
            yield from zip(chunk.pixels, chunk.sizes)
    if causes:
        raise InputError(
            "\n".join([f"{len(causes):,} image(s) cannot be used:", *causes, "Repair or remove them."])
        )
