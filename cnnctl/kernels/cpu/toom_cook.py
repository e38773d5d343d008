"""The matrices of Winograd's convolutions, for any kernel size and stride.

Along one axis, a tile's results are `results @ ((filters @ taps) * (sources @ window))`. The matrices
come from evaluating polynomials at a few points and at infinity.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cnnctl.kernels.cpu.slides import Slide

Matrix = NDArray[np.float64]

# The finite points for each number of products. Opposite pairs halve a transform's work, and points
# near 1 and its reciprocals keep rounding errors small; past eight products they grow too large for float32.
POINTS: dict[int, tuple[float, ...]] = {
    2: (0,),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 0.625, -0.625, 1.5, -1.5, 1),
    8: (0, 1, -1, 2, -2, 0.5, -0.5),
}


@dataclass(frozen=True, eq=False)
class Scheme:
    sources: Matrix  # products by window pixels
    filters: Matrix  # products by taps
    results: Matrix  # results by products


@functools.cache
def longest_strand(slide: Slide) -> int:
    return max(map(len, _strands(slide).values()))


def most_taps(cells: int) -> int:
    """That one correlation takes, for a tile of so many cells."""
    return max(POINTS) + 1 - cells


def products(slides: Sequence[Slide], tile: Sequence[int]) -> int:
    return math.prod(len(scheme(slide, cells).sources) for slide, cells in zip(slides, tile))


@functools.cache
def scheme(slide: Slide, cells: int) -> Scheme:
    """For a tile of so many cells, as a sum of plain correlations.

    A stride splits the taps into strands, and a strand that is too long for the tile is cut into runs.
    """
    sources, filters, results = [], [], []
    for (phase, _), strand in _strands(slide).items():
        for run in np.array_split(strand, math.ceil(len(strand) / most_taps(cells))):
            (pixels, taps), plain = run.T, _correlation(cells, len(run))
            window = pixels[0] + slide.step * np.arange(cells + len(run) - 1)
            sources.append(plain.sources @ np.eye(slide.span(cells))[window])
            filters.append(plain.filters @ np.eye(slide.kernel)[taps])
            results.append(np.eye(cells * slide.phases)[:, phase :: slide.phases] @ plain.results)
    return Scheme(np.vstack(sources), np.vstack(filters), np.hstack(results))


def _strands(slide: Slide) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """The (window pixel, tap) pairs of each phase whose pixels are a whole number of steps apart."""
    strands = defaultdict(list)
    for phase, tap, pixel in sorted(slide.taps(), key=lambda meeting: meeting[2]):
        strands[phase, pixel % slide.step].append((pixel, tap))
    return strands


def _correlation(results: int, taps: int) -> Scheme:
    if taps == 1:
        return Scheme(np.eye(results), np.ones((results, 1)), np.eye(results))
    points = np.array(POINTS[results + taps - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    sources = [np.append(np.atleast_1d(np.poly(rest))[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others)] + [1])

    def evaluation(terms: int) -> Matrix:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return Scheme(np.array(sources), evaluation(taps) / scales[:, None], evaluation(results).T)
