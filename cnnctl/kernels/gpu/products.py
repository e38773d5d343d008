"""Each pass of a convolution as a stack of matrix products whose operands are never written out."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from cnnctl.graph.expr import NEVER, Expr, as_index, where
from cnnctl.graph.maths import maximum
from cnnctl.graph.ops import Conv, Geometry
from cnnctl.graph.tensor import flat_offset, unravel
from cnnctl.kernels.sizes import ceil_div


class Element(NamedTuple):
    """Of a tensor. One that does not exist, being padding, reads as zero and is not written."""

    offset: Expr
    exists: Expr = ~NEVER


class Layout(NamedTuple):
    """Which way an operand lies in memory, and in runs of how many elements."""

    along_depth: bool
    run: int


class Products(ABC):
    """`count` products of `rows` by `depth` and `depth` by `columns`. A result's row is one run."""

    count: int
    rows: int
    columns: int
    depth: int  # the greatest
    layouts: tuple[Layout, Layout]

    def __init__(self, g: Geometry) -> None:
        self.g, self.inputs, self.outputs = g, g.in_channels // g.groups, g.out_channels // g.groups

    def depth_of(self, product: Expr) -> Expr:
        return as_index(self.depth)

    @abstractmethod
    def left(self, product: Expr, row: Expr, k: Expr) -> Element: ...

    @abstractmethod
    def right(self, product: Expr, column: Expr, k: Expr) -> Element: ...

    @abstractmethod
    def result(self, product: Expr, row: Expr, column: Expr) -> Element: ...

    def patch(self, group: Expr, pixel: Expr, weight: Expr) -> Element:
        """The input that one of a filter's weights meets at one of the output's pixels."""
        g = self.g
        (n, *output), (*taps, c) = unravel(pixel, (g.batch, *g.out_size)), unravel(weight, g.filter_shape[:3])
        y, x = (o * s + t * d - p for o, s, t, d, p in zip(output, g.stride, taps, g.dilation, g.padding))
        return Element(flat_offset(g.input_shape, (n, y, x, group * self.inputs + c)), _inside(y, x, g.size))

    def by_output_channel(self, group: Expr, line: Expr, channel: Expr) -> Element:
        """Of the filters or the output, which both end in those channels."""
        return Element(line * self.g.out_channels + group * self.outputs + channel)


class Forward(Products):
    """Pixels by output channels, over a filter's weights."""

    def __init__(self, g: Geometry) -> None:
        super().__init__(g)
        self.count, self.rows, self.columns = g.groups, g.batch * math.prod(g.out_size), self.outputs
        self.depth = math.prod(g.filter_shape[:3])
        self.layouts = Layout(True, self.inputs), Layout(False, self.outputs)

    def left(self, product: Expr, row: Expr, k: Expr) -> Element:
        return self.patch(product, row, k)

    def right(self, product: Expr, column: Expr, k: Expr) -> Element:
        return self.by_output_channel(product, k, column)

    def result(self, product: Expr, row: Expr, column: Expr) -> Element:
        return self.by_output_channel(product, row, column)


class BackwardFilter(Forward):
    """A filter's weights by output channels, over pixels."""

    def __init__(self, g: Geometry) -> None:
        super().__init__(g)
        self.rows, self.depth = self.depth, self.rows
        self.layouts = Layout(False, self.inputs), Layout(False, self.outputs)

    def left(self, product: Expr, row: Expr, k: Expr) -> Element:
        return self.patch(product, k, row)


class _Phase(NamedTuple):
    """Along one axis, the inputs at one remainder of the stride. All meet the same taps, evenly spaced."""

    remainder: Expr
    taps: Expr
    first_tap: Expr
    first_output: Expr  # that the first input's first tap comes from


class BackwardData(Products):
    """Pixels by input channels, with a product for each phase of the stride, so that none is with a zero."""

    def __init__(self, g: Geometry) -> None:
        super().__init__(g)
        self.sides = tuple(map(ceil_div, g.size, g.stride))
        self.tap_steps = [s // math.gcd(s, d) for s, d in zip(g.stride, g.dilation)]
        self.count, self.columns = g.groups * math.prod(g.stride), self.inputs
        self.rows = g.batch * math.prod(self.sides)
        self.depth = math.prod(map(ceil_div, g.kernel, self.tap_steps)) * self.outputs
        self.layouts = Layout(True, self.outputs), Layout(True, self.outputs)

    def _parts(self, product: Expr) -> tuple[Expr, _Phase, _Phase]:
        group, *remainders = unravel(product, (self.g.groups, *self.g.stride))
        return group, self._phase(0, remainders[0]), self._phase(1, remainders[1])

    def _phase(self, axis: int, remainder: Expr) -> _Phase:
        g, lines = self.g, []
        for r in range(g.stride[axis]):
            reaches = {tap: r + g.padding[axis] - tap * g.dilation[axis] for tap in range(g.kernel[axis])}
            taps = [tap for tap, reach in reaches.items() if reach % g.stride[axis] == 0]
            lines.append((len(taps), taps[0], reaches[taps[0]] // g.stride[axis]) if taps else (0, 0, 0))
        return _Phase(remainder, *(_looked_up(column, remainder) for column in zip(*lines)))

    def _term(self, k: Expr, across: _Phase) -> tuple[Expr, Expr, Expr]:
        """Which of the phase's taps, down and across, and which output channel."""
        tap, width = k // self.outputs, maximum(across.taps, 1)
        return tap // width, tap % width, k % self.outputs

    def depth_of(self, product: Expr) -> Expr:
        _, down, across = self._parts(product)
        return down.taps * across.taps * self.outputs

    def left(self, product: Expr, row: Expr, k: Expr) -> Element:
        g, (group, *phases) = self.g, self._parts(product)
        (n, *cell), (*taps, c) = unravel(row, (g.batch, *self.sides)), self._term(k, phases[1])
        steps = [step * d // s for step, d, s in zip(self.tap_steps, g.dilation, g.stride)]
        y, x = (i + phase.first_output - tap * step for i, phase, tap, step in zip(cell, phases, taps, steps))
        offset = flat_offset(g.output_shape, (n, y, x, group * self.outputs + c))
        return Element(offset, _inside(y, x, g.out_size))

    def right(self, product: Expr, column: Expr, k: Expr) -> Element:
        group, *phases = self._parts(product)
        *taps, c = self._term(k, phases[1])
        i, j = (phase.first_tap + tap * step for phase, tap, step in zip(phases, taps, self.tap_steps))
        return Element(flat_offset(self.g.filter_shape, (i, j, column, group * self.outputs + c)))

    def result(self, product: Expr, row: Expr, column: Expr) -> Element:
        g, (group, *phases) = self.g, self._parts(product)
        n, *cell = unravel(row, (g.batch, *self.sides))
        y, x = (i * stride + phase.remainder for i, stride, phase in zip(cell, g.stride, phases))
        offset = flat_offset(g.input_shape, (n, y, x, group * self.inputs + column))
        return Element(offset, _inside(y, x, g.size))


def products(conv: Conv) -> Products:
    if conv.kind == "backward_data":
        return BackwardData(conv.geometry)
    return Forward(conv.geometry) if conv.kind == "forward" else BackwardFilter(conv.geometry)


def _inside(y: Expr, x: Expr, size: Sequence[int]) -> Expr:
    return (y >= 0) & (y < size[0]) & (x >= 0) & (x < size[1])


def _looked_up(values: Sequence[int], place: Expr) -> Expr:
    found = as_index(values[0])
    for i, value in enumerate(values[1:], 1):
        found = where(place.equals(i), value, found)
    return found
