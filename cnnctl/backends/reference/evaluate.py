"""Evaluates ops in NumPy, as plainly as possible. This defines what every generated kernel must compute."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, rewrite, walk
from cnnctl.graph.maths import COMPOSITES
from cnnctl.graph.ops import Conv, Geometry, Map, Pass
from cnnctl.graph.tensor import Shape, Tensor

Array = NDArray[Any]
Arrays = dict[Tensor, Array]

# fmt: off
PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "floordiv": np.floor_divide, "mod": np.mod, "abs": np.abs, "floor": np.floor, "sqrt": np.sqrt,
    "exp": np.exp, "log": np.log, "tanh": np.tanh, "sin": np.sin, "cos": np.cos,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "select": np.where,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shl": np.left_shift, "shr": np.right_shift,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "fma": lambda a, b, c: a * b + c,
    "max": lambda a, b: np.where(a < b, b, a),
    "min": lambda a, b: np.where(a > b, b, a),
    "cast": lambda a: a, "detach": lambda a: a,
}
# fmt: on


def run_op(op: Map | Conv, arrays: Arrays) -> None:
    """Run an op on the arrays that hold its tensors, and write its results into them."""
    with np.errstate(all="ignore"):  # The side of a select that is not chosen may overflow.
        if isinstance(op, Map):
            _run_map(op, arrays)
        else:
            _run_conv(op, arrays)


def evaluate(roots: Sequence[Expr], shape: Shape, arrays: Arrays, result: Array | None = None) -> list[Array]:
    """Evaluate formulas at every position of `shape`. An epilogue reads the convolution as `result`."""
    roots = rewrite(roots, lambda expr: COMPOSITES[expr.op](*expr.args) if expr.op in COMPOSITES else expr)
    grid = np.indices(shape, sparse=True)
    values: dict[Expr, Array] = {}
    order = list(walk(roots))
    last_reader = {arg: expr for expr in order for arg in expr.args}
    for expr in order:
        args = tuple(values[arg] for arg in expr.args)
        for arg in set(expr.args):  # A long formula would otherwise hold an array for each of its nodes.
            if last_reader[arg] is expr and arg not in roots:
                del values[arg]
        value: Any
        match expr.op:
            case "load":
                assert all(i.min() >= 0 for i in args), f"an index into {expr.attr} is negative"
                value = arrays[expr.attr][args]
            case "index":
                value = grid[expr.attr]
            case "const":
                value = expr.attr
            case "result":
                value = result
            case "bitcast":
                value = args[0].astype(expr.args[0].dtype.name).view(expr.dtype.name)
            case _:
                value = PRIMITIVES[expr.op](*args)
        values[expr] = np.asarray(value).astype(_choose_numpy_type(expr.dtype), copy=False)
    return [np.broadcast_to(values[root], shape) for root in roots]


def _choose_numpy_type(dtype: DType) -> str:
    """Return the NumPy type that holds an intermediate value. Every float is computed in float64."""
    if is_float(dtype):
        return "float64"
    return "int64" if dtype is DType.index else dtype.name


def _run_map(op: Map, arrays: Arrays, result: Array | None = None) -> None:
    reduced_axes = tuple(axis for axis, size in enumerate(op.reduced_shape or ()) if size == 1)
    for store, value in zip(op.stores, evaluate(op.formulas, op.shape, arrays, result)):
        if store.reduce:
            total = value.sum(reduced_axes) if store.reduce == "sum" else value.max(reduced_axes)
            value = total.reshape(store.target.shape)
        arrays[store.target][...] = np.packbits(value, -1, bitorder="little") if store.packed else value


def _run_conv(op: Conv, arrays: Arrays) -> None:
    if op.filter_gradient:
        _run_conv(op.filter_gradient, arrays)
    a_shape, b_shape, _ = op.geometry.shapes(op.kind, op.filter_order)
    (a,) = evaluate([op.operands[0]], a_shape, arrays)
    if op.saved_operand:
        arrays[op.saved_operand][...] = a
        a = arrays[op.saved_operand].astype(a.dtype)
    (b,) = evaluate([op.operands[1]], b_shape, arrays)
    if op.filter_order == "HWIO":
        result = convolve(op.kind, op.geometry, a, b)
    elif op.kind == "backward_filter":
        result = np.moveaxis(convolve(op.kind, op.geometry, a, b), 3, 0)
    else:
        result = convolve(op.kind, op.geometry, a, np.moveaxis(b, 0, 3))
    _run_map(op.epilogue, arrays, result)


def convolve(kind: Pass, g: Geometry, a: Array, b: Array) -> Array:
    """Compute one pass of a convolution from its operands, with a matrix product for each tap and group.

    If X holds the input pixels that a tap reads, one in each row, and W is that tap's matrix of weights, then
    the three passes are Y += X @ W, dX += dY @ W.T and dW = X.T @ dY.
    """
    out = np.zeros(g.shapes(kind)[2])
    x, w, y = {"forward": (a, b, out), "backward_data": (out, b, a), "backward_filter": (a, out, b)}[kind]
    (top, left), (height, width) = g.padding, g.size
    x = np.pad(x, [(0, 0), (top, top), (left, left), (0, 0)])
    split = functools.partial(_split_groups, groups=g.groups)
    for tap in np.ndindex(g.kernel):
        rows, columns = map(_slice_tap, tap, g.dilation, g.stride, g.out_size)
        x_tap, w_tap = x[:, rows, columns], w[tap]  # These are views, so adding to them changes x and w.
        if kind == "forward":
            y += _merge_groups(split(x_tap) @ split(w_tap), y.shape)
        elif kind == "backward_data":
            x_tap += _merge_groups(split(y) @ split(w_tap).mT, x_tap.shape)
        else:
            w_tap += _merge_groups(split(x_tap).mT @ split(y), w_tap.shape)
    return x[:, top : top + height, left : left + width] if kind == "backward_data" else out


def _slice_tap(tap: int, dilation: int, stride: int, outputs: int) -> slice:
    """Select the pixels along one axis of the padded input that a tap reads."""
    first = tap * dilation
    return slice(first, first + (outputs - 1) * stride + 1, stride)


def _split_groups(array: Array, groups: int) -> Array:
    """Reshape (..., groups * channels) to (groups, rows, channels), which is one matrix for each group."""
    return array.reshape(-1, groups, array.shape[-1] // groups).swapaxes(0, 1)


def _merge_groups(matrices: Array, shape: Shape) -> Array:
    """Undo `_split_groups`."""
    return matrices.swapaxes(0, 1).reshape(shape)
