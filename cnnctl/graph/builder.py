"""Records the ops of a network, together with a tape of the rules that differentiate them."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cnnctl.graph.derivatives import differentiate_formula
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, const, indices, rewrite, walk
from cnnctl.graph.ops import Map, Op, Reduction, Store
from cnnctl.graph.tensor import Shape, Tensor, is_elementwise

Formula = Callable[..., Expr]


@dataclass(frozen=True)
class Precision:
    """The types in which a graph stores and sums its numbers."""

    storage: DType = DType.float32  # The type of feature maps and their gradients.
    float64_sums: bool = True  # Whether the device adds float64 numbers cheaply.

    @property
    def real(self) -> DType:
        """The type of arithmetic, parameters, statistics and losses."""
        return self.storage.widened


@dataclass(frozen=True)
class GradientRule:
    """One entry of the tape: the vector-Jacobian product of some outputs with respect to some inputs.

    `backward` takes the gradient of each output, records ops, and returns the gradient of each input. A
    gradient of None stands for zero.
    """

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    backward: Callable[..., Sequence[Tensor | None]]
    layer: str
    gathered: Sequence[Tensor] = ()  # These are read at other positions, and `backward` does not cover them.


class Graph:
    """A list of ops, in the order in which they run. By default a result has the type of its formula."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.ops: list[Op] = []
        self.rules: list[GradientRule] = []
        self.layer = ""
        self.concatenations: dict[Tensor, Sequence[Tensor]] = {}  # It gives the parts of each result.
        self.batch_moments: dict[Tensor, tuple[Tensor, Tensor]] = {}  # See `compute_batch_moments`.

    @contextlib.contextmanager
    def within(self, layer: str) -> Iterator[None]:
        """Label the ops that are recorded inside the block with `layer`, for timings and error messages."""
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
        """Give `outputs` a custom gradient rule, which replaces any rule that they had."""
        self.rules.append(GradientRule(inputs, outputs, backward, self.layer))

    def compute(self, shape: Shape, formula: Formula, dtype: DType | None = None) -> Tensor:
        """Record the tensor whose element at each position is `formula(*position)`.

        Gradients are derived for the tensors that the formula loads at that same position. A load from any
        other position needs a rule from `differentiate_as`.
        """
        value = formula(*indices(shape))
        return self._record(shape, Store(self.tensor(shape, value.dtype if dtype is None else dtype), value))

    def reduce(self, how: Reduction, shape: Shape, formula: Formula, to: Shape) -> Tensor:
        """Combine `formula(*position)` over `shape` along the axes that `to` broadcasts over.

        No gradient flows through a maximum, which is what the shift in a softmax needs.
        """
        value = formula(*indices(shape))
        return self._record(shape, Store(self.tensor(to, value.dtype), value, how))

    def map(self, formula: Formula, *operands: Tensor, dtype: DType | None = None) -> Tensor:
        """Apply `formula` elementwise, with broadcasting. A float result has the first operand's type."""
        shape = _broadcast_shapes(operands)
        value = formula(*(operand.over(shape) for operand in operands))
        if dtype is None and value.dtype is operands[0].dtype.widened:
            dtype = operands[0].dtype
        return self.compute(shape, lambda *_: value, dtype)

    def sum(self, formula: Formula, *operands: Tensor, to: Shape = ()) -> Tensor:
        shape = _broadcast_shapes(operands)
        return self.reduce("sum", shape, lambda *i: formula(*(x.at(*i) for x in operands)), to)

    def max(self, formula: Formula, *operands: Tensor, to: Shape = ()) -> Tensor:
        shape = _broadcast_shapes(operands)
        return self.reduce("max", shape, lambda *i: formula(*(x.at(*i) for x in operands)), to)

    def assign(self, values: Mapping[Tensor, Expr]) -> None:
        """Write several tensors of one shape in one op. This is how state is updated."""
        (shape,) = {target.shape for target in values}
        self.ops.append(Map(shape, tuple(Store(*pair) for pair in values.items()), self.layer))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if shape == x.shape:
            return x
        y = x.view(shape)
        self.differentiate_as([x], [y], lambda dy: [dy.view(x.shape)])
        return y

    def _record(self, shape: Shape, store: Store) -> Tensor:
        """Append a map with one store, and the rule that differentiates it."""
        self.ops.append(Map(shape, (store,), self.layer))
        if store.reduce != "max" and is_float(store.target.dtype):
            loads = [expr for expr in walk([store.value], skip=_has_no_gradient) if expr.op == "load"]
            inputs = [load.attr for load in loads if is_elementwise(load, shape)]
            gathered = [load.attr for load in loads if not is_elementwise(load, shape)]
            backward = functools.partial(self._differentiate_store, shape, store, inputs)
            self.rules.append(GradientRule(inputs, [store.target], backward, self.layer, gathered))
        return store.target

    def _differentiate_store(
        self, shape: Shape, store: Store, inputs: list[Tensor], dy: Tensor
    ) -> list[Tensor | None]:
        """Record dx = sum(dy * d formula / dx) for each input x, over the axes that x was broadcast along."""
        partials = _differentiate_with_stored_value(store, dy, shape)
        reached = [x for x in dict.fromkeys(inputs) if x.over(shape) in partials]
        terms, factors = [], []
        for x in reached:
            term, factor = _factor_out(partials[x.over(shape)], x, shape)
            terms.append((term, x.shape, x.dtype))
            factors.append(factor)
        sums = self._record_sums(shape, terms, dy)
        gradients = {x: self._scale(total, factor) for x, total, factor in zip(reached, sums, factors)}
        return [gradients.get(x) for x in inputs]

    def _record_sums(self, shape: Shape, terms: list[tuple[Expr, Shape, DType]], dy: Tensor) -> list[Tensor]:
        """Sum each formula over `shape` down to its own shape. Equal terms share one tensor.

        The terms go into as few maps as possible, because `dy` is easier to fuse if it has only one reader.
        """
        tensors = {(dy.over(shape), shape, dy.dtype): dy} if dy.shape == shape else {}
        stores_by_shape: dict[Shape, list[Store]] = defaultdict(list)
        for term, to, dtype in terms:
            if (term, to, dtype) not in tensors:
                tensors[term, to, dtype] = target = self.tensor(to, dtype)
                stores_by_shape[to].append(Store(target, term, None if to == shape else "sum"))
        elementwise = stores_by_shape.pop(shape, [])
        first, *others = list(stores_by_shape.values()) or [[]]
        for stores in (elementwise + first, *others):
            if stores:
                self.ops.append(Map(shape, tuple(stores), self.layer))
        return [tensors[term] for term in terms]

    def _scale(self, x: Tensor, factor: Expr) -> Tensor:
        return x if factor.is_const(1) else self.compute(x.shape, lambda *i: x.at(*i) * factor, x.dtype)


