"""The layout of parameters in flat buffers.

A step keeps all parameters in one buffer, and likewise their gradients and each part of the optimizer's
history. One kernel can then update many parameters. Checkpoints hold the same values by name instead.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.host import allocate_aligned
from cnnctl.graph.dtypes import DType
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.kernels.sizes import round_up
from cnnctl.layers import Network, Parameter
from cnnctl.training.storage.checkpoint import Arrays

ALIGNMENT = 16  # Each parameter starts at a multiple of this many elements, which is at least 64 bytes.


class FlatLayout:
    """The offset of each parameter in a flat buffer. The gaps between parameters hold zeros."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = parameters
        self.offsets: dict[str, int] = {}
        self.size = 0
        for parameter in parameters:
            self.offsets[parameter.name] = self.size
            self.size += _compute_padded_size(parameter)

    def make_buffer(self, name: str, dtype: DType) -> Tensor:
        return Tensor((self.size,), dtype, name, persistent=True)

    def place_tensors(self, tensors: Mapping[str, Tensor], buffer: Tensor) -> None:
        """Turn each tensor into a view of `buffer`, at the offset of the parameter that has its name."""
        for name, tensor in tensors.items():
            tensor.move_into(buffer, self.offsets[name])

    def fill(self, get_values: Callable[[Parameter], NDArray[Any]], dtype: DType) -> NDArray[Any]:
        """Make a flat array that holds `get_values(parameter)` at each parameter's offset."""
        flat = np.zeros(self.size, dtype.name)
        for parameter in self.parameters:
            self._view(flat, parameter)[...] = get_values(parameter)
        return flat

    def pack(self, arrays: Arrays, dtype: DType, prefix: str = "") -> NDArray[Any]:
        """Make a flat array from named arrays in PyTorch's layout, whose names start with `prefix`."""
        flat = allocate_aligned(self.size * dtype.itemsize).view(dtype.name)
        for parameter in self.parameters:
            parameter.from_torch(arrays[prefix + parameter.name], out=self._view(flat, parameter))
        return flat

    def unpack(self, flat: NDArray[Any], prefix: str = "") -> Arrays:
        """Split a flat array into named arrays in PyTorch's layout. This is the inverse of `pack`."""
        return {prefix + p.name: p.to_torch(self._view(flat, p)) for p in self.parameters}

    def unpack_in_place(self, flat: NDArray[Any], prefix: str) -> Arrays:
        """Do the same as `unpack`, but save memory by overwriting `flat` and returning views of it."""
        arrays = {}
        for parameter in self.parameters:
            view = self._view(flat, parameter)
            view[...] = parameter.to_torch(view).reshape(view.shape)
            arrays[prefix + parameter.name] = view.reshape(parameter.torch_shape)
        return arrays

    def _view(self, flat: NDArray[Any], parameter: Parameter) -> NDArray[Any]:
        start = self.offsets[parameter.name]
        return flat[start : start + parameter.tensor.size].reshape(parameter.tensor.shape)


@dataclass(frozen=True)
class ParameterGroup:
    """Neighbouring parameters that have the same multipliers, so that one kernel can update them all."""

    lr_mult: float
    decay_mult: float
    start: int
    shape: Shape
    matrix: str | None = None  # If set, the group is this one parameter, with the shape (inputs, outputs).

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def view(self, buffer: Tensor) -> Tensor:
        """Return the group's part of a flat buffer."""
        return buffer.view(self.shape, self.start)

    def intersect(self, span: range) -> ParameterGroup | None:
        """Return the part of the group that lies in `span`, if any. The span must not split a matrix."""
        start, stop = max(self.start, span.start), min(self.stop, span.stop)
        if start >= stop:
            return None
        return self if self.matrix else replace(self, start=start, shape=(stop - start,))


def sort_trained_parameters(network: Network) -> list[Parameter]:
    """List the parameters that are not frozen, with those that have equal multipliers next to each other."""
    trained = [parameter for parameter in network.parameters if parameter.lr_mult]
    return sorted(trained, key=lambda parameter: (parameter.lr_mult, parameter.decay_mult))


def lay_out_parameters(network: Network) -> FlatLayout:
    """Lay out the trained parameters, then the frozen ones, and then the running statistics.

    The trained ones come first so that they have the same offsets in the buffers of gradients and history.
    """
    frozen = [parameter for parameter in network.parameters if not parameter.lr_mult]
    return FlatLayout([*sort_trained_parameters(network), *frozen, *network.statistics])


def group_parameters(layout: FlatLayout, separate_matrices: bool) -> list[ParameterGroup]:
    """Split a layout into groups. With `separate_matrices`, each layer's filters are a group of their own."""

    def get_key(parameter: Parameter) -> tuple[float, float, str | None]:
        is_separate = separate_matrices and parameter.layout.filters
        return parameter.lr_mult, parameter.decay_mult, parameter.name if is_separate else None

    groups = []
    for (lr_mult, decay_mult, matrix), neighbours in itertools.groupby(layout.parameters, get_key):
        members = list(neighbours)
        first = members[0]
        shape: Shape = (sum(map(_compute_padded_size, members)),)
        if matrix:
            shape = (math.prod(first.tensor.shape[:-1]), first.tensor.shape[-1])
        groups.append(ParameterGroup(lr_mult, decay_mult, layout.offsets[first.name], shape, matrix))
    return groups


def collect_tensors(network: Network) -> dict[str, Tensor]:
    """Map the name of each parameter and running statistic to its tensor."""
    return {parameter.name: parameter.tensor for parameter in (*network.parameters, *network.statistics)}


def initialize_parameter(parameter: Parameter, given: Arrays, seed: int) -> NDArray[Any]:
    """Return the parameter's values from `given`, or else draw them from its initializer.

    The generator is seeded with the parameter's name too, so a change to one layer does not change the
    initial values of the others.
    """
    if parameter.name in given:
        return parameter.from_torch(given[parameter.name])
    rng = np.random.default_rng([seed, zlib.crc32(parameter.name.encode())])
    return parameter.initialize(rng)


def _compute_padded_size(parameter: Parameter) -> int:
    return round_up(parameter.tensor.size, ALIGNMENT)
