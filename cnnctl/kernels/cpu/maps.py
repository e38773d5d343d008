"""The CPU kernel of a map: a loop nest that is vectorised along its innermost axis.

The map's shape is cut into equal blocks, and each chunk runs one block. If a reduced axis is cut, each chunk
writes a partial result of its own, and a second map combines those in a fixed order. The cuts depend only on
the shape, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.ops import Map
from cnnctl.graph.tensor import Shape, Tensor, flat_offset, unravel
from cnnctl.kernels.cpu.loops import clip_extent, loop_nest, loop_strips
from cnnctl.kernels.cpu.prefetch import MIN_PREFETCHED_BYTES
from cnnctl.kernels.cpu.stores import ReductionBuffer, loop_map_axis, split_reducing_stores, write_stores
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.formulas import Arguments
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.reductions import combine, make_identity
from cnnctl.kernels.sizes import balance_block_size, ceil_div, round_up
from cnnctl.kernels.spec import KernelSpec
from cnnctl.kernels.vectors import reduce_lanes

T = TypeVar("T")

MIN_CHUNK_ELEMENTS = 1 << 13  # Less work than this does not pay for handing it to a thread.
MAX_CHUNKS = 128
MAX_UNSPLIT_TERMS = 256  # A reduction of at most this many terms stays within one chunk.
MIN_RUN_ELEMENTS = 512  # Shorter runs along the vector axis are slow to fetch.
LOOKAHEAD_ELEMENTS = 2048
VECTOR_AXIS_UNIT = 64  # The vector axis is cut at multiples of this, which every vector width divides.


def build_map_specs(op: Map, target: Target) -> list[KernelSpec]:
    """Return the kernel of a map, followed by the kernels that finish its reductions."""
    template = _MapTemplate(op, target)
    specs = [KernelSpec(op.signature, template.trace, template.tensors, template.writes)]
    for final_map in template.final_maps:
        specs += build_map_specs(final_map, target)
    return specs


class _MapTemplate:
    """Generates a map's kernel. A `local` position counts from the `origin` of a chunk's block."""

    def __init__(self, op: Map, target: Target) -> None:
        self.op, self.shape = op, op.shape or (1,)
        self.lanes = target.count_lanes(DType.float32)
        # The vector axis is the last one that has more than one element.
        self.axis = max((axis for axis, size in enumerate(self.shape) if size > 1), default=0)
        self.width = self.lanes if self.shape[self.axis] > 1 else 1
        self.is_reduced = [kept < size for kept, size in zip(op.reduced_shape or self.shape, self.shape)]

        self.block = self._choose_block()
        self.grid = tuple(map(ceil_div, self.shape, self.block))

        # A chunk's reduction buffer is its block without the reduced axes, padded to whole vectors.
        padded = list(self.block)
        padded[self.axis] = round_up(padded[self.axis], self.width)
        self.buffer_shape = self._replace_reduced(padded, [1] * len(padded))
        partial_shape = self._replace_reduced(self.shape, self.grid)
        self.partials, self.final_maps = split_reducing_stores(op, partial_shape)
        self.writes = [self.partials.get(store, store.target) for store in op.stores]
        self.tensors = list(dict.fromkeys(op.reads + self.writes))

    def _choose_block(self) -> Shape:
        """Choose the shape of a chunk's block. Outer axes are cut first, so that a block is contiguous."""
        block = list(self.shape)
        budget = max(MIN_CHUNK_ELEMENTS, math.prod(block) // MAX_CHUNKS)
        terms = math.prod(size for size, is_reduced in zip(self.shape, self.is_reduced) if is_reduced)
        for axis in range(self.axis + 1):
            if math.prod(block) <= budget or (self.is_reduced[axis] and terms <= MAX_UNSPLIT_TERMS):
                continue
            # A chunk must reduce at least two terms, or the map that finishes the work would be no smaller.
            least = 2 if self.is_reduced[axis] and terms == block[axis] else 1
            if axis == self.axis:
                least = MIN_RUN_ELEMENTS
            limit = max(least, budget * block[axis] // math.prod(block))
            block[axis] = balance_block_size(block[axis], limit, VECTOR_AXIS_UNIT if axis == self.axis else 1)
        return tuple(block)

    def _choose_lookahead(self) -> dict[Tensor, int]:
        """Choose how far ahead to prefetch each large operand. It is a whole number of its innermost rows.

        A processor's own prefetcher often falls behind a loop that also updates sums, or that skips channels.
        """
        rows = ceil_div(LOOKAHEAD_ELEMENTS, self.block[-1])
        large = [x for x in self.op.reads if x.nbytes >= MIN_PREFETCHED_BYTES and len(x.shape) > 1]
        return {x: rows * x.storage_shape[-1] for x in large}

    def trace(self) -> Kernel:
        k = Kernel(math.prod(self.grid))
        args, chunk = Arguments(k, self.tensors, self._choose_lookahead()), unravel(k.group, self.grid)
        origin = [i * size for i, size in zip(chunk, self.block)]
        extents = list(map(clip_extent, self.block, origin, self.shape))
        buffer = ReductionBuffer(args, self.partials, math.prod(self.buffer_shape), self.lanes)

        if self.is_reduced[self.axis]:
            self._reduce_along_vectors(args, origin, extents, buffer)
        else:
            for local, lanes in self._loop_vectors(k, origin, extents):
                values = write_stores(args, self.op, _add(origin, local), lanes, self.width, axis=self.axis)
                buffer.accumulate(self._locate_in_buffer(local), values, self.width)

        if self.partials:
            kept_extents = self._replace_reduced(extents, [1] * len(extents))
            for local, lanes in self._loop_vectors(k, origin, kept_extents):
                # Along a reduced axis, a partial result is indexed by the chunk that produced it.
                position = self._replace_reduced(_add(origin, local), chunk)
                buffer.flush(self._locate_in_buffer(local), position, lanes)
        return k

    def _loop_vectors(
        self, k: Kernel, origin: list[Expr], extents: Sequence[Value]
    ) -> Iterator[tuple[list[Value], int]]:
        """Loop over a block, and yield the local position and the number of lanes of each vector.

        If the vector axis is reduced, it counts as a single element, which is all that is left of it.
        """
        size, length = self.shape[self.axis], self.block[self.axis]
        with loop_nest(k, extents[: self.axis]) as outer:
            if self.is_reduced[self.axis]:
                yield self._make_local(outer, 0), 1
            elif length == size:
                for i, lanes in loop_map_axis(k, self.op, self.axis, size, self.lanes):
                    yield self._make_local(outer, i), lanes
            else:
                for i, lanes in loop_strips(k, size, self.lanes, origin[self.axis], length):
                    yield self._make_local(outer, i), lanes

    def _reduce_along_vectors(
        self, args: Arguments, origin: list[Expr], extents: list[Value], buffer: ReductionBuffer
    ) -> None:
        """Run a map that reduces along the vector axis, such as the maximum of each row for a softmax.

        Each row is accumulated lane by lane in registers, and the lanes are combined only at its end. A
        narrow last vector has an accumulator of its own width.
        """
        k, size = args.kernel, self.shape[self.axis]
        widths = sorted({min(size, self.lanes), size % self.lanes} - {0})
        with loop_nest(k, extents[: self.axis]) as outer:
            totals = {
                (s, lanes): k.variable(make_identity(s), lanes) for s in self.partials for lanes in widths
            }
            for i, lanes in loop_strips(k, size, self.lanes, origin[self.axis], self.block[self.axis]):
                position = _add(origin, self._make_local(outer, i))
                values = write_stores(args, self.op, position, lanes, lanes, axis=self.axis)
                for store, value in values.items():
                    total = totals[store, lanes]
                    k.set(total, combine(store, k.get(total), value))
            for (store, _), total in totals.items():
                scalar = reduce_lanes(k.get(total), functools.partial(combine, store))
                buffer.accumulate(self._locate_in_buffer(self._make_local(outer, 0)), {store: scalar}, 1)

    def _make_local(self, outer: Sequence[Value], along: Value) -> list[Value]:
        """Complete a local position from its indices before the vector axis and its index along that axis."""
        return [*outer, along, *[0] * (len(self.shape) - self.axis - 1)]

    def _locate_in_buffer(self, local: Sequence[Value]) -> Expr:
        """Return the offset in the reduction buffer into which a local position is accumulated."""
        return flat_offset(self.buffer_shape, self._replace_reduced(local, [0] * len(local)))

    def _replace_reduced(self, values: Sequence[T], replacements: Sequence[T]) -> tuple[T, ...]:
        """Return `values`, but with the item of each reduced axis taken from `replacements`."""
        axes = zip(values, replacements, self.is_reduced)
        return tuple(replacement if is_reduced else value for value, replacement, is_reduced in axes)


def _add(origin: Sequence[Expr], local: Sequence[Value]) -> list[Expr]:
    return [start + i for start, i in zip(origin, local)]
