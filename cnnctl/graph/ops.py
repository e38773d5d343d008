"""The ops: `Map` and `Conv` compute, and `Exchange` moves bytes between workers.

A back end that runs the first two runs every network. A load inside a formula may use any index expression,
so pooling, gathers and concatenation are maps too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, list_loads, node, rewrite, walk
from cnnctl.graph.tensor import Shape, Tensor, is_elementwise

BITS = 8  # The number of truth values that a packed store puts into one byte.
Pair = tuple[int, int]
Reduction = Literal["sum", "max"]
Pass = Literal["forward", "backward_data", "backward_filter"]
FilterOrder = Literal["HWIO", "OHWI"]  # The letters stand for height, width, input and output channel.

# For each pass, this says what its two operands and its result are. They have the shape of the input (x), of
# the filter (w) or of the output (y).
ROLES = {"forward": "xwy", "backward_data": "ywx", "backward_filter": "xyw"}


@dataclass(frozen=True)
class Store:
    """Write `value` to `target`. With `reduce`, the values that broadcast onto one element are combined.

    If `packed`, each byte of the target takes the truth values of eight channels, from its lowest bit up.
    """

    target: Tensor
    value: Expr
    reduce: Reduction | None = None
    packed: bool = False


@dataclass(frozen=True, eq=False)
class Map:
    """Evaluate formulas at every position of `shape`.

    At each position all loads come before the stores, so a store may overwrite the element just read.
    All the reductions in one map have the same target shape.

    `transpose_at` is a hint for a copy that transposes a matrix. The axes before it form the rows of the
    target, and the source is contiguous down the target's columns. It is 0 for every other map.
    """

    shape: Shape
    stores: tuple[Store, ...]
    layer: str = ""
    transpose_at: int = 0

    @property
    def formulas(self) -> list[Expr]:
        return [store.value for store in self.stores]

    @property
    def writes(self) -> list[Tensor]:
        return [store.target for store in self.stores]

    @cached_property
    def loads(self) -> list[Expr]:
        return list_loads(self.formulas)

    @cached_property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys(load.attr for load in self.loads))

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.reads + self.writes))

    @property
    def reduced_shape(self) -> Shape | None:
        """The target shape of the reductions, with as many axes as the map has. It is None without any."""
        for store in self.stores:
            if store.reduce:
                return (1,) * (len(self.shape) - len(store.target.shape)) + store.target.shape
        return None

    @cached_property
    def signature(self) -> str:
        """A text that is equal for ops that do the same work, whichever `tensors` they do it on."""
        return _describe(f"map {self.shape}", self.tensors, [], self.stores)

    def with_stores(self, stores: Sequence[Store]) -> Self:
        return replace(self, stores=tuple(stores))

    def rewrite(self, change: Callable[[Expr], Expr]) -> Self:
        """Return the same op, with every node of its formulas passed through `change`."""
        values = rewrite(self.formulas, change)
        return self.with_stores([replace(store, value=value) for store, value in zip(self.stores, values)])

    def retarget(self, targets: Mapping[Tensor, Tensor]) -> Self:
        """Return the same op, storing to other tensors."""
        return self.with_stores([replace(s, target=targets.get(s.target, s.target)) for s in self.stores])


@dataclass(frozen=True)
class Geometry:
    """The sizes of a convolution, named as its forward pass sees them. Each pair is (height, width)."""

    batch: int
    size: Pair
    in_channels: int
    out_channels: int
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def out_size(self) -> Pair:
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation)
        height, width = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
        return height, width

    @property
    def input_shape(self) -> Shape:
        return (self.batch, *self.size, self.in_channels)

    @property
    def output_shape(self) -> Shape:
        return (self.batch, *self.out_size, self.out_channels)

    @property
    def filter_shape(self) -> Shape:
        return (*self.kernel, self.in_channels // self.groups, self.out_channels)

    @property
    def flops(self) -> int:
        """The floating-point operations of one pass, if it is computed directly."""
        return 2 * self.batch * math.prod(self.out_size) * math.prod(self.filter_shape)

    def apply_space_to_depth(self) -> Geometry:
        """Return the convolution with stride 1 that gives the same outputs, if there is no dilation.

        Each block of stride by stride input pixels becomes one pixel. The new input includes the padding.
        """
        height, width = (math.ceil(taps / stride) for taps, stride in zip(self.kernel, self.stride))
        size = (self.out_size[0] + height - 1, self.out_size[1] + width - 1)
        channels = self.in_channels * math.prod(self.stride)
        return Geometry(self.batch, size, channels, self.out_channels, (height, width))

    def shapes(self, kind: Pass, filter_order: FilterOrder = "HWIO") -> tuple[Shape, ...]:
        """Return the shapes of a pass's two operands and of its result."""
        w = self.filter_shape if filter_order == "HWIO" else (self.out_channels, *self.filter_shape[:3])
        shapes = {"x": self.input_shape, "w": w, "y": self.output_shape}
        return tuple(shapes[role] for role in ROLES[kind])


