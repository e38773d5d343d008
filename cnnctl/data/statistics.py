"""Each channel's mean and standard deviation over the training set."""

from __future__ import annotations

import numpy as np

from cnnctl.data.samples import Array, Samples

BLOCK = 2**16  # values at a time, so that their float64 copies stay in the processor's cache
ENOUGH = 2**26  # values; more would hardly change the result


def channel_statistics(samples: Samples, scale: float) -> tuple[Array, Array]:
    """A constant channel has a deviation of one, so that it is normalised to zero."""
    x, channels = _thinned(np.asarray(samples.x), len(samples)), samples.x.shape[3]
    step = max(1, BLOCK // x[0].size)
    # Sums about a value from the data survive a mean that is large beside the spread.
    pivot = x[samples.rows[0], x.shape[1] // 2, x.shape[2] // 2].astype(np.float64)
    pivots = np.tile(pivot, x[0].size // channels)
    sums = np.zeros((2, x[0].size))
    for start in range(0, len(samples), step):
        block = x[samples.rows[start : start + step]].reshape(-1, len(pivots)).astype(np.float64)
        block -= pivots
        sums[0] += block.sum(axis=0)
        sums[1] += np.einsum("ij,ij->j", block, block)
    mean, square = sums.reshape(2, -1, channels).mean(axis=1) / len(samples)
    std = np.sqrt(np.maximum(square - mean**2, 0)) * scale
    return (pivot + mean) * scale, np.where(std > np.finfo(np.float32).tiny, std, 1)


def _thinned(x: Array, count: int) -> Array:
    """Of a large set, evenly spaced lines of every image. An odd spacing takes both fields of a video."""
    spacing = min(count * x[0].size // ENOUGH, x.shape[1] // 8) | 1
    return x[:, spacing // 2 :: spacing]
