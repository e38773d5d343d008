"""Means and variances, for normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cnnctl.graph.builder import Graph
from cnnctl.graph.concatenation import compute_joined_shape, concatenate, list_starts
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, const, indices
from cnnctl.graph.maths import maximum, where
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Shape, Tensor


def compute_moments(graph: Graph, x: Tensor, to: Shape, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Record the mean and the biased variance of `x` over the axes that `to` broadcasts along.

    One pass over `x` is enough. With d = x - shift, and n values in each group:

        mean = shift + sum(d) / n
        variance = sum(d * d) / n - (sum(d) / n) ** 2

    The subtraction cancels badly if the mean of d is large. Where float64 is cheap, the sums are in float64
    and the shift is zero. Elsewhere the shift is one value of the group. bfloat16 needs none: rounding x to
    its 8 bits changes the variance by about mean ** 2 / 2 ** 20, which is more than the sums in float32 lose.

    `compiler/fusion/horizontal.py` fuses the sums into the op that produces `x`.

    If the batch axis is reduced, the scalar `rows` says how many leading rows are valid.
    """
    real, in_float64 = graph.precision.real, graph.precision.float64_sums
    wide = DType.float64 if in_float64 else real
    count, is_valid = _count_values(x, to, rows, wide)

    def shift(shape: Shape) -> Expr:
        return const(0, wide) if in_float64 or x.dtype is DType.bfloat16 else _load_shift(x, to, shape)

    deviation = where(is_valid, x.over(x.shape) - shift(x.shape).to(real), 0).to(wide)
    total, squares = graph.tensor(to, wide), graph.tensor(to, wide)
    sums = (Store(total, deviation, "sum"), Store(squares, deviation * deviation, "sum"))
    graph.ops.append(Map(x.shape, sums, graph.layer))

    mean, variance = graph.tensor(to, real), graph.tensor(to, real)
    offset = total.over(to) / count
    spread = maximum(squares.over(to) / count - offset * offset, 0)
    graph.assign({mean: shift(to) + offset, variance: spread})

    def per_value(gradient: Tensor | None, factor: int) -> Expr:
        if gradient is None:
            return const(0, real)
        return graph.map(lambda g: g * factor / count.to(real), gradient).over(x.shape)

    def backward(d_mean: Tensor | None, d_variance: Tensor | None) -> list[Tensor]:
        """dx = (x - mean) * 2 * d_variance / n + d_mean / n."""
        dx = (x.over(x.shape) - mean.over(x.shape)) * per_value(d_variance, 2) + per_value(d_mean, 1)
        return [graph.compute(x.shape, lambda *_: where(is_valid, dx, 0), x.dtype)]

    graph.differentiate_as([x], [mean, variance], backward)
    return mean, variance


def compute_batch_moments(graph: Graph, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Record the mean and the biased variance of each channel of `x`, unless the graph has them already.

    The moments of a concatenation are those of its parts, side by side. So a DenseNet sums each channel only
    once, however many batch norms read it, and it applies the gradients of those sums only once as well.
    """

    def reuse_or_compute(x: Tensor) -> tuple[Tensor, Tensor]:
        if x not in graph.batch_moments:
            graph.batch_moments[x] = compute_moments(graph, x, x.shape[3:], rows)
        return graph.batch_moments[x]

    if x in graph.concatenations and x not in graph.batch_moments:
        means, variances = zip(*map(reuse_or_compute, graph.concatenations[x]))
        graph.batch_moments[x] = _concatenate_vectors(graph, means), _concatenate_vectors(graph, variances)
    return reuse_or_compute(x)


def _concatenate_vectors(graph: Graph, parts: Sequence[Tensor]) -> Tensor:
    shape = compute_joined_shape(parts)
    # Fusion does not look through a view. It would otherwise nest the formulas of a whole block of layers.
    whole = graph.compute(shape, lambda _: concatenate(parts)).view(shape)
    ranges = [(part.shape, start) for part, start in zip(parts, list_starts(parts))]
    graph.differentiate_as(parts, [whole], lambda gradient: [gradient.view(*each) for each in ranges])
    return whole


def _count_values(x: Tensor, to: Shape, rows: Tensor | None, dtype: DType) -> tuple[Expr, Expr]:
    """Return the number of valid values in each group, and whether the current element of `x` is valid."""
    group_size = x.size // math.prod(to)
    if rows is None:
        return const(group_size, dtype), const(True, DType.bool)
    count = maximum(rows.at(), 1).to(dtype) * (group_size // x.shape[0])
    return count, indices(x.shape)[0] < rows.at()


def _load_shift(x: Tensor, to: Shape, shape: Shape) -> Expr:
    """Load one typical value of the current group, in an op that runs over `shape`.

    It comes from the first row, which is always valid, and from the middle, far from any padded border.
    """
    position: list[Value] = [0, *(size // 2 for size in x.shape[1:])]
    for axis in range(-len(to), 0):
        if to[axis] > 1:
            position[axis] = indices(shape)[axis]
    return x.at(*position)
