"""Fusion: fewer passes over memory for the same values."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cnnctl.compiler.inlining import inlined
from cnnctl.compiler.merging import merged
from cnnctl.graph.ops import Op, pruned
from cnnctl.graph.tensor import Tensor


def fuse(ops: Sequence[Op], keep: Collection[Tensor], into_convolutions: bool) -> list[Op]:
    """Ops that still write all persistent tensors and those to `keep`."""
    ops = pruned(inlined(pruned(ops, keep), keep, into_convolutions), keep)
    return pruned(merged(ops, into_convolutions), keep)
