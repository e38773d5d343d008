"""Each input's mean and standard deviation, as the job, the weights or the training set give them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from cnnctl.data.preprocessing import Decoding, Expected, Preprocessing
from cnnctl.data.samples import Array, Indices, Samples
from cnnctl.data.spec import DataSpec, Normalize
from cnnctl.errors import InputError

BLOCK = 2**16  # values at a time, so that their float64 copies stay in the processor's cache
ENOUGH = 2**26  # values; more would hardly change the result


def normalised(
    spec: DataSpec,
    expected: Expected,
    decodings: Mapping[str, Decoding],
    columns: Mapping[str, tuple[str, ...]],
    train: Samples,
) -> dict[str, Preprocessing]:
    """Images that are stored alike are normalised alike, so that shared layers treat them alike."""
    measured = {
        name: _moments(spec, expected, each, train.inputs[name], train) for name, each in decodings.items()
    }
    rules = {}
    for name, decoding in decodings.items():
        alike = [name] if decoding.is_rows else [other for other in decodings if decodings[other] == decoding]
        mean, std = measured[name]
        if len(alike) > 1:
            means, stds = np.array([measured[other] for other in alike]).swapaxes(0, 1)
            mean, std = (
                means.mean(axis=0).tolist(),
                np.sqrt((stds**2).mean(axis=0) + means.var(axis=0)).tolist(),
            )
        rules[name] = Preprocessing(
            **decoding.model_dump(), mean=mean, std=std, columns=columns.get(name, ())
        )
    return rules


def _moments(
    spec: DataSpec, expected: Expected, decoding: Decoding, x: Array, train: Samples
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean: Sequence[float] | Array
    std: Sequence[float] | Array
    beside_images = decoding.is_rows and len(train.inputs) > 1  # what the job or the weights say is for those
    if isinstance(spec.normalize, Normalize) and not beside_images:
        mean, std = spec.normalize.mean, spec.normalize.std
    elif spec.normalize == "none" or decoding.percentiles:
        mean, std = [0], [1]
    elif expected.mean and expected.std and len(expected.mean) == decoding.channels and not beside_images:
        mean, std = expected.mean, expected.std
    else:
        mean, std = channel_statistics(
            x, train.rows, decoding.scale, train.sizes if decoding.resize == "patch" else None
        )
    if not {len(mean), len(std)} <= {1, decoding.channels}:
        raise InputError(
            f"data.normalize has {len(mean)} mean(s) and {len(std)} std(s) for images with "
            f"{decoding.channels} channel(s). Give one for each channel, or one for all."
        )
    means, stds = (tuple(np.broadcast_to(values, decoding.channels).tolist()) for values in (mean, std))
    return means, stds


def channel_statistics(x: Array, rows: Indices, scale: float, sizes: Indices | None) -> tuple[Array, Array]:
    """A constant channel has a deviation of one, so that it is normalised to zero.

    `sizes` are those of images that lie on a larger canvas, whose zeros do not count.
    """
    filled = 1 if sizes is None else sizes[rows].prod(axis=1).mean() / (x.shape[1] * x.shape[2])
    x, channels = _thinned(np.asarray(x), len(rows)), x.shape[3]
    step = max(1, BLOCK // x[0].size)
    # Sums about a value from the data survive a mean that is large beside the spread.
    pivot = x[rows[0], x.shape[1] // 2, x.shape[2] // 2].astype(np.float64) * (filled == 1)
    pivots = np.tile(pivot, x[0].size // channels)
    sums = np.zeros((2, x[0].size))
    for start in range(0, len(rows), step):
        block = x[rows[start : start + step]].reshape(-1, len(pivots)).astype(np.float64)
        block -= pivots
        sums[0] += block.sum(axis=0)
        sums[1] += np.einsum("ij,ij->j", block, block)
    mean, square = sums.reshape(2, -1, channels).mean(axis=1) / (len(rows) * filled)
    std = np.sqrt(np.maximum(square - mean**2, 0)) * scale
    return (pivot + mean) * scale, np.where(std > np.finfo(np.float32).tiny, std, 1)


def _thinned(x: Array, count: int) -> Array:
    """Of a large set, evenly spaced lines of every image. An odd spacing takes both fields of a video."""
    spacing = min(count * x[0].size // ENOUGH, x.shape[1] // 8) | 1
    return x[:, spacing // 2 :: spacing]
