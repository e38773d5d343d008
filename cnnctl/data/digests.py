"""Identity by content: of each sample, and of a whole data set."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from cnnctl.data.samples import Array, Samples


def row_digests(x: Array) -> Array:
    """64 bits for each row: enough to tell a billion images apart."""
    digests = bytearray()
    content, length = x.data.cast("B"), x[0].nbytes
    for start in range(0, len(content), length):
        digests += hashlib.sha256(content[start : start + length]).digest()[:8]
    return np.frombuffer(digests, "<u8")


def fingerprint(splits: Mapping[str, Samples], classes: Sequence[str]) -> str:
    """Of what the network is shown, and in which order."""
    digest = hashlib.sha256(ascii(list(classes)).encode())
    for name, samples in splits.items():
        digest.update(f"{name} {len(samples)} {samples.x.shape[1:]} {samples.x.dtype.name}".encode())
        digest.update(
            samples.digests[samples.rows].tobytes() + samples.y[samples.rows].astype("<i4").tobytes()
        )
    return digest.hexdigest()
