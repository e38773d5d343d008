"""Finds the convolutions of a trained network that the kernels in `kernels/cpu/chain` should run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from cnnctl.backends.base import Algorithm
from cnnctl.graph.ops import Conv, Map, Op, is_whole_temporary
from cnnctl.graph.substitution import substitute
from cnnctl.graph.tensor import Tensor
from cnnctl.graph.usedef import UseDef
from cnnctl.kernels.cpu.chain.packing import plan_gemm
from cnnctl.kernels.cpu.chain.template import Chain
from cnnctl.kernels.cpu.conv.space_to_depth import can_fold
from cnnctl.kernels.cpu.target import Target

MIN_IMAGE_FLOPS = 1 << 19  # A chain with less work for each image is not worth the time to compile it.
MAX_FILTER_COLUMNS = 11  # A row of a depthwise filter is held in registers.
MAX_SCRATCH_BYTES = 8 << 20


def make_chain(ops: Sequence[Op]) -> Chain:
    """Give the ops of a chain their roles. A map at the end joins the last convolution's epilogue."""
    convs = [op for op in ops if isinstance(op, Conv)]
    if isinstance(ops[-1], Map):
        convs[-1] = convs[-1].with_stores(convs[-1].stores + substitute(ops[-1], convs[-1].stores).stores)
    dense = None if convs[0].geometry.groups > 1 else convs.pop(0)
    depthwise = convs.pop(0) if convs and convs[0].geometry.groups > 1 else None
    return Chain(dense, depthwise, *convs)


class ChainFinder:
    """Groups consecutive ops into chains. Only convolutions with constant filters take part."""

    def __init__(
        self,
        ops: Sequence[Op],
        keep: Collection[Tensor],
        choose: Callable[[Conv], Algorithm],
        target: Target,
        threads: int,
    ) -> None:
        self._ops, self._choose, self._target, self._threads = ops, choose, target, threads
        self._usedef, self._kept = UseDef(ops), {tensor.root for tensor in keep}

    def find_chains(self) -> list[range]:
        """Return the positions of the ops of each chain."""
        chains, start = [], 0
        while start < len(self._ops):
            longest = self._find_longest(start)
            if longest and self._is_worthwhile(longest):
                chains += self._split_if_quicker(longest)
            start += len(longest) or 1
        return chains

    def _find_longest(self, start: int) -> range:
        stop = start
        if self._is_dense(self._ops[start]):
            stop += 1
        if self._is_depthwise(self._ops[start]) or (
            stop > start and self._continues(stop, self._is_depthwise)
        ):
            stop += 1
            if self._sums_images(stop):
                return range(start, stop + 1)
        if stop > start and self._continues(stop, self._is_pointwise):
            # A 1x1 convolution that widens the map for a depthwise one belongs with that, in the next chain.
            widens = self._ops[stop].shape[3] > self._ops[stop - 1].shape[3]
            stop += not (widens and self._continues(stop + 1, self._is_depthwise))
        return range(start, stop)

    def _is_worthwhile(self, positions: range) -> bool:
        chain = self._make_chain(positions)
        dense = chain.dense and chain.dense.geometry
        # Copying the windows costs more than an implicit GEMM does, unless it allows the faster microkernel.
        copies_windows = dense and dense.kernel != (1, 1) and not chain.depthwise
        if dense and copies_windows and not plan_gemm(dense, self._target, chain.dtype).is_paired:
            return False
        flops = sum(conv.geometry.flops // conv.geometry.batch for conv in chain.convs)
        scratch_bytes = chain.choose_blocking(self._target, self._threads).scratch_bytes
        return flops >= MIN_IMAGE_FLOPS and scratch_bytes <= MAX_SCRATCH_BYTES

    def _split_if_quicker(self, positions: range) -> list[range]:
        """With few pixels, threads divide the channels. A last 1x1 convolution then runs by itself."""

        def estimate_cycles(parts: list[range]) -> float:
            return sum(self._make_chain(p).choose_blocking(self._target, self._threads).cycles for p in parts)

        if self._make_chain(positions).pointwise is None:
            return [positions]
        return min([positions], [positions[:-1], positions[-1:]], key=estimate_cycles)

    def _make_chain(self, positions: range) -> Chain:
        return make_chain(self._ops[positions.start : positions.stop])

    def _continues(self, position: int, has_role: Callable[[Op], bool]) -> bool:
        """Whether the op at `position` has this role, and its source is all that the op before it stores."""
        if position == len(self._ops):
            return False
        before, op = self._ops[position - 1 : position + 1]
        if not (isinstance(op, Conv) and has_role(op) and before.writes == op.direct_tensors[:1]):
            return False
        (source,) = before.writes
        is_private = is_whole_temporary(source, before) and source not in self._kept
        has_one_use = self._usedef.readers(source) == [position] and all(
            tensor.root is not source for tensor in op.epilogue.reads
        )
        return is_private and has_one_use

    def _sums_images(self, position: int) -> bool:
        """Whether the op at `position` only pools each image of the result before it."""
        if position == len(self._ops):
            return False
        before, op = self._ops[position - 1 : position + 1]
        if not isinstance(op, Map) or op.shape != before.shape or len(before.stores) > 1:
            return False
        pools = op.reduced_shape == (op.shape[0], 1, 1, op.shape[3]) and all(s.reduce for s in op.stores)
        return pools and list(op.loads) == [before.writes[0].over(op.shape)] and not before.stores[0].reduce

    def _is_dense(self, op: Op) -> bool:
        if not (isinstance(op, Conv) and _is_trained(op)):
            return False
        g = op.geometry
        if g.groups > 1 or (g.kernel == (1, 1) and g.padding != (0, 0)):
            return False
        # Winograd's convolution saves much more than pairing does, unless it is left with a stride.
        is_strided = min(g.stride) > 1 and not can_fold(op) and plan_gemm(g, self._target, op.dtype).is_paired
        return is_strided or not self._choose(op).name.startswith("winograd")

    def _is_pointwise(self, op: Op) -> bool:
        return (
            isinstance(op, Conv) and op.geometry.kernel == op.geometry.stride == (1, 1) and self._is_dense(op)
        )

    def _is_depthwise(self, op: Op) -> bool:
        if not (isinstance(op, Conv) and _is_trained(op)):
            return False
        g = op.geometry
        has_narrow_padding = g.padding[0] <= (g.kernel[0] - 1) * g.dilation[0]
        is_depthwise = g.groups == g.in_channels == g.out_channels > 1
        return is_depthwise and has_narrow_padding and g.kernel[1] <= MAX_FILTER_COLUMNS


def _is_trained(conv: Conv) -> bool:
    """Whether this is a forward pass with constant filters, over images rather than rows of features."""
    is_constant = conv.kind == "forward" and conv.operands[1].attr.root.constant
    return is_constant and conv.geometry.out_size != (1, 1) and conv.storage is conv.dtype
