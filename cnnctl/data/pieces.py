"""Samples as a trained network takes them, whole or tile by tile, and its answers put together again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TypeAlias

import numpy as np

from cnnctl.data.assembly import Fields
from cnnctl.data.masks import Tile, tiles
from cnnctl.data.preprocessing import Decoding
from cnnctl.data.samples import Array, Samples
from cnnctl.tasks.masks import IGNORED

Answers: TypeAlias = "Array | list[Array]"  # one for each sample; whole masks differ in size


def count_pieces(samples: Samples, rule: Decoding) -> int:
    return sum(1 for _ in _tiled(samples, rule)) if rule.resize == "patch" else len(samples)


def batches(samples: Samples, rule: Decoding, rows: int) -> Iterator[Fields[Array]]:
    """A tile's mask ignores the pixels for which another tile answers, so that each counts once."""
    stored = Fields(samples.inputs, samples.targets)
    if rule.resize != "patch":
        for start in range(0, len(samples), rows):
            yield stored.map(itemgetter(samples.rows[start : start + rows]))
        return
    pieces = _tiled(samples, rule)
    while batch := list(itertools.islice(pieces, rows)):
        yield Fields(
            {
                name: np.stack([x[row][tile.window] for row, tile in batch])
                for name, x in stored.inputs.items()
            },
            {
                name: np.stack([_kept(y[row], tile) for row, tile in batch])
                for name, y in stored.targets.items()
            },
        )


def by_sample(
    answers: Iterable[Mapping[str, Array]], samples: Samples, rule: Decoding
) -> Iterator[dict[str, Array]]:
    """From each output's answers to `batches`."""
    pieces = (dict(zip(batch, row)) for batch in answers for row in zip(*batch.values()))
    if rule.resize != "patch":
        yield from pieces
        return
    assert samples.sizes is not None
    for size in samples.sizes[samples.rows]:
        masks: dict[str, Array] = {}
        for tile, piece in zip(tiles(size, rule.size), pieces):
            for name, classes in piece.items():
                masks.setdefault(name, np.empty(size, np.uint8))[tile.place] = classes[tile.kept]
        yield masks


def by_output(answers: Sequence[Mapping[str, Array]], samples: Samples, rule: Decoding) -> dict[str, Answers]:
    """The same, for all samples at once."""
    if rule.resize != "patch":
        return {name: np.concatenate([batch[name] for batch in answers]) for name in answers[0]}
    whole = list(by_sample(answers, samples, rule))
    return {name: [masks[name] for masks in whole] for name in answers[0]}


def _tiled(samples: Samples, rule: Decoding) -> Iterator[tuple[int, Tile]]:
    assert samples.sizes is not None
    return ((row, tile) for row in samples.rows for tile in tiles(samples.sizes[row], rule.size))


def _kept(mask: Array, tile: Tile) -> Array:
    part = np.full_like(mask[tile.window], IGNORED)
    part[tile.kept] = mask[tile.place]
    return part
