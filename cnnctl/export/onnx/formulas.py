"""Translates traced formulas to ONNX nodes, so that an elementwise layer needs no export code of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.export.onnx.builder import GraphBuilder
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import COMPOSITES
from cnnctl.graph.ops import Map, Op, Store
from cnnctl.graph.tensor import Shape, Tensor

# fmt: off
PRIMITIVES = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "neg": "Neg", "abs": "Abs", "floor": "Floor",
    "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh", "sin": "Sin", "cos": "Cos", "erf": "Erf",
    "max": "Max", "min": "Min", "lt": "Less", "le": "LessOrEqual", "eq": "Equal", "select": "Where",
    "and": "And", "or": "Or", "xor": "Xor", "detach": "Identity", "sigmoid": "Sigmoid",
}
# fmt: on
CHANNELS_FIRST = (0, 3, 1, 2)


class Untranslatable(Exception):
    """A layer does more than apply formulas to broadcast feature maps."""


class FormulaTranslator:
    """`names` has the ONNX name of each tensor so far. `read_parameter` returns a parameter's values."""

    def __init__(
        self, graph: GraphBuilder, names: dict[Tensor, str], read_parameter: Callable[[Tensor], NDArray[Any]]
    ) -> None:
        self.names = names
        self._graph = graph
        self._read_parameter = read_parameter

    def add_ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if not isinstance(op, Map):
                raise Untranslatable("a convolution inside a layer of another type")
            done: dict[Expr, str] = {}
            for store in op.stores:
                value = self._add_expression(store.value, op.shape, done)
                self.names[store.target] = self._reduce(value, store, op.shape) if store.reduce else value

    def resolve(self, tensor: Tensor) -> str:
        """Return the tensor's name in the graph. A parameter is added as a constant."""
        if tensor in self.names:
            return self.names[tensor]
        if tensor.base is None:
            values = self._read_parameter(tensor).reshape(_pad_to_four_axes(tensor.shape))
            return self._graph.add_floats(values.transpose(CHANNELS_FIRST))
        if tensor.base.shape != tensor.shape:
            raise Untranslatable("a reshaped tensor")
        return self.resolve(tensor.base)

    def _add_expression(self, expr: Expr, shape: Shape, done: dict[Expr, str]) -> str:
        if expr.op in COMPOSITES and expr.op not in PRIMITIVES:
            expr = COMPOSITES[expr.op](*expr.args)
        if expr not in done:
            args = [] if expr.op == "load" else [self._add_expression(arg, shape, done) for arg in expr.args]
            done[expr] = self._add_node(expr, args, shape)
        return done[expr]

    def _add_node(self, expr: Expr, args: list[str], shape: Shape) -> str:
        graph = self._graph
        match expr.op:
            case "load" if _is_broadcast(expr, shape):
                return self.resolve(expr.attr)
            case "const":
                return graph.add_constant(np.array(expr.attr, _choose_dtype(expr.dtype)))
            case "cast":
                return graph.cast(args[0], _choose_dtype(expr.dtype))
            case "fma":
                return graph.add("Add", graph.add("Mul", *args[:2]), args[2])
            case op if op in PRIMITIVES:
                return graph.add(PRIMITIVES[op], *args)
        raise Untranslatable("a formula that depends on positions")

    def _reduce(self, value: str, store: Store, shape: Shape) -> str:
        """Reduce one axis at a time, because OpenCV 4 gets the sum over three axes wrong."""
        before, after = _pad_to_four_axes(shape), _pad_to_four_axes(store.target.shape)
        axes = [axis for axis, ours in enumerate(CHANNELS_FIRST) if before[ours] != after[ours]]
        if 0 in axes:
            raise Untranslatable("a reduction over the batch")
        for axis in axes:
            if store.reduce == "sum":
                value = self._graph.add("ReduceSum", value, self._graph.add_integers([axis]))
            else:
                value = self._graph.add("ReduceMax", value, axes=[axis])
        return value


def _is_broadcast(load: Expr, shape: Shape) -> bool:
    """Whether a load reads the position that is being computed, apart from broadcasting."""
    rank = max(len(shape), len(load.args))
    return load is load.attr.over(_pad_to_four_axes(shape)[-rank:])


def _pad_to_four_axes(shape: Shape) -> Shape:
    if len(shape) > 4:
        raise Untranslatable("a tensor of more than four axes")
    return (1,) * (4 - len(shape)) + shape


def _choose_dtype(dtype: DType) -> str:
    if is_float(dtype):
        return "float32"
    return "bool" if dtype is DType.bool else "int64"
