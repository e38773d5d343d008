"""Fusion: fewer passes over memory for the same values."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cnnctl.compiler.inlining import inlined
from cnnctl.compiler.masks import with_masks
from cnnctl.compiler.merging import merged
from cnnctl.compiler.unrolling import unrolled
from cnnctl.graph.ops import Map, Op, pruned
from cnnctl.graph.tensor import Tensor


def fuse(ops: Sequence[Op], keep: Collection[Tensor], into_convolutions: bool) -> list[Op]:
    """Ops that still write all persistent tensors and those to `keep`."""
    ops = _hoisted(pruned(ops, keep))
    ops = pruned(inlined(unrolled(ops) if into_convolutions else ops, keep, into_convolutions), keep)
    ops = pruned(merged(ops, into_convolutions), keep)
    # A convolution hides the time of what it has absorbed behind its own arithmetic.
    return ops if into_convolutions else pruned(with_masks(ops), keep)


def _hoisted(ops: Sequence[Op]) -> list[Op]:
    """Per-channel maps of parameters first, so that none comes between a convolution and its epilogue."""
    pending = {tensor.root for op in ops for tensor in op.writes}
    early: list[Op] = []
    late: list[Op] = []
    for op in ops:
        movable = isinstance(op, Map) and len(op.shape) == 1 and not any(t.root.persistent for t in op.writes)
        if movable and pending.isdisjoint(tensor.root for tensor in op.reads):
            early.append(op)
            pending.difference_update(op.writes)
        else:
            late.append(op)
    return early + late
