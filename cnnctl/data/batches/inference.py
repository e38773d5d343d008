"""Cuts samples into batches for validation and prediction, and gives each sample its answers back.

A row of a batch is a whole sample. With `resize: patch` it is a tile instead, and an image has several.
`blending.py` blends their scores before they get here.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import numpy as np

from cnnctl.data.batches.assembly import Fields
from cnnctl.data.batches.patches import cut_tiles
from cnnctl.data.prepare.resizer import ImageResizer
from cnnctl.data.samples import Array, Samples
from cnnctl.data.signature import Signature
from cnnctl.tasks.scoring import Batch
from cnnctl.tasks.targets.base import Size, Tile

SampleArrays: TypeAlias = "Array | list[Array]"  # It has an entry for each sample. Masks may differ in size.
MARGIN = 8  # A tile leaves 1/8 of each side to its neighbour, which sees more around those pixels.


class Span(NamedTuple):
    """The extent of a tile along one axis."""

    start: int
    kept: slice
    place: slice


def count_rows(samples: Samples, signature: Signature) -> int:
    """Count the rows of all the batches that `iterate_batches` yields."""
    rule = signature.preprocessing
    return len(samples) if rule.stored_size else sum(1 for _ in _iterate_tiles(samples, rule.size))


def iterate_batches(samples: Samples, signature: Signature, rows: int) -> Iterator[Fields[Array]]:
    """Yield batches of up to `rows` whole samples or tiles."""
    stored, rule = Fields(samples.inputs, samples.targets), signature.preprocessing
    if rule.stored_size:
        for start in range(0, len(samples), rows):
            yield stored.map(itemgetter(samples.rows[start : start + rows]))
        return
    tiles = _iterate_tiles(samples, rule.size)
    while batch := list(itertools.islice(tiles, rows)):
        yield cut_tiles(stored, batch, signature)


def compute_answers(batch: Batch, signature: Signature) -> dict[str, Array]:
    """Return each output's answers for the rows of a batch, at the network's size."""
    return {name: signature.outputs[name].compute_answers(outputs.values) for name, outputs in batch.items()}


def iterate_full_size_answers(
    batches: Iterable[Batch], samples: Samples, signature: Signature
) -> Iterator[dict[str, Array]]:
    """Yield each sample's answers by output, for its image as it was before any resizing."""
    if not signature.preprocessing.stored_size:
        yield from group_by_sample((compute_answers(b, signature) for b in batches), samples, signature)
        return
    assert samples.sizes is not None
    resizer, sizes = ImageResizer(signature.preprocessing), samples.sizes[samples.rows]
    for batch in batches:
        count = len(next(iter(batch.values())).values)
        answers = {
            name: signature.outputs[name].compute_full_size_answers(outputs.values, sizes[:count], resizer)
            for name, outputs in batch.items()
        }
        yield from _split_rows(answers)
        sizes = sizes[count:]


def group_by_sample(
    answers: Iterable[Mapping[str, Array]], samples: Samples, signature: Signature
) -> Iterator[dict[str, Array]]:
    """Yield each sample's answers by output, from the answers to `iterate_batches`."""
    rows, rule = itertools.chain.from_iterable(map(_split_rows, answers)), signature.preprocessing
    if rule.stored_size:
        yield from rows
        return
    for sample in samples.rows:
        size = samples.x[sample].shape[:2]
        tiles = list(zip(_plan_tiles(size, rule.size), rows))
        yield {
            name: task.kind.join_tiles(((tile, row[name]) for tile, row in tiles), size)
            for name, task in signature.outputs.items()
        }


def group_into_blocks(
    answers: Iterable[Mapping[str, Array]], samples: Samples, signature: Signature
) -> Iterator[Mapping[str, Array]]:
    """Yield arrays of whole samples' answers: a batch at a time, or a tiled image at a time."""
    if signature.preprocessing.stored_size:
        yield from answers
        return
    for sample in group_by_sample(answers, samples, signature):
        yield {name: answer[None] for name, answer in sample.items()}


def group_by_output(
    answers: Sequence[Mapping[str, Array]], samples: Samples, signature: Signature
) -> dict[str, SampleArrays]:
    """Return each output's answers for all samples, from the answers to `iterate_batches`."""
    if signature.preprocessing.stored_size:
        return {name: np.concatenate([batch[name] for batch in answers]) for name in signature.outputs}
    joined = list(group_by_sample(answers, samples, signature))
    return {name: [sample[name] for sample in joined] for name in signature.outputs}


def _split_rows(batch: Mapping[str, Iterable[Array]]) -> Iterator[dict[str, Array]]:
    return (dict(zip(batch, row)) for row in zip(*batch.values()))


def _iterate_tiles(samples: Samples, tile_size: Size) -> Iterator[tuple[int, Tile]]:
    for sample in samples.rows:
        for tile in _plan_tiles(samples.x[sample].shape[:2], tile_size):
            yield sample, tile


def _plan_tiles(size: Size, tile_size: Size) -> list[Tile]:
    """Return overlapping tiles whose kept parts cover each pixel of an image once."""
    rows, columns = map(plan_axis, size, tile_size)
    return [Tile((y.start, x.start), (y.kept, x.kept), (y.place, x.place)) for y in rows for x in columns]


def plan_axis(length: int, side: int) -> list[Span]:
    """Return the tiles along one axis. Each answers for the pixels up to the middle of its overlaps."""
    last = max(length - side, 0)
    starts = [*range(0, last, side - 2 * (side // MARGIN)), last]
    middles = [(start + side + following) // 2 for start, following in itertools.pairwise(starts)]
    begins, ends = [0, *middles], [*middles, length]
    return [
        Span(start, slice(begin - start, end - start), slice(begin, end))
        for start, begin, end in zip(starts, begins, ends)
    ]
