"""How an algorithm asks for its tensors in another layout. `compiler/layout/` makes the copies.

In the native layout, feature maps are NHWC. Filters are HWIO, which is (height, width, in / groups, out),
and never have 16 bits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import ROLES, Conv, FilterOrder, Geometry
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.kernels.sizes import round_up


@dataclass(frozen=True)
class ConvLayout:
    """What an algorithm needs of a convolution's two operands and its result.

    If the convolution has one group, channels of zeros are appended up to a `channel_multiple`. An RGB image
    would then be mostly zeros. So a strided convolution over few channels is rewritten by space-to-depth,
    where that takes fewer FLOPs: each block of stride by stride pixels becomes one pixel with many channels.
    """

    dtype: DType  # The type of all three tensors.
    filter_order: FilterOrder = "HWIO"
    channel_multiple: int = 1
    alignment: int = 1  # Each tensor starts at a multiple of this many bytes.

    def transform(self, g: Geometry) -> Geometry:
        """Return the geometry of the convolution that gives the same results in this layout."""
        if g.groups > 1:
            return g
        candidates = [self._pad_channels(g)]
        if g.in_channels < self.channel_multiple and g.dilation == (1, 1):
            candidates.append(self._pad_channels(g.apply_space_to_depth()))
        return min(candidates, key=lambda candidate: candidate.flops)

    def list_shapes(self, conv: Conv) -> tuple[Shape, ...]:
        """Return the shapes that the two operands and the result have in this layout."""
        return self.transform(conv.geometry).shapes(conv.kind, self.filter_order)

    def find_misfits(self, conv: Conv) -> list[int]:
        """Return the tensors that need a copy, by number: 0 and 1 are the operands, and 2 is the result."""
        misfits = []
        for slot, (tensor, shape) in enumerate(zip(conv.direct_tensors, self.list_shapes(conv))):
            has_wrong_order = ROLES[conv.kind][slot] == "w" and conv.filter_order != self.filter_order
            if tensor and (has_wrong_order or not self._suits(tensor, shape)):
                misfits.append(slot)
        return misfits

    def _suits(self, tensor: Tensor, shape: Shape) -> bool:
        is_aligned = tensor.byte_offset % self.alignment == 0
        return tensor.shape == shape and tensor.dtype is self.dtype and is_aligned

    def _pad_channels(self, g: Geometry) -> Geometry:
        inputs = round_up(g.in_channels, self.channel_multiple)
        return replace(g, in_channels=inputs, out_channels=round_up(g.out_channels, self.channel_multiple))
