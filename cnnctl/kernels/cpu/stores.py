"""The stores of a map, whether it is a kernel of its own or a convolution's epilogue.

A plain store goes straight to its tensor. A reducing store, such as the sum for a batch norm's mean, is first
accumulated in the chunk's scratch memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, split_constant
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.kernels.cpu.loops import Strips, loop_segments, loop_strips
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel, resize_vector
from cnnctl.kernels.reductions import combine, make_identity, split_reduction

MIN_NONTEMPORAL_BYTES = 8 << 20


def loop_map_axis(k: Kernel, op: Map, axis: int, size: int, lanes: int) -> Strips:
    """Loop over a whole axis of a map in vectors."""
    if op.reduced_shape:
        # A reduction adds whole registers. A narrow vector in the middle would spoil its neighbours' sums.
        return loop_strips(k, size, lanes)
    return loop_segments(k, op.formulas, axis, size, lanes)


def write_stores(
    args: Arguments,
    op: Map,
    position: Sequence[Expr],
    lanes: int,
    width: int,
    result: Expr | None = None,
    axis: int = -1,
    may_bypass: bool = True,
) -> dict[Store, Expr]:
    """Evaluate a map at `lanes` neighbouring positions along `axis`, in vectors of `width` lanes.

    The plain stores are written, and the values of the reducing stores are returned for the caller to
    accumulate. If the map is an epilogue, `result` is the convolution's value at these positions. Stores
    to large tensors are non-temporal, if they `may_bypass` the cache.
    """
    values = args.evaluate(op.formulas, position, result, lanes, axis, width)
    # Loops advance in whole vectors, so only the constant part of a position can be out of step with them.
    first = position[axis]
    shift = first.attr if first.op == "const" else split_constant(first)[1]
    is_aligned = lanes == width and shift % width == 0
    to_reduce = {}
    for store, value in zip(op.stores, values):
        assert not store.packed, "only a GPU saves bitmasks"
        if store.reduce:
            to_reduce[store] = value
        else:
            nontemporal = may_bypass and is_aligned and should_bypass_cache(op, store.target, width, axis)
            pointer = args.element(store.target, position)
            args.kernel.store(pointer, resize_vector(value, lanes), nontemporal=nontemporal)
    return to_reduce


def should_bypass_cache(op: Map, target: Tensor, width: int, axis: int = -1) -> bool:
    """Decide whether a map should write `target` with non-temporal stores of `width` lanes.

    An ordinary store first reads its cache line from memory. That is wasted on a tensor so large that it
    leaves the cache before anything reads it.
    """
    is_whole_vector = width > 1 and width.bit_count() == 1  # A reduction over 11 classes has 11 lanes.
    is_aligned = is_whole_vector and op.shape[axis] % width == 0 and target.base is None
    is_large = target.nbytes >= MIN_NONTEMPORAL_BYTES
    # A vector of bfloat16 fills at most half a cache line, and such stores are slower than ordinary ones.
    return is_aligned and is_large and target.dtype >= DType.float32 and target not in op.reads


def split_reducing_stores(op: Map, shape: Shape) -> tuple[dict[Store, Tensor], list[Map]]:
    """Return a tensor of partial results for each reducing store, and the maps that combine those results."""
    stores = [store for store in op.stores if store.reduce]
    partials, final_maps = split_reduction(stores, shape, op.layer)
    return dict(zip(stores, partials)), final_maps


class ReductionBuffer:
    """Holds one chunk's running sums or maxima in scratch memory, `size` elements for each reducing store.

    If chunks accumulated straight into the tensors of `partials`, threads would share cache lines.
    """

    def __init__(self, args: Arguments, partials: Mapping[Store, Tensor], size: int, lanes: int) -> None:
        self.args, self.k, self.partials = args, args.kernel, partials
        # The extra lanes let the last vector reach past the end.
        self.starts = {s: self.k.array("shared", partials[s].dtype, size + lanes) for s in partials}
        for store, start in self.starts.items():
            with self.k.loop(size, lanes) as i:
                self.k.store(start + i, make_identity(store), lanes)

    def accumulate(self, offset: Value, values: Mapping[Store, Expr], lanes: int) -> None:
        """Combine each store's vector with the running results at `offset`."""
        for store, value in values.items():
            total = self.starts[store] + offset
            self.k.store(total, combine(store, self.k.load(total, lanes), value), lanes)

    @contextlib.contextmanager
    def gather(self, offset: Value, lanes: int) -> Iterator[Callable[[Mapping[Store, Expr]], None]]:
        """Give a function like `accumulate`, for a loop in which `offset` stays the same.

        It combines the vectors in registers, and the buffer is updated only once, after the loop.
        """
        k = self.k
        totals = {store: k.variable(make_identity(store), lanes) for store in self.partials}

        def accumulate(values: Mapping[Store, Expr]) -> None:
            for store, value in values.items():
                k.set(totals[store], combine(store, k.get(totals[store]), value))

        yield accumulate
        self.accumulate(offset, {store: k.get(total) for store, total in totals.items()}, lanes)

    def flush(self, offset: Value, position: Sequence[Value], lanes: int) -> None:
        """Copy the vector at `offset` to `position` in each tensor of partial results."""
        for store, partial in self.partials.items():
            totals = self.k.load(self.starts[store] + offset, lanes)
            self.k.store(self.args.element(partial, position), totals)
