"""Maps, vectorised along their last axis."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, index, walk
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Shape, Tensor, unravel
from cnnctl.kernels.cpu.loops import ceil_div, clipped, even_size, nest, pieces
from cnnctl.kernels.cpu.recipe import Recipe
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.cpu.vectors import folded
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, Pointer
from cnnctl.kernels.reductions import combine, neutral, partial_results

SMALLEST_CHUNK = 1 << 13  # elements; less work than this does not pay for handing it to a thread
MOST_CHUNKS = 128
SHORT_REDUCTION = 256  # no chunk boundary cuts a reduction of at most this many terms


def map_recipes(op: Map, target: Target) -> list[Recipe]:
    template = _MapTemplate(op, target)
    recipe = Recipe(op.signature, template.trace, template.tensors, template.writes)
    return [recipe, *(later for finish in template.finish for later in map_recipes(finish, target))]


def write_stores(
    args: Arguments,
    op: Map,
    position: Sequence[Expr],
    lanes: int,
    accumulate: Callable[[Store, Expr], None],
    result: Expr | None = None,
    axis: int = -1,
) -> None:
    """One vector's worth of a map. Reduced values go to `accumulate`."""
    for store, value in zip(op.stores, args.evaluate(op.formulas, position, result, lanes, axis)):
        if store.reduce:
            accumulate(store, value)
        else:
            args.kernel.store(args.element(store.target, position), value, lanes)


def accumulate_at(k: Kernel, total: Pointer, store: Store, value: Expr, lanes: int) -> None:
    k.store(total, combine(store, k.load(total, lanes), value), lanes)


class _MapTemplate:
    """Each chunk is a box, which reduces into its own part of the partial results."""

    def __init__(self, op: Map, target: Target) -> None:
        self.op, self.shape = op, op.shape or (1,)
        self.lanes = target.lanes(DType.float32)
        self.axis = max((axis for axis, size in enumerate(self.shape) if size > 1), default=0)
        self.reduced = [kept < size for kept, size in zip(op.reduced_shape or self.shape, self.shape)]
        self.box = self._chunk_box()
        self.grid = tuple(map(ceil_div, self.shape, self.box))
        self.sums = [store for store in op.stores if store.reduce]
        self.parts: dict[Store, Tensor] = {}
        self.finish: list[Map] = []
        if self.sums:
            shape = tuple(
                n if reduced else size for n, size, reduced in zip(self.grid, self.shape, self.reduced)
            )
            parts, self.finish = partial_results(self.sums, shape, op.layer)
            self.parts = dict(zip(self.sums, parts))
        self.writes = [self.parts.get(store, store.target) for store in op.stores]
        self.tensors = list(dict.fromkeys(op.reads + self.writes))

    def _chunk_box(self) -> Shape:
        """Cuts the outermost axes, so that a chunk is contiguous."""
        box = list(self.shape)
        budget = max(SMALLEST_CHUNK, math.prod(box) // MOST_CHUNKS)
        terms = math.prod(size for size, reduced in zip(self.shape, self.reduced) if reduced)
        for axis in range(self.axis + 1):
            if math.prod(box) > budget and not (self.reduced[axis] and terms <= SHORT_REDUCTION):
                least = (
                    2 if self.reduced[axis] and terms == box[axis] else 1
                )  # or the finish would not shrink
                limit = max(least, budget * box[axis] // math.prod(box))
                box[axis] = even_size(box[axis], limit, 64 if axis == self.axis else 1)
        return tuple(box)

    def trace(self) -> Kernel:
        k = Kernel(math.prod(self.grid))
        args, cell = Arguments(k, self.tensors), unravel(k.group, self.grid)
        origin = [i * extent for i, extent in zip(cell, self.box)]
        extents = list(map(clipped, self.box, origin, self.shape))

        def total(store: Store, position: Sequence[Expr]) -> Pointer:
            own = [i if reduced else p for i, p, reduced in zip(cell, position, self.reduced)]
            return args.element(self.parts[store], own)

        kept = [1 if reduced else extent for extent, reduced in zip(extents, self.reduced)]
        for position, lanes in self._vectors(k, origin, kept) if self.sums else ():
            for store in self.sums:
                k.store(total(store, position), neutral(store), lanes)
        if self.reduced[self.axis]:
            self._reduce_rows(args, origin, extents, total)
        else:
            for position, lanes in self._vectors(k, origin, extents):
                self._write(
                    args,
                    position,
                    lanes,
                    lambda s, v, p=position, n=lanes: accumulate_at(k, total(s, p), s, v, n),
                )
        return k

    def _write(
        self, args: Arguments, position: list[Expr], lanes: int, accumulate: Callable[..., None]
    ) -> None:
        write_stores(args, self.op, position, lanes, accumulate, axis=self.axis)

    def _vectors(
        self, k: Kernel, origin: list[Expr], extents: list[Value]
    ) -> Iterator[tuple[list[Expr], int]]:
        with nest(k, extents[: self.axis]) as outer:
            row = [start + i for start, i in zip(origin, outer)]
            along = [(origin[self.axis], 1)] if self.reduced[self.axis] else self._along(k, origin[self.axis])
            for i, lanes in along:
                yield [*row, i, *origin[self.axis + 1 :]], lanes

    def _along(self, k: Kernel, start: Expr) -> Iterator[tuple[Expr, int]]:
        size, extent = self.shape[self.axis], self.box[self.axis]
        if extent == size:
            return segments(k, self.op.formulas, self.axis, size, self.lanes)
        return ((start + i, lanes) for i, lanes in pieces(k, size, self.lanes, start, extent))

    def _reduce_rows(
        self, args: Arguments, origin: list[Expr], extents: list[Value], total: Callable[..., Pointer]
    ) -> None:
        """Along the vector axis, sums stay in registers, one set for each width of vector."""
        k, size = args.kernel, self.shape[self.axis]
        widths = sorted({min(size, self.lanes), size % self.lanes} - {0})
        with nest(k, extents[: self.axis]) as outer:
            position = [*(start + i for start, i in zip(origin, outer)), *origin[self.axis :]]
            sums = {
                (store, lanes): k.variable(neutral(store), lanes) for store in self.sums for lanes in widths
            }
            for i, lanes in pieces(k, size, self.lanes, origin[self.axis], self.box[self.axis]):
                at = [p + i if axis == self.axis else p for axis, p in enumerate(position)]
                self._write(
                    args, at, lanes, lambda s, v, n=lanes: k.set(sums[s, n], combine(s, k.get(sums[s, n]), v))
                )
            for (store, _), variable in sums.items():
                row = folded(k.get(variable), functools.partial(combine, store))
                accumulate_at(k, total(store, position), store, row, 1)


def segments(
    k: Kernel, formulas: Sequence[Expr], axis: int, size: int, lanes: int
) -> Iterator[tuple[Expr, int]]:
    """Vectors along a whole axis that never straddle a constant which the formulas compare it with.

    Within a segment such comparisons fold away, so the parts of a concatenation load whole vectors.
    """
    cuts = {0, size}
    for expr in walk(formulas):
        if expr.op in ("lt", "le") and index(axis, size) in expr.args:
            other = expr.args[expr.args[0] is index(axis, size)]
            if other.op == "const":
                cuts.add(other.attr + ((expr.op == "le") == (other is expr.args[1])))
    for start, stop in itertools.pairwise(sorted(cuts)):
        for i, width in pieces(k, stop - start, lanes):
            yield i + start, width
