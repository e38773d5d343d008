"""What a run remembers of its data: the side of each sample, and the samples that trained its weights."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from cnnctl.data.samples import Array, Samples
from cnnctl.data.split.components import count_earlier_equals, flag_templates


class Side(IntEnum):
    """Checkpoints store these numbers."""

    unused = 0
    train = 1
    val = 2
    test = 3


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """The samples that have trained some weights, in their own run and in the runs that it started from."""

    keys: Array = field(default_factory=lambda: np.empty(0, np.uint64))  # see `compute_content_keys`
    names: frozenset[str] = frozenset()  # A run of 0.2.0 has only names. See `shorten_name`.

    def __bool__(self) -> bool:
        return bool(len(self.keys) or self.names)

    def flag(self, samples: Samples) -> Array:
        """Say for each of the samples whether it is one of these."""
        flags: Array = np.zeros(len(samples), bool)
        if len(self.keys):
            for keys in compute_content_keys(samples):
                is_known = np.isin(keys, self.keys)
                flags |= is_known & ~flag_templates(keys) if len(samples.inputs) > 1 else is_known
        if self.names:
            flags |= [shorten_name(samples.name(row)) in self.names for row in samples.rows.tolist()]
        return flags

    def add(self, samples: Samples) -> TrainedOn:
        keys = np.sort(np.concatenate([self.keys, compute_content_keys(samples).ravel()]))
        is_first = np.append(True, keys[1:] != keys[:-1])
        return TrainedOn(keys[is_first[: len(keys)]])


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """The split that a checkpoint stores, and the samples that its weights were trained on.

    With this, a run gets its own split again, whatever the release that reads it would draw.
    """

    sides: Array | None  # a `Side` for each readable sample of data.train, or None if they were not stored
    trained_on: TrainedOn = field(default_factory=TrainedOn)
    # If samples of data.val or data.test are left out, this has a `Side` for each readable sample of those.
    other_sides: Array | None = None


def compute_content_keys(samples: Samples) -> Array:
    """Return (keys, samples) digests, any of which identifies a sample under any name and in any place.

    An image has the digest of its file, which holds at any data.size, and that of its stored pixels, which
    holds in any file format. Equal rows of a table are told apart by the order in which they occur.
    """
    images = find_image_inputs(samples)
    if not images:
        return (samples.digests + count_earlier_equals(samples.digests).astype(np.uint64))[None, samples.rows]
    digests = [
        each[name][samples.rows] for each in (samples.identities, samples.input_digests) for name in images
    ]
    return np.stack(digests)


def find_image_inputs(samples: Samples) -> list[str]:
    """Name the inputs that are images, and not rows of features."""
    return [name for name in samples.inputs if samples.image(name, samples.rows[0]).shape[:2] != (1, 1)]


def shorten_name(name: str) -> str:
    """Keep a file's name and its folder's, which stay the same when a data set is moved."""
    return "/".join(name.split(os.sep)[-2:])  # noqa: PTH206 - Path is slow
