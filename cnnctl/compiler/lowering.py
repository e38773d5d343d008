"""Lowering: the back end turns each op into launches of kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from cnnctl.backends.base import Algorithm, Backend, Launch
from cnnctl.compiler.layout.copies import convert_conv
from cnnctl.graph.ops import Conv, Exchange, Op
from cnnctl.graph.tensor import Tensor

# It must answer by the layer, the pass and the geometry alone. Otherwise a rematerialized convolution could
# get another algorithm than the original, and round differently.
ChooseAlgorithm = Callable[[Conv], Algorithm]


class Lowering:
    """Lowers ops for one back end and one choice of algorithms. The plans of all levels share the results."""

    def __init__(self, backend: Backend, choose: ChooseAlgorithm) -> None:
        self.backend, self.choose = backend, choose
        self._launches: dict[Op, list[Launch]] = {}

    def lower(self, ops: Sequence[Op]) -> list[Launch]:
        for op in ops:
            if op not in self._launches:
                self._launches[op] = self._lower_op(op)
        return [launch for op in ops for launch in self._launches[op]]

    def lower_with_chains(self, ops: Sequence[Op], chains: Sequence[range]) -> list[Launch]:
        """Do the same as `lower`, except that the ops at the positions of each chain run together."""
        launches, done = [], 0
        for chain in chains:
            launches += self.lower(ops[done : chain.start])
            launches += self.backend.lower_chain(ops[chain.start : chain.stop])
            done = chain.stop
        return launches + self.lower(ops[done:])

    def _lower_op(self, op: Op) -> list[Launch]:
        if isinstance(op, Exchange):
            return [Launch(op, op.tensors, op.writes, op.layer)]
        if isinstance(op, Conv):
            return self.backend.lower_conv(op, self.choose(op))
        return self.backend.lower_map(op)


def lower_with_copies(backend: Backend, conv: Conv, algorithm: Algorithm) -> list[Launch]:
    """Lower a convolution that is not part of a program, together with the copies that its layout needs."""
    before, converted, after = convert_conv(conv, backend.require_layout(conv, algorithm))
    lowering = Lowering(backend, lambda _: algorithm)
    return lowering.lower([*before, converted, *after])


def count_workspace_bytes(op: Op, launches: Sequence[Launch]) -> int:
    """Return the bytes of the tensors that the launches of `op` use in addition to the op's own."""
    own = {tensor.root for tensor in op.tensors}
    used = {tensor.root for launch in launches for tensor in launch.tensors}
    return sum(tensor.nbytes for tensor in used - own)


def hoist_constant_launches(launches: Sequence[Launch]) -> tuple[list[Launch], list[Launch]]:
    """Split off the launches that depend only on constants, such as the packing of trained filters.

    Return those, which need to run only once, and then the others.
    """
    writer_counts = Counter(tensor.root for launch in launches for tensor in launch.writes)
    derived: set[Tensor] = set()
    setup: list[Launch] = []
    others: list[Launch] = []
    for launch in launches:
        written = {tensor.root for tensor in launch.writes}
        read = {tensor.root for tensor in launch.tensors} - written
        is_only_writer = all(writer_counts[tensor] == 1 and not tensor.persistent for tensor in written)
        if read and is_only_writer and all(tensor.constant or tensor in derived for tensor in read):
            setup.append(launch)
            derived |= written
        else:
            others.append(launch)
    return setup, others
