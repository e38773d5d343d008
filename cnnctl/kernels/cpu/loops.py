"""Strip-mined loops, for sizes that are not a multiple of the vector or tile width.

The `loop_` generators of the CPU templates yield from inside an open kernel loop. So the body of

    for offset, width in loop_strips(k, 35, 16): ...

is traced twice. The first time, `width` is 16, in a kernel loop over the offsets 0 and 16. The second time,
`width` is 3, for the remainder at offset 32. Each width is a Python integer, so no code needs a mask.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from cnnctl.graph.expr import Expr, Value, as_index, index, split_constant, walk
from cnnctl.graph.maths import minimum
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.sizes import balance_block_size, ceil_div

Strips = Iterator[tuple[Expr, int]]  # These are the offset and the width of each strip.


def loop_strips(k: Kernel, total: int, size: int, start: Value = 0, length: int | None = None) -> Strips:
    """Loop over `range(total)` in strips of `size` elements, of which the last may be narrower.

    With `start` and `length`, loop over only that part of the range, and count the offsets from `start`.
    Both must be multiples of `size`, unless they describe the whole range.
    """
    start, length = as_index(start), total if length is None else length
    remainder = total % size
    full_end = total - remainder
    if full_end:
        always_fits = not remainder and total % length == 0
        with k.loop(length if always_fits else minimum(full_end - start, length), size) as offset:
            yield offset, size
    if remainder:
        with k.when(start + length > full_end):
            yield full_end - start, remainder


def loop_balanced_strips(k: Kernel, total: int, limit: int) -> Strips:
    """Loop over `range(total)` in the fewest strips of at most `limit`, with widths as equal as possible.

    For example, 25 with a limit of 12 gives 9, 8 and 8. Each width is compiled as a function of its own.
    """
    size = balance_block_size(total, limit)
    wide_strips = total - (size - 1) * ceil_div(total, size)
    wide_end = wide_strips * size
    with k.routine(), k.loop(wide_end, size) as offset:
        yield offset, size
    if wide_end < total:
        with k.routine(), k.loop(total, size - 1, wide_end) as offset:
            yield offset, size - 1


def loop_segments(k: Kernel, formulas: Sequence[Expr], axis: int, size: int, lanes: int) -> Strips:
    """Loop over an axis in vectors, starting anew wherever the formulas switch between cases.

    A concatenation reads `where(c < 11, a[c], b[c - 11])`. If no vector straddles channel 11, then the
    comparison is a constant in each loop, and each side is loaded in whole vectors instead of lane by lane.
    """
    boundaries = {0, size}
    if size > lanes:
        boundaries.update(_find_switch_points(formulas, index(axis, size)))
    for start, stop in itertools.pairwise(sorted(boundaries)):
        for offset, width in loop_strips(k, stop - start, lanes):
            yield offset + start, width


def _find_switch_points(formulas: Sequence[Expr], position: Expr) -> Iterator[int]:
    """Yield each value of `position` at which one of its comparisons with a constant changes its result."""
    for expr in walk(formulas):
        if expr.op in ("lt", "le"):
            (left, left_shift), (right, right_shift) = map(split_constant, expr.args)
            if left is position and right.op == "const":
                yield right.attr - left_shift + (expr.op == "le")
            elif right is position and left.op == "const":
                yield left.attr - right_shift + (expr.op == "lt")


@contextlib.contextmanager
def loop_nest(k: Kernel, extents: Sequence[Value]) -> Iterator[list[Expr]]:
    """Open one loop for each extent, outermost first, and give their counters."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(k.loop(extent)) for extent in extents]


def clip_extent(extent: int, origin: Expr, size: int) -> Value:
    """Return how much of the block at `origin` lies inside an axis of `size`, cut into blocks of `extent`."""
    return extent if size % extent == 0 else minimum(size - origin, extent)