def _has_no_gradient(expr: Expr) -> bool:
    return not is_float(expr.dtype) or expr.op in ("detach", "floor")


def _differentiate_with_stored_value(store: Store, dy: Tensor, shape: Shape) -> dict[Expr, Expr]:
    """Return the gradient at each load. Where it needs the formula's value, it reads the stored tensor."""
    partials = differentiate_formula(store.value, dy.over(shape))
    if store.reduce or store.value.op == "load":
        return partials
    stored = store.target.over(shape)
    formulas = rewrite(list(partials.values()), lambda expr: stored if expr is store.value else expr)
    return dict(zip(partials, formulas))


def _factor_out(term: Expr, x: Tensor, shape: Shape) -> tuple[Expr, Expr]:
    """Split the gradient of `x` as sum(term) = sum(inner) * factor, and return `inner` and `factor`.

    The factor has the shape of `x`, so it is applied once, after the sum. In a normalisation, the gradients
    of the mean and of the bias then have the same `inner`, and share one sum.
    """
    is_broadcast = x.shape != shape
    if is_broadcast and term.op == "neg":
        inner, factor = _factor_out(term.args[0], x, shape)
        return inner, -factor
    if is_broadcast and term.op == "mul" and term.args[1].op == "load":
        inner, load = term.args
        if load.attr.shape == x.shape and load is load.attr.over(shape):
            return inner, load.attr.over(x.shape)
    return term, const(1, term.dtype)


def _broadcast_shapes(tensors: Sequence[Tensor]) -> Shape:
    return np.broadcast_shapes(*(tensor.shape for tensor in tensors))
