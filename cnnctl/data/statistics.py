"""Each channel's mean and standard deviation over the training set."""

from __future__ import annotations

import numpy as np

from cnnctl.data.samples import Array, Samples

BLOCK = 2**16  # values at a time, so that their float64 copies stay in the processor's cache


def channel_statistics(samples: Samples, scale: float) -> tuple[Array, Array]:
    """A constant channel has a deviation of one, so that it is normalised to zero."""
    x, channels = np.asarray(samples.x), samples.x.shape[3]
    flat, step = x.reshape(len(x), -1), max(1, BLOCK // x[0].size)
    # Sums about a value from the data survive a mean that is large beside the spread.
    pivot = x[samples.rows[0], x.shape[1] // 2, x.shape[2] // 2].astype(np.float64)
    pivots = np.tile(pivot, flat.shape[1] // channels)
    sums = np.zeros((2, flat.shape[1]))
    for start in range(0, len(samples), step):
        block = flat[samples.rows[start : start + step]].astype(np.float64)
        block -= pivots
        sums[0] += block.sum(axis=0)
        sums[1] += np.einsum("ij,ij->j", block, block)
    mean, square = sums.reshape(2, -1, channels).mean(axis=1) / len(samples)
    std = np.sqrt(np.maximum(square - mean**2, 0)) * scale
    return (pivot + mean) * scale, np.where(std > np.finfo(np.float32).tiny, std, 1)
