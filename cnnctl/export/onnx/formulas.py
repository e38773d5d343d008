"""Traced formulas as ONNX nodes, so that a pointwise layer needs no export code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from cnnctl.export.onnx.nodes import Nodes
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr
from cnnctl.graph.ops import Map, Op, Store
from cnnctl.graph.tensor import Shape, Tensor

# fmt: off
PRIMITIVES = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "neg": "Neg", "abs": "Abs", "floor": "Floor",
    "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh", "sin": "Sin", "cos": "Cos", "erf": "Erf",
    "max": "Max", "min": "Min", "lt": "Less", "le": "LessOrEqual", "eq": "Equal", "select": "Where",
    "and": "And", "or": "Or", "xor": "Xor", "detach": "Identity",
}
# fmt: on
CHANNELS_FIRST = (0, 3, 1, 2)


class Untranslatable(Exception):
    """A layer's ops are more than formulas on broadcast feature maps."""


class Formulas:
    """`names` holds the tensors that ONNX has so far. `held` gives the values of a parameter."""

    def __init__(
        self, nodes: Nodes, names: dict[Tensor, str], held: Callable[[Tensor], NDArray[Any]]
    ) -> None:
        self.names, self._nodes, self._held = names, nodes, held

    def add(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if not isinstance(op, Map):
                raise Untranslatable("a convolution inside a layer of another type")
            done: dict[Expr, str] = {}
            for store in op.stores:
                value = self._value(store.value, op.shape, done)
                self.names[store.target] = self._reduced(value, store, op.shape) if store.reduce else value

    def name_of(self, tensor: Tensor) -> str:
        if tensor in self.names:
            return self.names[tensor]
        if tensor.base is None:
            return self._nodes.floats(
                self._held(tensor).reshape(_four(tensor.shape)).transpose(CHANNELS_FIRST)
            )
        if tensor.base.shape != tensor.shape:
            raise Untranslatable("a reshaped tensor")
        return self.name_of(tensor.base)

    def _value(self, expr: Expr, shape: Shape, done: dict[Expr, str]) -> str:
        if expr not in done:
            args = [] if expr.op == "load" else [self._value(arg, shape, done) for arg in expr.args]
            done[expr] = self._node(expr, args, shape)
        return done[expr]

    def _node(self, expr: Expr, args: list[str], shape: Shape) -> str:
        nodes = self._nodes
        match expr.op:
            case "load" if expr is expr.attr.over(_four(shape)[-max(len(shape), len(expr.args)) :]):
                return self.name_of(expr.attr)
            case "const":
                return nodes.constant(np.array(expr.attr, _numpy_type(expr.dtype)))
            case "cast":
                return nodes.add("Cast", *args, to=helper.np_dtype_to_tensor_dtype(_numpy_type(expr.dtype)))
            case "fma":
                return nodes.add("Add", nodes.add("Mul", *args[:2]), args[2])
            case op if op in PRIMITIVES:
                return nodes.add(PRIMITIVES[op], *args)
        raise Untranslatable("a formula that depends on positions")

    def _reduced(self, value: str, store: Store, shape: Shape) -> str:
        before, after = _four(shape), _four(store.target.shape)
        axes = [theirs for theirs, ours in enumerate(CHANNELS_FIRST) if before[ours] != after[ours]]
        if 0 in axes:
            raise Untranslatable("a reduction over the batch")
        if not axes:
            return value
        if store.reduce == "sum":
            return self._nodes.add("ReduceSum", value, self._nodes.integers(axes))
        return self._nodes.add("ReduceMax", value, axes=axes)


def _four(shape: Shape) -> Shape:
    if len(shape) > 4:
        raise Untranslatable("a tensor of more than four axes")
    return (1,) * (4 - len(shape)) + shape


def _numpy_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype("float32" if is_float(dtype) else "bool" if dtype is DType.bool else "int64")
