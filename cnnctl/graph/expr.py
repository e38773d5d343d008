"""Traced values. Running a plain Python formula on them records it as a graph of primitives.

Expressions are hash-consed: equal expressions are one object. Common subexpressions are therefore shared
without a pass, and `is` compares structure. `apply` builds each primitive, promotes its types and folds it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from cnnctl.graph.dtypes import DType, is_float

Value: TypeAlias = "Expr | int | float"
COMPARISONS = ("lt", "le", "eq")
UNBOUNDED = (-math.inf, math.inf)


class Expr:
    """A primitive applied to arguments, or a leaf.

    `attr` is the value of a constant, the axis of an index, or the tensor of a load.
    `lanes` is the vector width. It exceeds 1 only inside kernels, where scalars broadcast over the lanes.
    `bounds` is the closed range of an index. It lets clamps and masks that can never apply fold away.
    """

    __slots__ = ("__weakref__", "args", "attr", "bounds", "dtype", "lanes", "op")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    attr: Any
    lanes: int
    bounds: tuple[float, float]

    # fmt: off
    def __add__(self, other: Value) -> Expr: return apply("add", self, other)
    def __radd__(self, other: Value) -> Expr: return apply("add", other, self)
    def __sub__(self, other: Value) -> Expr: return apply("sub", self, other)
    def __rsub__(self, other: Value) -> Expr: return apply("sub", other, self)
    def __mul__(self, other: Value) -> Expr: return apply("mul", self, other)
    def __rmul__(self, other: Value) -> Expr: return apply("mul", other, self)
    def __truediv__(self, other: Value) -> Expr: return apply("div", self, other)
    def __rtruediv__(self, other: Value) -> Expr: return apply("div", other, self)
    # Targets round negative quotients differently, so // and % are for non-negative integers only.
    def __floordiv__(self, other: Value) -> Expr: return apply("floordiv", self, other)
    def __mod__(self, other: Value) -> Expr: return apply("mod", self, other)
    def __neg__(self) -> Expr: return apply("neg", self)
    def __abs__(self) -> Expr: return apply("abs", self)
    def __lt__(self, other: Value) -> Expr: return apply("lt", self, other)
    def __le__(self, other: Value) -> Expr: return apply("le", self, other)
    def __gt__(self, other: Value) -> Expr: return apply("lt", other, self)
    def __ge__(self, other: Value) -> Expr: return apply("le", other, self)
    def __and__(self, other: Value) -> Expr: return apply("and", self, other)
    def __or__(self, other: Value) -> Expr: return apply("or", self, other)
    def __xor__(self, other: Value) -> Expr: return apply("xor", self, other)
    def __invert__(self) -> Expr: return apply("xor", self, const(True, DType.bool))
    def __lshift__(self, other: Value) -> Expr: return apply("shl", self, other)
    def __rshift__(self, other: Value) -> Expr: return apply("shr", self, other)
    def equals(self, other: Value) -> Expr: return apply("eq", self, other)
    # fmt: on

    def __pow__(self, exponent: float) -> Expr:
        """An integer power becomes a product, so that the base may be negative."""
        if exponent != int(exponent):
            return apply("exp", apply("log", self) * exponent)
        power = math.prod([self] * abs(int(exponent)), start=const(1, self.dtype))
        return power if exponent >= 0 else 1 / power

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        """Compare structure. A comparison with a number is refused, since it would silently be False."""
        if isinstance(other, int | float):
            raise TypeError("== does not trace; use .equals()")
        return self is other

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value; use where(), & and |")

    def __repr__(self) -> str:
        parts = ([] if self.attr is None else [self.attr]) + list(self.args)
        return f"{self.op}({', '.join(map(repr, parts))})"

    def is_const(self, value: float) -> bool:
        return self.op == "const" and self.attr == value

    def to(self, dtype: DType) -> Expr:
        """Convert to `dtype`. A float becomes an integer by truncation."""
        if dtype is self.dtype:
            return self
        if self.op == "const":
            return const(self.attr, dtype)
        if self.op == "select" and all(arg.op == "const" for arg in self.args[1:]):
            # Convert the two literals themselves. They are not rounded yet, so float64 formulas stay exact.
            return where(self.args[0], self.args[1].to(dtype), self.args[2].to(dtype))
        return node("cast", dtype, (self,))


_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def node(
    op: str,
    dtype: DType,
    args: tuple[Expr, ...] = (),
    attr: Hashable = None,
    lanes: int = 0,
    bounds: tuple[float, float] = UNBOUNDED,
) -> Expr:
    """Return the unique expression with exactly these parts, without simplifying it."""
    key = (op, dtype, args, attr, lanes, bounds)
    expr = _interned.get(key)
    if expr is None:
        expr = _interned[key] = Expr()
        expr.op, expr.dtype, expr.args, expr.attr, expr.bounds = op, dtype, args, attr, bounds
        expr.lanes = lanes or max([arg.lanes for arg in args], default=1)
    return expr


def const(value: float, dtype: DType) -> Expr:
    if is_float(dtype):
        return node("const", dtype, attr=float(value))
    whole = int(value) % 2**32 if dtype is DType.uint32 else int(value)
    return node("const", dtype, attr=whole, bounds=(whole, whole))


NEVER = const(False, DType.bool)


def index(axis: int, size: int) -> Expr:
    """Return the loop index along one axis of the shape that an op runs over."""
    if size == 1:
        return const(0, DType.index)
    return node("index", DType.index, attr=axis, bounds=(0, size - 1))


def indices(shape: Sequence[int]) -> tuple[Expr, ...]:
    return _list_indices(tuple(shape))


@functools.lru_cache(maxsize=1024)  # Nearly every load asks for these.
def _list_indices(shape: tuple[int, ...]) -> tuple[Expr, ...]:
    return tuple(index(axis, size) for axis, size in enumerate(shape))


def as_index(value: Value) -> Expr:
    return value.to(DType.index) if isinstance(value, Expr) else const(value, DType.index)


def apply(op: str, *operands: Value) -> Expr:
    """Apply a primitive to operands, which are promoted to a common type, and simplify the result."""
    args = _promote(operands)
    dtype = args[0].dtype
    if all(arg.op == "const" for arg in args) and op in _FOLDS:
        return const(_FOLDS[op](*(arg.attr for arg in args)), DType.bool if op in COMPARISONS else dtype)
    if op in ("add", "mul", "and", "or") and args[0].op == "const":
        args = args[::-1]
    simpler = _fold_identity(op, args)
    if simpler is None and dtype is DType.index and len(args) == 2:
        return _simplify_index(op, *args)
    if simpler is None and is_float(dtype) and op in ("add", "sub"):
        simpler = _contract_fma(op, *args)
    return node(op, DType.bool if op in COMPARISONS else dtype, args) if simpler is None else simpler


def where(condition: Expr, yes: Value, no: Value) -> Expr:
    """Select one of two values. No arithmetic is involved, so a NaN in the other value does no harm."""
    yes, no = _promote((yes, no))
    if condition.op == "const" or yes is no:
        return no if condition.is_const(False) else yes
    return node("select", yes.dtype, (condition, yes, no))


def pick(number: Expr, values: Sequence[Value]) -> Expr:
    """Return `values[number]` as a chain of selects, which needs no memory. Plain integers are int32."""
    result = _promote(values[:1])[0]
    for place, value in enumerate(values[1:], 1):
        result = where(number < place, result, value)
    return result


def _promote(operands: Sequence[Value]) -> tuple[Expr, ...]:
    types = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    has_fraction = any(isinstance(operand, float) for operand in operands)
    dtype = max(types, default=DType.float32 if has_fraction else DType.int32)
    if has_fraction and not is_float(dtype):
        raise TypeError(f"a float meets a traced {dtype.name}; convert it with .to() first")
    return tuple(x.to(dtype) if isinstance(x, Expr) else const(x, dtype) for x in operands)


_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "xor")},
    **{name: getattr(operator, name) for name in COMPARISONS},
    **{"and": operator.and_, "or": operator.or_, "max": max, "min": min},
}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1}


def _fold_identity(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """Simplify --x, x + 0, x * 1, x & True and the like. Return None if no identity applies."""
    first, last = args[0], args[-1]
    if op == "neg" and first.op == "neg":
        return first.args[0]
    if last.op != "const":
        return None
    if last.attr == _RIGHT_IDENTITIES.get(op):
        return first
    if first.dtype is DType.bool and op in ("and", "or"):
        return first if last.attr == (op == "and") else last
    return None


def _contract_fma(op: str, a: Expr, b: Expr) -> Expr | None:
    """Contract x * y + z to a fused multiply-add.

    This is not left to LLVM or NVRTC, so that a formula is rounded the same way in every kernel.
    """
    if b.op == "mul":
        return node("fma", a.dtype, (b.args[0] if op == "add" else -b.args[0], b.args[1], a))
    if a.op == "mul":
        return node("fma", a.dtype, (*a.args, b if op == "add" else -b))
    return None


def split_constant(expr: Expr) -> tuple[Expr, int]:
    """Split an index into a varying part and a constant that is added to it."""
    if expr.op == "add" and expr.args[1].op == "const":
        return expr.args[0], expr.args[1].attr
    return expr, 0


def _simplify_index(op: str, a: Expr, b: Expr) -> Expr:
    """Move constants outermost, where they become address displacements, and fold by the known bounds."""
    (left, p), (right, q) = split_constant(a), split_constant(b)
    if op == "sub":
        return a + b * -1
    if op == "add" and (p or q):
        return left + (p + b.attr) if b.op == "const" else left + right + (p + q)
    if op == "mul" and b.op == "const" and (p or b.attr == 0):
        return left * b + p * b.attr if b.attr else b
    if op in COMPARISONS:
        return _compare_indices(op, a, b)
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if op in ("min", "max") and (a_high <= b_low or b_high <= a_low):
        return a if (a_high <= b_low) == (op == "min") else b
    if op == "mod" and a_low >= 0 and a_high < b_low:
        return a
    low, high = _infer_bounds(op, a, b)
    return const(low, a.dtype) if low == high else node(op, a.dtype, (a, b), bounds=(low, high))


def _compare_indices(op: str, a: Expr, b: Expr) -> Expr:
    """Compare two indices. The result is a constant if their bounds decide it."""
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    always = {"lt": a_high < b_low, "le": a_high <= b_low, "eq": a is b}[op]
    never = {"lt": a_low >= b_high, "le": a_low > b_high, "eq": a_low > b_high or a_high < b_low}[op]
    return const(always, DType.bool) if always or never else node(op, DType.bool, (a, b))


def _infer_bounds(op: str, a: Expr, b: Expr) -> tuple[float, float]:
    if op in ("add", "min", "max"):
        return _FOLDS[op](a.bounds[0], b.bounds[0]), _FOLDS[op](a.bounds[1], b.bounds[1])
    if b.op != "const":
        return UNBOUNDED
    if op == "mod":
        return 0, b.attr - 1
    if op in ("mul", "floordiv") and all(map(math.isfinite, a.bounds)):
        low, high = sorted(_FOLDS[op](end, b.attr) for end in a.bounds)
        return low, high
    return UNBOUNDED


def walk(roots: Iterable[Expr], skip: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Yield each node once, after its arguments. A node to `skip` is neither entered nor yielded.

    The walk keeps its own stack, because a formula can be deeper than Python's recursion limit.
    """
    seen: set[Expr] = set()
    path: list[tuple[Expr, Iterator[Expr]]] = []  # Each node entered so far, with its remaining siblings.
    waiting = iter(list(roots))
    while True:
        for expr in waiting:
            if expr not in seen and not (skip and skip(expr)):
                seen.add(expr)
                if expr.args:
                    path.append((expr, waiting))
                    waiting = iter(expr.args)
                    break
                yield expr
        else:
            if not path:
                return
            expr, waiting = path.pop()
            yield expr


def rebuild(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    """Apply the primitive of `expr` to other arguments."""
    if args == expr.args:
        return expr
    if expr.op == "select":
        return where(*args)
    if expr.op == "cast":
        return args[0].to(expr.dtype)
    if expr.op in ("load", "bitcast"):
        return node(expr.op, expr.dtype, args, expr.attr)
    return apply(expr.op, *args)


def list_loads(formulas: Sequence[Expr]) -> list[Expr]:
    return [expr for expr in walk(formulas) if expr.op == "load"]


def rewrite(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Rebuild formulas from the leaves up. `change` sees each node after its arguments were rewritten."""
    new: dict[Expr, Expr] = {}
    for expr in walk(roots):
        new[expr] = change(rebuild(expr, tuple(map(new.__getitem__, expr.args))))
    return [new[root] for root in roots]


def evaluate_at(roots: Sequence[Expr], position: Sequence[Expr]) -> list[Expr]:
    """Replace the loop index of each axis by the expression that `position` gives for it."""
    new: dict[Expr, Expr] = {}
    for expr in walk(roots):
        if expr.op == "index":
            new[expr] = position[expr.attr]
        else:
            new[expr] = rebuild(expr, tuple(map(new.__getitem__, expr.args)))
    return [new[root] for root in roots]
