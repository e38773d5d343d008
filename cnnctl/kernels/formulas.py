"""Turns an op's formulas, which describe a single element, into a kernel's vector loads and arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, as_index, const, evaluate_at, node, rebuild, rewrite, walk, where
from cnnctl.graph.ops import BITS, Store
from cnnctl.graph.tensor import Tensor, flat_offset
from cnnctl.kernels.language import Kernel, Pointer, resize_vector, vector
from cnnctl.kernels.vectors import reduce_lanes


class Arguments:
    """Declares tensors as a kernel's arguments, in order, and generates their loads and stores.

    If a formula loads a vector from a tensor in `lookahead`, it also prefetches so many elements further on.
    """

    def __init__(
        self, kernel: Kernel, tensors: Sequence[Tensor], lookahead: Mapping[Tensor, int] | None = None
    ) -> None:
        self.kernel, self.lookahead = kernel, lookahead or {}
        self._starts = {tensor: kernel.array("argument", tensor.dtype, tensor.span) for tensor in tensors}

    def __getitem__(self, tensor: Tensor) -> Pointer:
        return self._starts[tensor]

    def element(self, tensor: Tensor, position: Sequence[Value]) -> Pointer:
        """Return the address of the element at `position`, which is broadcast as in `Tensor.at`."""
        return self[tensor] + flat_offset(tensor.storage_shape, tensor.at(*position).args)

    def store(self, store: Store, position: Sequence[Expr], value: Expr, lanes: int) -> None:
        """Write `lanes` elements of a store that does not reduce. A packed store must fill one byte."""
        if store.packed:
            assert lanes == BITS
            masks = vector([const(1 << bit, DType.int32) for bit in range(BITS)])
            bits = where(resize_vector(value, BITS), masks, 0)
            value, lanes = reduce_lanes(bits, operator.or_), 1
            position = [*position[:-1], position[-1] // BITS]
        self.kernel.store(self.element(store.target, position), value, lanes)

    def evaluate(
        self,
        formulas: Sequence[Expr],
        position: Sequence[Value],
        result: Expr | None = None,
        lanes: int = 1,
        axis: int = -1,
        width: int = 0,
    ) -> list[Expr]:
        """Return the values of the formulas at `position`, which must lie inside their op's shape.

        Each value is a vector of `lanes` neighbours along `axis`, or a scalar if it is the same for them all.
        A larger `width` pads each vector with unspecified lanes, to fill a register. If the formulas belong
        to an epilogue, `result` is the convolution's value at these positions.
        """
        at = [as_index(i) for i in position]
        lane = node("lane", DType.index, bounds=(0, lanes - 1))
        if lanes > 1:
            at[axis] += lane
        return _Vectorizer(self, lane, lanes, width or lanes, result).vectorize(evaluate_at(formulas, at))


class _Vectorizer:
    """Rewrites scalar expressions of the symbol `lane` as vector expressions, and emits their loads."""

    def __init__(self, arguments: Arguments, lane: Expr, lanes: int, width: int, result: Expr | None) -> None:
        self.arguments, self.lane, self.lanes, self.width = arguments, lane, lanes, width
        self.done = {lane: vector([as_index(i) for i in range(width)])}
        if result is not None:
            self.done[node("result", result.dtype)] = result

    def vectorize(self, roots: Sequence[Expr]) -> list[Expr]:
        for expr in walk(roots, skip=lambda e: e.op == "load" or e in self.done):
            args = tuple(map(self._get_or_load, expr.args))
            self.done[expr] = args[0] if expr.op == "detach" else rebuild(expr, args)
        return [self._get_or_load(root) for root in roots]

    def _get_or_load(self, expr: Expr) -> Expr:
        """Return the vector form of an expression. A load is emitted only here, when it is first used."""
        if expr not in self.done:
            self.done[expr] = self._load(expr.attr, flat_offset(expr.attr.storage_shape, expr.args))
        return self.done[expr]

    def _load(self, tensor: Tensor, offset: Expr) -> Expr:
        """Load an element for every lane: as one scalar, as one contiguous vector, or else by a gather."""
        k = self.arguments.kernel

        def locate(lane: int) -> Pointer:
            lane_offset = rewrite([offset], lambda e: as_index(lane) if e is self.lane else e)
            return self.arguments[tensor] + self.vectorize(lane_offset)[0]

        stride = _find_stride(offset, self.lane)
        if stride == 0:
            return k.load(locate(0))
        if stride == 1:
            if tensor in self.arguments.lookahead:
                k.prefetch(locate(0) + self.arguments.lookahead[tensor])
            return resize_vector(k.load(locate(0), self.lanes), self.width)
        return resize_vector(vector([k.load(locate(lane)) for lane in range(self.lanes)]), self.width)


def _find_stride(offset: Expr, variable: Expr) -> int | None:
    """Return how much `offset` grows when `variable` grows by one, or None if that is not a constant."""
    strides: dict[Expr, int | None] = {variable: 1}
    for expr in walk([offset], skip=lambda e: e is variable):
        known = [stride for arg in expr.args if (stride := strides[arg]) is not None]
        if len(known) < len(expr.args):
            strides[expr] = None
        elif not any(known):
            strides[expr] = 0
        elif expr.op == "add":
            strides[expr] = sum(known)
        elif expr.op == "mul" and expr.args[1].op == "const":
            strides[expr] = known[0] * expr.args[1].attr
        else:
            strides[expr] = None
    return strides[offset]
