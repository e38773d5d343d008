"""Max and average pooling, written as maps. Each backward pass is a gather, so it needs no atomic adds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, const, indices
from cnnctl.graph.maths import clamp, maximum, minimum, where
from cnnctl.graph.tensor import Shape, Tensor

MAX_UNROLLED_TAPS = 16  # A larger window is pooled along one axis at a time.

# The number of a tap within its window, a position clamped into bounds, and whether it really is in bounds.
Tap = tuple[Expr, Expr, Expr]


@dataclass(frozen=True)
class Window:
    """A window that slides along one axis of `size` elements."""

    size: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    ceil_mode: bool = False  # The last window may reach past the padding, if it starts before that.
    counts_padding: bool = True  # Whether padding counts as zeros in a mean, or is left out of it.

    @property
    def count(self) -> int:
        """The number of positions that the window takes, which is the size of the output."""
        span = self.size + 2 * self.padding - self.kernel
        if not self.ceil_mode:
            return span // self.stride + 1
        return min(math.ceil(span / self.stride) + 1, math.ceil((self.size + self.padding) / self.stride))

    def count_covered(self, window: Expr) -> Expr:
        """Return the number of elements that one window's mean is taken over."""
        margin, start = self.padding if self.counts_padding else 0, window * self.stride - self.padding
        return minimum(start + self.kernel, self.size + margin) - maximum(start, -margin)

    @property
    def has_short_windows(self) -> bool:
        ends = (self.count_covered(const(window, DType.index)) for window in (0, self.count - 1))
        return not all(covered.is_const(self.kernel) for covered in ends)

    def list_inputs(self, window: Expr) -> Iterator[Tap]:
        """Yield the input elements that one window reads."""
        for tap in range(self.kernel):
            yield (
                const(tap, DType.index),
                *_clamp_position(window * self.stride + tap - self.padding, self.size),
            )

    def list_clamped_inputs(self, window: Expr) -> Iterator[Tap]:
        """Like `list_inputs`, but the nearest element and its tap stand in for each element of padding.

        That element is in the window too, so a maximum stays the same, and needs no mask.
        """
        for tap, position, exists in self.list_inputs(window):
            nearest = position + self.padding - window * self.stride
            yield (tap if exists.is_const(True) else nearest), position, exists

    def list_outputs(self, element: Expr) -> Iterator[Tap]:
        """Yield the windows that may read one input element."""
        last, phase = (element + self.padding) // self.stride, (element + self.padding) % self.stride
        for back in range(math.ceil(self.kernel / self.stride)):
            window, exists = _clamp_position(last - back, self.count)
            tap = phase + back * self.stride
            yield tap, window, exists & (tap < self.kernel)


def _clamp_position(position: Expr, size: int) -> tuple[Expr, Expr]:
    return clamp(position, 0, size - 1), (position >= 0) & (position < size)


Windows = tuple[Window, Window]
Listing = Callable[[Window, Expr], Iterator[Tap]]


def list_taps(windows: Windows, listing: Listing, shape: Shape) -> Iterator[tuple[Expr, list[Expr], Expr]]:
    """Apply `listing` along both spatial axes, and yield the taps in row-major order with NHWC positions."""
    (rows, columns), (n, h, w, c) = windows, indices(shape)
    for (i, y, y_ok), (j, x, x_ok) in itertools.product(listing(rows, h), listing(columns, w)):
        yield (i * columns.kernel + j).to(DType.int32), [n, y, x, c], y_ok & x_ok


def _compute_pooled_shape(x: Tensor, windows: Windows) -> Shape:
    return (x.shape[0], windows[0].count, windows[1].count, x.shape[3])


def _sum_valid(terms: Iterator[tuple[Expr, Expr]]) -> Expr:
    first, *rest = (where(is_valid, value, 0) for is_valid, value in terms)
    return sum(rest, first)


def _max_pool(graph: Graph, x: Tensor, windows: Windows) -> Tensor:
    shape, taps = _compute_pooled_shape(x, windows), windows[0].kernel * windows[1].kernel
    (best_tap, position, _), *others = list_taps(windows, Window.list_clamped_inputs, shape)
    best = x.at(*position)
    for tap, position, _ in others:
        value = x.at(*position)
        # As in PyTorch, the first of several equal values wins, and a NaN beats every number.
        better = ~(value <= best) & best.equals(best)
        best, best_tap = where(better, value, best), where(better, tap, best_tap)
    y = graph.tensor(shape, x.dtype)
    argmax = graph.tensor(shape, DType.uint8 if taps <= 256 else DType.int32)
    graph.assign({y: best, argmax: best_tap})

    def backward(dy: Tensor) -> list[Tensor]:
        covering = list_taps(windows, Window.list_outputs, x.shape)
        dx = _sum_valid((ok & argmax.at(*at).equals(tap), dy.at(*at)) for tap, at, ok in covering)
        return [graph.compute(x.shape, lambda *_: dx, x.dtype)]

    graph.differentiate_as([x], [y], backward)
    return y


def _avg_pool(graph: Graph, x: Tensor, windows: Windows) -> Tensor:
    def mean(source: Tensor, listing: Listing, shape: Shape) -> Tensor:
        total = _sum_valid((ok, source.at(*at)) for _, at, ok in list_taps(windows, listing, shape))
        return graph.compute(shape, lambda *_: total * (1 / (windows[0].kernel * windows[1].kernel)), x.dtype)

    y = mean(x, Window.list_inputs, _compute_pooled_shape(x, windows))
    graph.differentiate_as([x], [y], lambda dy: [mean(dy, Window.list_outputs, x.shape)])
    for axis, window in enumerate(windows, start=1):
        if window.has_short_windows:
            y = _rescale_short_windows(graph, y, axis, window)
    return y


def _rescale_short_windows(graph: Graph, y: Tensor, axis: int, window: Window) -> Tensor:
    """Turn each mean along an axis into the mean of only the elements that its window covers."""

    def rescale(*position: Expr) -> Expr:
        covered = window.count_covered(position[axis]).to(DType.int32).to(y.dtype.widened)
        return y.at(*position) * (window.kernel / covered)

    rescaled = graph.compute(y.shape, rescale, y.dtype)
    graph.differentiate_as([y], [rescaled], lambda dy: [_rescale_short_windows(graph, dy, axis, window)])
    return rescaled


def pool2d(graph: Graph, how: str, x: Tensor, windows: Windows) -> Tensor:
    """Pool by "max" or by "avg". Padding never wins a maximum."""
    run = {"max": _max_pool, "avg": _avg_pool}[how]
    rows, columns = windows
    if rows.kernel * columns.kernel <= MAX_UNROLLED_TAPS:
        return run(graph, x, (rows, columns))
    # Pooling along each row first picks the same one of several equal maxima as a single pass would.
    pooled_rows = run(graph, x, (Window(rows.size), columns))
    return run(graph, pooled_rows, (rows, Window(columns.count)))