def conv_result(dtype: DType) -> Expr:
    """Return the leaf that stands, in an epilogue, for the convolution's result at the current position."""
    return node("result", dtype)


@dataclass(frozen=True, eq=False)
class Conv:
    """One pass of a convolution, together with the maps that were fused into it.

    Each operand is a formula over its shape in `Geometry.shapes`. A formula other than a plain load is a
    prologue. Padding elements are zero, whatever the formula is.

    The epilogue is a map over the shape of the result. If it has reductions, they are per channel.

    Filters are always plain loads, and the filter gradient is always a plain store.

    A backward_data pass may carry its layer's backward_filter pass as `filter_gradient`, so that one kernel
    can compute both. `reads` and `writes` then cover both passes, but `stores` is only the epilogue's.

    A forward pass may store the values of its first operand to `saved_operand`, which is among its `writes`.
    It then convolves those values as they are stored, which may round them.
    """

    kind: Pass
    geometry: Geometry
    operands: tuple[Expr, Expr]
    epilogue: Map
    layer: str = ""
    filter_order: FilterOrder = "HWIO"  # Only the layout pass changes it.
    filter_gradient: Conv | None = None
    saved_operand: Tensor | None = None
    unfused_dtype: DType | None = None  # The type that its first operand had, before anything was fused.

    @classmethod
    def plain(
        cls, kind: Pass, geometry: Geometry, a: Tensor, b: Tensor, out: Tensor, layer: str = ""
    ) -> Conv:
        """Make the convolution out = conv(a, b), with no prologue and no epilogue."""
        assert (a.shape, b.shape, out.shape) == geometry.shapes(kind)
        epilogue = Map(out.shape, (Store(out, conv_result(a.dtype.widened)),), layer)
        return cls(kind, geometry, (a.over(a.shape), b.over(b.shape)), epilogue, layer, unfused_dtype=a.dtype)

    @property
    def dtype(self) -> DType:
        """The type that products are summed in."""
        return self.operands[0].dtype

    @property
    def narrowest(self) -> DType:
        """The least precise of the float types that it reads and writes."""
        return min(tensor.dtype for tensor in self.tensors if is_float(tensor.dtype))

    @property
    def storage(self) -> DType:
        """The type in which its feature maps are stored, or would be if nothing were fused."""
        return self.unfused_dtype or self.narrowest

    @cached_property
    def direct_tensors(self) -> list[Tensor | None]:
        """The tensors of the two operands and of the result. There is None for a prologue or an epilogue."""
        tensors = []
        for operand, shape in zip(self.operands, self.geometry.shapes(self.kind, self.filter_order)):
            is_direct = (
                operand.op == "load" and operand.attr.shape == shape and is_elementwise(operand, shape)
            )
            tensors.append(operand.attr if is_direct else None)
        is_direct = [(store.value.op, store.reduce) for store in self.stores] == [("result", None)]
        return [*tensors, self.stores[0].target if is_direct else None]

    @property
    def shape(self) -> Shape:
        return self.epilogue.shape

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.epilogue.stores

    @property
    def passes(self) -> list[Conv]:
        """This op, and then the filter gradient that it carries, if there is one."""
        return [self, self.filter_gradient] if self.filter_gradient else [self]

    @property
    def all_operands(self) -> list[Expr]:
        return [operand for conv in self.passes for operand in conv.operands]

    @cached_property
    def operand_loads(self) -> list[Expr]:
        return list_loads(self.all_operands)

    @property
    def writes(self) -> list[Tensor]:
        targets = [store.target for conv in self.passes for store in conv.stores]
        return [*targets, self.saved_operand] if self.saved_operand else targets

    @cached_property
    def reads(self) -> list[Tensor]:
        return list(dict.fromkeys([load.attr for load in self.operand_loads] + self.epilogue.reads))

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(self.reads + self.writes))

    @cached_property
    def signature(self) -> str:
        stores = [store for conv in self.passes for store in conv.stores]
        return _describe(
            f"{self.kind} {self.geometry} {self.filter_order}", self.tensors, self.all_operands, stores
        )

    def with_stores(self, stores: Sequence[Store]) -> Self:
        return replace(self, epilogue=self.epilogue.with_stores(stores))

    def rewrite(self, change: Callable[[Expr], Expr]) -> Self:
        a, b = rewrite(self.operands, change)
        filter_gradient = self.filter_gradient and self.filter_gradient.rewrite(change)
        return replace(
            self, operands=(a, b), epilogue=self.epilogue.rewrite(change), filter_gradient=filter_gradient
        )

    def retarget(self, targets: Mapping[Tensor, Tensor]) -> Self:
        filter_gradient = self.filter_gradient and self.filter_gradient.retarget(targets)
        saved = self.saved_operand and targets.get(self.saved_operand, self.saved_operand)
        return replace(
            self,
            epilogue=self.epilogue.retarget(targets),
            filter_gradient=filter_gradient,
            saved_operand=saved,
        )


