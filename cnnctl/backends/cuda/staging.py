"""The copies around a call to cuDNN, as ordinary maps.

cuDNN wants filters as (out, height, width, in / groups) in the feature maps' type and, to use tensor cores
well, channels in multiples of eight.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import NEVER, indices, where
from cnnctl.graph.maths import minimum
from cnnctl.graph.ops import Conv, Geometry, Map, Pass, Store
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.c import HALVES
from cnnctl.kernels.sizes import round_up

ALIGNMENT = 16  # bytes, of every pointer that cuDNN gets
FILTER_SLOT = {"forward": 1, "backward_data": 1, "backward_filter": 2}
TO_CUDNN, FROM_CUDNN, SAME = (3, 0, 1, 2), (1, 2, 3, 0), (0, 1, 2, 3)


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on."""

    kind: Pass
    geometry: Geometry
    dtype: DType

    @classmethod
    def of(cls, conv: Conv) -> Problem:
        g, dtype = conv.geometry, conv.operands[0].attr.dtype
        if dtype in HALVES and g.groups == 1:
            g = replace(g, in_channels=round_up(g.in_channels, 8), out_channels=round_up(g.out_channels, 8))
        return cls(conv.kind, g, dtype)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the two operands and the result."""
        shapes = list(self.geometry.shapes(self.kind))
        shapes[FILTER_SLOT[self.kind]] = tuple(self.geometry.filter_shape[axis] for axis in TO_CUDNN)
        return shapes


def staged(conv: Conv) -> tuple[list[Map], list[Tensor], list[Map]]:
    """The maps before the call, its operands and result, and the maps after it."""
    problem, before, passed, after = Problem.of(conv), [], [], []
    ours = [*(operand.attr for operand in conv.operands), *conv.writes]
    for slot, (tensor, shape) in enumerate(zip(ours, problem.shapes)):
        is_filter = slot == FILTER_SLOT[conv.kind]
        ready = (tensor.shape, tensor.dtype, tensor.byte_offset % ALIGNMENT) == (shape, problem.dtype, 0)
        if ready and not is_filter:
            passed.append(tensor)
            continue
        passed.append(Tensor(shape, problem.dtype, conv.layer))
        if slot < 2:
            before.append(_copy(tensor, passed[-1], FROM_CUDNN if is_filter else SAME, conv.layer))
        else:
            after.append(_copy(passed[-1], tensor, TO_CUDNN if is_filter else SAME, conv.layer))
    return before, passed, after


def _copy(source: Tensor, target: Tensor, axes: tuple[int, ...], layer: str) -> Map:
    """`axes` gives the target's axis for each of the source's. What the source lacks is zero."""
    position, exists = [], ~NEVER
    for axis, size in zip(axes, source.shape):
        i = indices(target.shape)[axis]
        position.append(minimum(i, size - 1))
        exists &= i < size
    return Map(target.shape, (Store(target, where(exists, source.at(*position), 0)),), layer)
