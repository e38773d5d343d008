"""Digests that identify a sample, or a whole data set, by its content."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from cnnctl.data.ragged import cut_patch, is_ragged
from cnnctl.data.samples import Array, Indices, Samples
from cnnctl.tasks import Task
from cnnctl.tasks.masks import IGNORED

BLOCK = 2**24  # About this many bytes are copied at a time.


def hash_rows(x: Array) -> Array:
    """Return a 64-bit digest of each row, which is enough to tell a billion images apart."""
    if is_ragged(x):
        return np.fromiter(map(_hash_image, x), "S8", len(x)).view("<u8")
    content, length, sha256 = x.data.cast("B"), x[0].nbytes, hashlib.sha256
    each = (sha256(content[start : start + length]).digest() for start in range(0, len(content), length))
    return np.fromiter(each, "S8", len(x)).view("<u8")


def hash_table_rows(x: Array) -> Array:
    """Return 64 bits for each row of float64. SHA-256, called once for each short row, would be slow.

    Each value is mixed with a key for its column by SplitMix64's finaliser, and the results are summed.
    """
    bits = x.reshape(len(x), -1).view(np.uint64)
    keys = _mix(np.arange(1, bits.shape[1] + 1, dtype=np.uint64))
    blocks = np.array_split(bits, bits.size // 2**14 + 1)  # These stay in the processor's cache.
    return np.concatenate([_mix(block + keys).sum(axis=1) for block in blocks])


def _mix(bits: Array) -> Array:
    """Scramble these 64-bit integers in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def join_digests(inputs: Sequence[Array]) -> Array:
    """Return one digest for each sample of several inputs. The order of the inputs matters."""
    return reduce(lambda joint, own: joint * np.uint64(0x9E3779B97F4A7C15) + own, inputs)


def compute_fingerprint(splits: Mapping[str, Samples], tasks: Mapping[str, Task]) -> str:
    """Return a digest of all samples and their order. A run can resume only if this has not changed."""
    digest = hashlib.sha256(ascii([list(task.names) for task in tasks.values()]).encode())
    for name, samples in splits.items():
        parts = _describe_on_canvas(samples, samples.canvas) if samples.canvas else _describe(samples, tasks)
        digest.update(f"{name} {len(samples)} ".encode())
        for part in parts:
            digest.update(part)
    return digest.hexdigest()


def _hash_image(image: Array) -> bytes:
    digest = hashlib.sha256(repr(image.shape).encode())
    digest.update(np.ascontiguousarray(image).data)
    return digest.digest()


def _describe(samples: Samples, tasks: Mapping[str, Task]) -> Iterator[bytes]:
    """Yield the bytes that one split adds to the fingerprint."""
    yield str([(x.shape[1:], x.dtype.name) for x in samples.inputs.values()]).encode()
    yield samples.digests[samples.rows].tobytes()
    for name, y in samples.targets.items():
        yield from _describe_targets(tasks[name].kind.make_hashable(y), samples.rows)


def _describe_targets(y: Array, rows: Indices) -> Iterator[bytes]:
    if is_ragged(y):
        yield hash_rows(y[rows]).tobytes()
        return
    for block in np.array_split(rows, y.nbytes // BLOCK + 1):
        yield np.ascontiguousarray(y[block], y.dtype.newbyteorder("<")).tobytes()


def _describe_on_canvas(samples: Samples, canvas: tuple[int, int]) -> Iterator[bytes]:
    """Describe patch data as version 0.2.0 did, with each image and mask padded to the size of the canvas."""
    first = samples.x[samples.rows[0]]
    padded = np.empty((*canvas, first.shape[2]), first.dtype)
    yield str([(padded.shape, padded.dtype.name)]).encode()
    for row in samples.rows:
        cut_patch(samples.x[row], (0, 0), 0, padded)
        yield hash_rows(padded[None]).tobytes()
    padded = np.empty(canvas, np.uint8)
    for masks in samples.targets.values():
        for row in samples.rows:
            cut_patch(masks[row], (0, 0), IGNORED, padded)
            yield padded.tobytes()
