"""What each op means, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, walk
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
    with np.errstate(all="ignore"):  # the side of a select that is not chosen may overflow
        if isinstance(op, Map):
            _run_map(op, arrays)
        else:
            _run_map(op.epilogue, arrays, _run_conv(op, arrays))


def evaluate(roots: Sequence[Expr], shape: Shape, arrays: Arrays, result: Array | None = None) -> list[Array]:
    """Formulas at every position of `shape`."""
    grid = np.indices(shape, sparse=True)
    values: dict[Expr, Array] = {}
    for expr in walk(roots):
        args = tuple(values[arg] for arg in expr.args)
        value: Any
        if expr.op == "load":
            assert all(i.min() >= 0 for i in args), f"negative index into {expr.attr}"
            value = arrays[expr.attr][args]
        elif expr.op == "index":
            value = grid[expr.attr]
        elif expr.op in ("const", "result"):
            value = expr.attr if expr.op == "const" else result
        elif expr.op == "bitcast":
            value = args[0].astype(expr.args[0].dtype.name).view(expr.dtype.name)
        else:
            value = PRIMITIVES[expr.op](*args)
        held_as = "float64" if is_float(expr.dtype) else "int64" if expr.dtype is DType.index else None
        values[expr] = np.asarray(value).astype(held_as or expr.dtype.name, copy=False)
    return [np.broadcast_to(values[root], shape) for root in roots]


def _run_map(op: Map, arrays: Arrays, result: Array | None = None) -> None:
    axes = tuple(axis for axis, size in enumerate(op.reduced_shape or ()) if size == 1)
    for store, value in zip(op.stores, evaluate(op.formulas, op.shape, arrays, result)):
        if store.reduce:
            total = value.sum(axes) if store.reduce == "sum" else value.max(axes)
            value = total.reshape(store.target.shape)
        arrays[store.target][...] = np.packbits(value, -1, bitorder="little") if store.packed else value


def _run_conv(op: Conv, arrays: Arrays) -> Array:
    a, b = (evaluate([x], shape, arrays)[0] for x, shape in zip(op.operands, op.geometry.shapes(op.kind)))
    return convolve(op.kind, op.geometry, a, b)


def convolve(kind: Pass, g: Geometry, a: Array, b: Array) -> Array:
    """One matrix product per tap and group, on a padded input."""
    out = np.zeros(g.shapes(kind)[2])
    x, w, y = {"forward": (a, b, out), "backward_data": (out, b, a), "backward_filter": (a, out, b)}[kind]
    x = np.pad(x, [(0, 0), *((p, p) for p in g.padding), (0, 0)])
    for tap in np.ndindex(g.kernel):
        rows, columns = (
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, d, n, s in zip(tap, g.dilation, g.out_size, g.stride)
        )
        xs, ws = x[:, rows, columns], w[tap]
        if kind == "forward":
            y += _joined(_grouped(xs, g.groups) @ _grouped(ws, g.groups), y)
        elif kind == "backward_data":
            xs += _joined(_grouped(y, g.groups) @ _grouped(ws, g.groups).mT, xs)
        else:
            ws += _joined(_grouped(xs, g.groups).mT @ _grouped(y, g.groups), ws)
    (top, left), (height, width) = g.padding, g.size
    return x[:, top : top + height, left : left + width] if kind == "backward_data" else out


def _grouped(array: Array, groups: int) -> Array:
    """A matrix for each group of the last axis."""
    return array.reshape(-1, groups, array.shape[-1] // groups).swapaxes(0, 1)


def _joined(matrices: Array, like: Array) -> Array:
    return matrices.swapaxes(0, 1).reshape(like.shape)
