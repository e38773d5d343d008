"""What the compiler asks of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Conv, Map
from cnnctl.graph.tensor import Tensor

Bytes = NDArray[np.uint8]
ALIGNMENT = 256  # of every buffer, and of every tensor in the pool


@dataclass(frozen=True)
class Algorithm:
    """One way to run a convolution pass. Name and knobs are all that a run records of it."""

    name: str
    knobs: tuple[tuple[str, int], ...] = ()
    deterministic: bool = True
    math_type: str = "fma"  # or "tensor_core", or "tensor_core_converted" where inputs are rounded first

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{knob}={value}" for knob, value in self.knobs)])


class Unsupported(Exception):
    """An algorithm cannot run this convolution. The message says why."""


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel on its arguments. Workspaces are ordinary tensors among them, planned like any other."""

    kernel: Any  # the back end's own; making it compiles nothing
    tensors: Sequence[Tensor]
    writes: Sequence[Tensor]
    layer: str
    aside: bool = False  # whether it may overlap those that follow, as far as their memory lets it


class Padding(Map):
    """A copy that only appends channels of zeros.

    A back end that asks for one must also run maps that store straight to the wider tensor, zeros and all.
    """


class Staged(NamedTuple):
    """A convolution on copies of its tensors, laid out as a library wants. A copy has one load and store."""

    before: Sequence[Map]
    conv: Conv
    after: Sequence[Map]


class Address(NamedTuple):
    buffer: Any
    offset: int  # in bytes


class Executable(Protocol):
    def run(self, count: int = 1) -> None:
        """Run all launches in order, `count` times over. May return before the device has finished."""

    def profile(self) -> list[float]:
        """Run once, and give each launch's time in seconds."""


class Backend(ABC):
    """One device. Reads and writes are ordered with runs."""

    name: str  # as a job's `device` spells it
    description: str  # the hardware, for people
    precisions: tuple[DType, ...]  # storage types that it runs, the default first
    wide_sums: bool = True  # see Precision
    fuses_convolutions: bool = True  # whether convolutions may absorb the maps next to them
    searches_when_untuned: bool = False  # whether its rules guess so poorly that a brief search pays
    only_when_tuned: tuple[str, ...] = ()  # algorithms that such a search leaves out

    @property
    def identity(self) -> str:
        """All that timings depend on: hardware, threads and library versions."""
        return f"{self.name} {self.description}"

    @abstractmethod
    def algorithms(self, conv: Conv) -> list[Algorithm]:
        """Every algorithm at its default knobs. The first is supported, and the best guess by rule."""

    def variants(self, conv: Conv, algorithm: Algorithm) -> list[Algorithm]:
        """The same algorithm with other knobs worth timing, likeliest first."""
        return []

    @abstractmethod
    def lower_conv(self, conv: Conv, algorithm: Algorithm) -> list[Launch]:
        """Raises Unsupported."""

    @abstractmethod
    def lower_map(self, op: Map) -> list[Launch]: ...

    def staged(self, conv: Conv, algorithm: Algorithm) -> Staged:
        """The copies that `lower_conv` would make, so that a whole program can do with fewer."""
        return Staged((), conv, ())

    def joined(self, launches: list[Launch]) -> list[Launch]:
        """The same work, in fewer launches if neighbours can share one."""
        return launches

    def scratch_bytes(self, launches: Sequence[Launch]) -> int:
        """Device memory that running these takes beyond their tensors."""
        return 0

    @abstractmethod
    def link(self, launches: Sequence[Launch], address: Callable[[Tensor], Address]) -> Executable:
        """Compile the kernels and bind their arguments. A launch may be listed more than once."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    def room_for_data(self) -> float:
        """The bytes of the largest data set to keep on the device. The feature maps need the rest."""
        return self.free_bytes() / 4

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A buffer of zeros."""

    def adopt(self, data: Bytes) -> Any:
        """A buffer that kernels only read. The host's own devices use `data` in place."""
        buffer = self.allocate(data.size)
        self.write(Address(buffer, 0), data)
        return buffer

    @abstractmethod
    def write(self, address: Address, data: Bytes) -> None: ...

    def staging(self, nbytes: int) -> Bytes:
        """Host memory that the device copies from quickly."""
        return np.empty(nbytes, np.uint8)

    def write_beside(self, address: Address, data: Bytes) -> None:
        """As `write`, for bytes that no run under way touches, so that it need not wait for them."""
        self.write(address, data)

    @abstractmethod
    def read(self, address: Address, nbytes: int) -> Bytes:
        """A copy."""

    def synchronize(self) -> None:  # noqa: B027 - the host's own devices have nothing to wait for
        """Wait until all runs have finished."""