@dataclass(frozen=True, eq=False)
class Exchange:
    """Sends tensors to other workers and receives tensors from them. Each is paired with a worker's rank.

    Between two workers, messages are matched in the order listed. An exchange that `waits` blocks until it
    and all earlier exchanges have finished. One that does not wait may touch only persistent tensors,
    because the pool could reuse a temporary's bytes while the message is still in flight.
    """

    sends: tuple[tuple[int, Tensor], ...]
    receives: tuple[tuple[int, Tensor], ...]
    layer: str = ""
    waits: bool = True

    # It has no positions and no stores, so fusion, in-place reuse and rematerialization all leave it alone.
    shape: ClassVar[Shape] = (0,)
    stores: ClassVar[tuple[Store, ...]] = ()
    loads: ClassVar[Sequence[Expr]] = ()

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for _, tensor in self.sends]

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for _, tensor in self.receives]

    @property
    def tensors(self) -> list[Tensor]:
        return self.reads + self.writes

    def with_stores(self, stores: Sequence[Store]) -> Self:
        assert not stores
        return self


Op = Map | Conv | Exchange


def find_elementwise_outputs(op: Op) -> list[Tensor]:
    """Return the temporaries into which `op` stores one element at each position."""
    return [store.target for store in op.stores if not store.reduce and is_whole_temporary(store.target, op)]


def is_whole_temporary(tensor: Tensor, op: Op) -> bool:
    """Whether `tensor` has the shape that `op` runs over, and is neither persistent nor a view."""
    return tensor.shape == op.shape and tensor.base is None and not tensor.persistent


def _describe(head: str, tensors: list[Tensor], operands: Sequence[Expr], stores: Sequence[Store]) -> str:
    """Spell out an op, with tensors and formulas numbered in order of appearance."""
    slots = {tensor: slot for slot, tensor in enumerate(tensors)}
    numbers: dict[Expr, int] = {}
    lines = [head, *(f"{t.dtype.name}{t.shape} {t.pitch or t.base is None}" for t in tensors)]
    for expr in walk([*operands, *(store.value for store in stores)]):
        numbers[expr] = len(numbers)
        attr = slots[expr.attr] if expr.op == "load" else expr.attr
        lines.append(f"{expr.op} {expr.dtype.name} {attr} {[numbers[arg] for arg in expr.args]}")
    lines.append(f"operands {[numbers[operand] for operand in operands]}")
    lines += [f"store {slots[store.target]} {numbers[store.value]} {store.reduce}" for store in stores]
    return "\n".join(lines)
