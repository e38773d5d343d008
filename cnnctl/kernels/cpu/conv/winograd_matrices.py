"""Derives the matrices of Winograd's algorithm, by the Toom-Cook method, for any kernel size and stride.

Along one axis, F(m, r) computes m results of a filter g with r taps from a window d, in m + r - 1 products:

    y = A^T [(G g) * (B^T d)]

This is the transpose of multiplying two polynomials by evaluating them at m + r - 1 points and interpolating.
One of the points is infinity, which stands for the leading coefficient.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cnnctl.kernels.cpu.conv.axis import ConvAxis, Term

Matrix = NDArray[np.float64]

# These are the finite points for each number of products. Pairs p and -p halve the work of a transform, and
# points near 1 keep rounding errors small. With more than eight products, the errors are too large for
# float32.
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
class WinogradMatrices:
    """The three matrices of one axis."""

    source: Matrix  # B^T has the shape (products, window pixels).
    filter: Matrix  # G has the shape (products, taps).
    result: Matrix  # A^T has the shape (result pixels, products).


@functools.cache
def build_matrices(axis: ConvAxis, tile_size: int) -> WinogradMatrices:
    """Build the matrices for a tile that covers `tile_size` positions of the window along one axis.

    F(m, r) needs a stride of 1 and a short filter. So a strided filter is split into subfilters, and a long
    subfilter is cut into parts. Each part gets its own F(m, r), and their matrices are stacked.
    """
    window_pixels, taps = np.eye(axis.count_window_pixels(tile_size)), np.eye(axis.kernel)
    result_pixels = np.eye(tile_size * axis.phases)
    sources, filters, results = [], [], []
    for subfilter in _split_polyphase(axis):
        for part in np.array_split(subfilter, math.ceil(len(subfilter) / count_max_taps(tile_size))):
            matrices, first = _build_toom_cook(tile_size, len(part)), Term(*part[0])
            # Rows and columns of the identity matrices select the pixels and taps that belong to this part.
            pixels = first.pixel + axis.step * np.arange(tile_size + len(part) - 1)
            sources.append(matrices.source @ window_pixels[pixels])
            filters.append(matrices.filter @ taps[[Term(*term).tap for term in part]])
            results.append(result_pixels[:, first.phase :: axis.phases] @ matrices.result)
    return WinogradMatrices(np.vstack(sources), np.vstack(filters), np.hstack(results))


def count_products(axes: Sequence[ConvAxis], tile: Sequence[int]) -> int:
    """Count the multiplications that a two-dimensional tile needs for each pair of channels."""
    return math.prod(map(_count_axis_products, axes, tile))


@functools.cache
def _count_axis_products(axis: ConvAxis, tile_size: int) -> int:
    """Count the rows of B^T without building it. A part with r taps takes tile_size + r - 1 products."""
    taps = [len(subfilter) for subfilter in _split_polyphase(axis)]
    parts = sum(math.ceil(count / count_max_taps(tile_size)) for count in taps)
    return sum(taps) + parts * (tile_size - 1)


def count_max_taps(tile_size: int) -> int:
    """Return the largest r for which `POINTS` allows F(tile_size, r)."""
    return max(POINTS) + 1 - tile_size


@functools.cache
def count_subfilter_taps(axis: ConvAxis) -> int:
    """Count the taps of the longest subfilter that the axis's stride leaves."""
    return max(map(len, _split_polyphase(axis)))


def _split_polyphase(axis: ConvAxis) -> list[list[Term]]:
    """Split a strided filter into subfilters that each have stride 1, and return the terms of each.

    For example, five taps with stride 2 become taps 0, 2 and 4 on the even pixels and 1 and 3 on the odd
    ones.
    """
    subfilters = defaultdict(list)
    for term in sorted(axis.list_terms(), key=lambda term: term.pixel):
        subfilters[term.phase, term.pixel % axis.step].append(term)
    return list(subfilters.values())


def _build_toom_cook(results: int, taps: int) -> WinogradMatrices:
    """Build the matrices of F(results, taps).

    G and A evaluate polynomials at the points. B^T interpolates: its row for the point p holds the
    coefficients of the product of (x - q) over all other points q. That row's Lagrange denominator is moved
    into G, because filters are transformed less often than windows.
    """
    if taps == 1:
        return WinogradMatrices(np.eye(results), np.ones((results, 1)), np.eye(results))
    points = np.array(POINTS[results + taps - 1], float)
    source, denominators = np.zeros((len(points) + 1, len(points) + 1)), np.ones((len(points) + 1, 1))
    for i, point in enumerate(points):
        others = np.delete(points, i)
        source[i, :-1] = np.flip(np.poly(others))
        denominators[i] = np.prod(point - others)
    source[-1] = np.flip(np.poly(points))  # This row belongs to the point at infinity.
    filter_matrix = _build_vandermonde(points, taps) / denominators
    return WinogradMatrices(source, filter_matrix, _build_vandermonde(points, results).T)


def _build_vandermonde(points: Matrix, coefficients: int) -> Matrix:
    """Build the matrix that evaluates a polynomial at each point, and then at infinity."""
    return np.vstack([np.vander(points, coefficients, increasing=True), np.eye(coefficients)[-1]])
