"""A network's parameters, and their conversion to and from PyTorch's layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.layers.initializers import Fans, Initializer

Array = NDArray[Any]
COPY_BLOCK = 16  # A transposition copies this many channels at a time.


@dataclass(frozen=True)
class Layout:
    """A parameter's shape in cnnctl and in PyTorch.

    A vector is the same in both. Filters are not: cnnctl orders their axes as (height, width, in, out), and
    PyTorch as (out, in, height, width). For filters, `filters` holds the four sizes in cnnctl's order.
    """

    shape: Shape
    torch_shape: Shape
    filters: Shape | None = None

    @classmethod
    def vector(cls, size: int) -> Layout:
        return cls((size,), (size,))

    @classmethod
    def convolution(cls, height: int, width: int, inputs: int, outputs: int) -> Layout:
        shape = (height, width, inputs, outputs)
        return cls(shape, (outputs, inputs, height, width), shape)

    @classmethod
    def dense(cls, height: int, width: int, channels: int, units: int) -> Layout:
        """PyTorch flattens a feature map with its channels first, so these weights are reordered too."""
        features = height * width * channels
        return cls((1, 1, features, units), (units, features), (height, width, channels, units))

    @property
    def fans(self) -> Fans:
        """The fan-in and the fan-out."""
        if self.filters is None:
            return self.shape[0], self.shape[0]
        height, width, inputs, outputs = self.shape
        return height * width * inputs, height * width * outputs


@dataclass(frozen=True, eq=False)
class Parameter:
    """A weight, a bias or a running statistic. It has the name that PyTorch would give it."""

    name: str
    tensor: Tensor
    layout: Layout
    init: Initializer
    fans: Fans
    lr_mult: float = 0.0
    decay_mult: float = 0.0

    @property
    def torch_shape(self) -> Shape:
        return self.layout.torch_shape

    def initialize(self, rng: np.random.Generator) -> Array:
        """Draw initial values, in cnnctl's layout."""
        return self.init.draw(rng, self.tensor.shape, self.fans).astype(self.tensor.dtype.name)

    def to_torch(self, array: Array) -> Array:
        """Convert values from cnnctl's layout to PyTorch's."""
        if self.layout.filters:
            transposed = array.reshape(self.layout.filters).transpose(3, 2, 0, 1)
            array = np.empty(transposed.shape, array.dtype)
            _copy_in_blocks(transposed, array, axis=1)
        return np.ascontiguousarray(array).reshape(self.torch_shape)

    def from_torch(self, array: Array, out: Array | None = None) -> Array:
        """Convert values from PyTorch's layout to cnnctl's, in the contiguous array `out` if it is given."""
        out = np.empty(self.tensor.shape, array.dtype) if out is None else out
        if self.layout.filters:
            height, width, inputs, outputs = self.layout.filters
            transposed = array.reshape(outputs, inputs, height, width).transpose(2, 3, 1, 0)
            _copy_in_blocks(transposed, out.reshape(transposed.shape), axis=3)
        else:
            out[...] = array.reshape(out.shape)
        return out


def _copy_in_blocks(view: Array, copy: Array, axis: int) -> None:
    """Copy a transposed array into a contiguous one, one block of `axis` at a time.

    Each block fits in the CPU's cache, which makes a large copy several times faster.
    """
    source, target = np.moveaxis(view, axis, 0), np.moveaxis(copy, axis, 0)
    for start in range(0, len(source), COPY_BLOCK):
        target[start : start + COPY_BLOCK] = source[start : start + COPY_BLOCK]
