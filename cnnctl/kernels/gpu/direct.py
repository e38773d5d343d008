"""Depthwise convolutions and those with tiny groups, as maps: they have too few products to share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from cnnctl.graph.expr import Expr, Value, const, indices, where
from cnnctl.graph.maths import clamp, minimum
from cnnctl.graph.ops import Conv, Geometry, Map, Store
from cnnctl.graph.tensor import Tensor

MOST_SOURCES = 8
MOST_TERMS = 128
MOST_STORED_TAPS = 9

Tap = tuple[Value, Expr, Expr]  # its number, the clamped position that it meets, and whether that exists


def objection(conv: Conv) -> str | None:
    g = conv.geometry
    sources = (g.out_channels if conv.kind == "backward_data" else g.in_channels) // g.groups
    if sources > MOST_SOURCES or sources * math.prod(g.kernel) > MOST_TERMS:
        return f"needs a result to sum {MOST_SOURCES} channels and {MOST_TERMS} products at most"
    return None


def direct_map(conv: Conv) -> Map:
    (a, b), (out,) = (operand.attr for operand in conv.operands), conv.writes
    if conv.kind == "backward_filter":
        return _filter_gradient(conv, a, b, out)
    g, (n, h, w, c) = conv.geometry, indices(out.shape)
    forward, inputs, outputs = conv.kind == "forward", g.in_channels // g.groups, g.out_channels // g.groups
    sources, results = (inputs, outputs) if forward else (outputs, inputs)
    taps = _taps_of_output if forward else _taps_of_input
    total = const(0, conv.dtype)
    for (i, y, y_ok), (j, x, x_ok) in itertools.product(taps(g, 0, h), taps(g, 1, w)):
        for s in range(sources):
            source = c // results * sources + s
            weight = b.at(i, j, s, c) if forward else b.at(i, j, c % results, source)
            total += where(y_ok & x_ok, a.at(n, y, x, source), 0) * weight
    return Map(out.shape, (Store(out, total),), conv.layer)


def _filter_gradient(conv: Conv, x: Tensor, dy: Tensor, dw: Tensor) -> Map:
    """A store for each tap reads the gradient once. A larger kernel has one for each of its rows."""
    g = conv.geometry
    columns = 1 if math.prod(g.kernel) <= MOST_STORED_TAPS else g.kernel[1]
    kept = (columns, *g.filter_shape[2:])
    shape = (g.batch, *g.out_size, *kept)
    n, h, w, column, s, c = indices(shape)
    source = c // (g.out_channels // g.groups) * kept[1] + s
    stores = []
    for place, (i, j) in enumerate(itertools.product(range(g.kernel[0]), range(0, g.kernel[1], columns))):
        (_, row, row_ok), (_, at, at_ok) = _tap(g, 0, h, i), _tap(g, 1, w, column + j)
        product = where(row_ok & at_ok, x.at(n, row, at, source), 0) * dy.at(n, h, w, c)
        stores.append(Store(dw.view(kept, place * math.prod(kept)), product, "sum"))
    return Map(shape, tuple(stores), conv.layer)


def _tap(g: Geometry, axis: int, output: Expr, tap: Value) -> Tap:
    position = output * g.stride[axis] + tap * g.dilation[axis] - g.padding[axis]
    return tap, clamp(position, 0, g.size[axis] - 1), (position >= 0) & (position < g.size[axis])


def _taps_of_output(g: Geometry, axis: int, output: Expr) -> Iterator[Tap]:
    return (_tap(g, axis, output, tap) for tap in range(g.kernel[axis]))


def _taps_of_input(g: Geometry, axis: int, position: Expr) -> Iterator[Tap]:
    """Without dilation, only every `stride`-th tap needs asking."""
    kernel, stride, dilation, size = g.kernel[axis], g.stride[axis], g.dilation[axis], g.out_size[axis]
    padded, step = position + g.padding[axis], stride if dilation == 1 else 1
    for first in range(0, kernel, step):
        tap = padded % step + first
        reach = padded - tap * dilation
        inside = clamp(reach, 0, (size - 1) * stride)
        meets = (tap < kernel) & reach.equals(inside) & (inside % stride).equals(0)
        yield minimum(tap, kernel - 1), inside // stride, meets
