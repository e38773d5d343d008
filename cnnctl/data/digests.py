"""Identity by content: of each sample, and of a whole data set."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from cnnctl.data.samples import Array, Samples
from cnnctl.tasks import Task

BLOCK = 2**24  # bytes of targets that are copied at a time


def row_digests(x: Array) -> Array:
    """64 bits for each row: enough to tell a billion images apart."""
    content, length, sha256 = x.data.cast("B"), x[0].nbytes, hashlib.sha256
    each = (sha256(content[start : start + length]).digest() for start in range(0, len(content), length))
    return np.fromiter(each, "S8", len(x)).view("<u8")


def joint_digests(inputs: Sequence[Array]) -> Array:
    """Of samples that have several inputs, whose order counts."""
    return reduce(lambda joint, own: joint * np.uint64(0x9E3779B97F4A7C15) + own, inputs)


def fingerprint(splits: Mapping[str, Samples], tasks: Mapping[str, Task]) -> str:
    """Of what the network is shown, and in which order."""
    digest = hashlib.sha256(ascii([list(task.names) for task in tasks.values()]).encode())
    for name, samples in splits.items():
        shapes = [(x.shape[1:], x.dtype.name) for x in samples.inputs.values()]
        digest.update(f"{name} {len(samples)} {shapes}".encode() + samples.digests[samples.rows].tobytes())
        for y in samples.targets.values():
            for rows in np.array_split(samples.rows, y.nbytes // BLOCK + 1):
                digest.update(np.ascontiguousarray(y[rows], y.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
