"""Records ops, and beside them the rules that differentiate them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cnnctl.graph.derivatives import load_gradients
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, indices, rewrite, walk
from cnnctl.graph.ops import Map, Op, Reduction, Store
from cnnctl.graph.tensor import Shape, Tensor

Formula = Callable[..., Expr]


@dataclass(frozen=True)
class Precision:
    """How a graph holds its numbers."""

    storage: DType = DType.float32  # of feature maps and their gradients
    wide_sums: bool = True  # whether the device adds float64 cheaply

    @property
    def real(self) -> DType:
        """Of arithmetic, parameters, statistics and losses."""
        return self.storage.widened


@dataclass(frozen=True)
class Rule:
    """`backward` takes the outputs' gradients (None for zero), records ops, and returns the inputs'."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    backward: Callable[..., Sequence[Tensor | None]]
    layer: str


class Graph:
    """Ops in the order they run. Results take the type of their formula unless told otherwise."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.ops: list[Op] = []
        self.rules: list[Rule] = []
        self.layer = ""

    @contextlib.contextmanager
    def within(self, layer: str) -> Iterator[None]:
        """Label what is recorded, for timings and error messages."""
        outer, self.layer = self.layer, layer
        try:
            yield
        finally:
            self.layer = outer

    def tensor(self, shape: Shape, dtype: DType) -> Tensor:
        return Tensor(shape, dtype, self.layer)

    def differentiate_as(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        backward: Callable[..., Sequence[Tensor | None]],
    ) -> None:
        """Give `outputs` their gradient rule, in place of any that they had."""
        self.rules.append(Rule(inputs, outputs, backward, self.layer))

    def compute(self, shape: Shape, formula: Formula, dtype: DType | None = None) -> Tensor:
        """The tensor whose element at each position is `formula(*position)`.

        Gradients reach the tensors loaded at that same position. Other loads need `differentiate_as`.
        """
        value = formula(*indices(shape))
        return self._record(shape, Store(self.tensor(shape, value.dtype if dtype is None else dtype), value))

    def reduce(self, how: Reduction, shape: Shape, formula: Formula, to: Shape) -> Tensor:
        """Combine `formula(*position)` over `shape` along the axes that `to` broadcasts over.

        A maximum is a constant to differentiation, as befits the shift in a softmax.
        """
        value = formula(*indices(shape))
        return self._record(shape, Store(self.tensor(to, value.dtype), value, how))

    def map(self, formula: Formula, *operands: Tensor, dtype: DType | None = None) -> Tensor:
        """`formula` on broadcast elements. A float result is stored as the first operand is."""
        shape = broadcast_shape(operands)
        value = formula(*(operand.over(shape) for operand in operands))
        if dtype is None and value.dtype is operands[0].dtype.widened:
            dtype = operands[0].dtype
        return self.compute(shape, lambda *_: value, dtype)

    def sum(self, formula: Formula, *operands: Tensor, to: Shape = ()) -> Tensor:
        shape = broadcast_shape(operands)
        return self.reduce("sum", shape, lambda *i: formula(*(x.at(*i) for x in operands)), to)

    def max(self, formula: Formula, *operands: Tensor, to: Shape = ()) -> Tensor:
        shape = broadcast_shape(operands)
        return self.reduce("max", shape, lambda *i: formula(*(x.at(*i) for x in operands)), to)

    def assign(self, values: Mapping[Tensor, Expr]) -> None:
        """Write tensors of one shape at once, from formulas over that shape: how state is updated."""
        (shape,) = {target.shape for target in values}
        self.ops.append(Map(shape, tuple(Store(*pair) for pair in values.items()), self.layer))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if shape == x.shape:
            return x
        y = x.view(shape)
        self.differentiate_as([x], [y], lambda dy: [dy.view(x.shape)])
        return y

    def _record(self, shape: Shape, store: Store) -> Tensor:
        self.ops.append(Map(shape, (store,), self.layer))
        if store.reduce != "max" and is_float(store.target.dtype):
            loads = (e for e in walk([store.value], skip=lambda e: not is_float(e.dtype)) if e.op == "load")
            inputs = list(dict.fromkeys(load.attr for load in loads if load is _aligned(load.attr, shape)))
            self.differentiate_as(inputs, [store.target], lambda dy: self._backward(shape, store, inputs, dy))
        return store.target

    def _backward(self, shape: Shape, store: Store, inputs: list[Tensor], dy: Tensor) -> list[Tensor | None]:
        parts = load_gradients(store.value, dy.over(shape))
        if not store.reduce and store.value.op != "load":
            stored = store.target.over(shape)
            parts = dict(zip(parts, rewrite([*parts.values()], lambda e: stored if e is store.value else e)))
        gradients: dict[Tensor, Tensor] = {}
        maps: dict[Shape, list[Store]] = defaultdict(list)
        for x in inputs:
            if parts.get(x.over(shape)) is dy.over(shape) and x.shape == dy.shape == shape:
                gradients[x] = dy
            elif x.over(shape) in parts:
                gradients[x] = self.tensor(x.shape, x.dtype)
                reduce: Reduction | None = None if x.shape == shape else "sum"
                maps[x.shape].append(Store(gradients[x], parts[x.over(shape)], reduce))
        # One map where it can be: fusion favours tensors that have a single reader.
        whole = maps.pop(shape, [])
        for stores in list(maps.values()) or [[]]:
            if whole or stores:
                self.ops.append(Map(shape, (*whole, *stores), self.layer))
            whole = []
        return [gradients.get(x) for x in inputs]


def broadcast_shape(tensors: Sequence[Tensor]) -> Shape:
    return np.broadcast_shapes(*(tensor.shape for tensor in tensors))


def _aligned(tensor: Tensor, shape: Shape) -> Expr | None:
    """The load of `tensor` that broadcasts over `shape`, if it does."""
    fits = all(own in (1, size) for own, size in zip(tensor.shape[::-1], shape[::-1]))
    return tensor.over(shape) if fits and len(tensor.shape) <= len(shape) else None
