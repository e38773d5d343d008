"""The interface between the compiler and a device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.layout import ConvLayout
from cnnctl.graph.dtypes import DType
from cnnctl.graph.fusion import Fusion, classify_conv
from cnnctl.graph.ops import Conv, Map, Op
from cnnctl.graph.tensor import Tensor

Bytes = NDArray[np.uint8]
ALIGNMENT = 256  # Every buffer, and every tensor in the pool, starts at a multiple of this many bytes.


@dataclass(frozen=True)
class Algorithm:
    """One way to run a convolution pass. Its knobs are its tunable parameters, such as tile sizes."""

    name: str
    knobs: tuple[tuple[str, int], ...] = ()
    deterministic: bool = True
    math_type: str = "fma"  # The others are "tensor_core", and "tensor_core_converted" for rounded inputs.

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{knob}={value}" for knob, value in self.knobs)])


class Unsupported(Exception):
    """An algorithm cannot run this convolution. The message says why."""


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel with its arguments. A workspace is an ordinary tensor among them, and lives in the pool."""

    kernel: Any  # The back end's own description of the kernel. Making it compiles nothing.
    tensors: Sequence[Tensor]
    writes: Sequence[Tensor]  # Those of `tensors` that the kernel writes.
    layer: str
    side_stream: bool = False  # Whether it may run beside later launches that do not depend on it.


class Address(NamedTuple):
    buffer: Any
    offset: int  # It is in bytes.


class Executable(Protocol):
    def run(self, count: int = 1) -> None:
        """Run all launches in order, `count` times over. It may return before the device has finished."""

    def profile(self) -> list[float]:
        """Run once, and return the time of each launch in seconds."""


class Backend(ABC):
    """One device. Reads, writes and runs take effect in the order in which they are called."""

    name: str  # It is spelled as in a job's `device` key.
    description: str  # It names the hardware, for people to read.
    precisions: tuple[DType, ...]  # The storage types that it can run, with the default first.
    float64_sums: bool = True  # Whether it adds float64 numbers cheaply.
    has_channel_slices: bool = False  # Whether all its kernels take the views of `Tensor.slice_channels`.
    min_bitmask_elements: float = math.inf  # A ReLU's mask is saved as bits for feature maps this large.
    pads_stores: bool = False  # Whether a map can store to a tensor with more channels, and zero the rest.
    # Whether its heuristic cannot be relied on. A run then searches briefly, and checks all that it uses.
    searches_when_untuned: bool = False
    fuses_untimed: bool = True  # If this is false, only a search or a pin makes a convolution fuse anything.
    tuned_only: tuple[str, ...] = ()  # Only a search or a pin may choose the algorithms with these names.
    overwrites_vectors: bool = True  # Whether a per-channel result may be stored over a dead operand.
    # Whether a kernel for both backward passes reads each element of x only before it stores that of dx.
    overwrites_paired_input: bool = False

    @property
    def identity(self) -> str:
        """Everything that timings depend on: the hardware, the threads and the libraries' versions."""
        return f"{self.name} {self.description}"

    @abstractmethod
    def list_algorithms(self, conv: Conv) -> list[Algorithm]:
        """List every algorithm for an unfused convolution, at its default knobs.

        The first is the heuristic's choice, and it must work.
        """

    def list_contenders(self, conv: Conv) -> list[Algorithm]:
        """List the algorithms that may win and are quick to prepare, with the heuristic's choice first.

        A brief search times only these.
        """
        return self.list_algorithms(conv)

    def list_variants(self, conv: Conv, algorithm: Algorithm) -> list[Algorithm]:
        """List the same algorithm with other knobs that are worth timing, the most promising first."""
        return []

    def declare_fusion(self, conv: Conv) -> Mapping[str, Fusion]:
        """Say, by name, what each algorithm can have fused into it. One that is not listed fuses nothing.

        The answer may depend only on the pass and the geometry. An algorithm must run any part of what it
        declares, down to the bare convolution, because the compiler fuses only where that pays.
        """
        return {}

    def require_layout(self, conv: Conv, algorithm: Algorithm) -> ConvLayout | None:
        """Return the layout in which the algorithm needs its tensors, unless that is the native one."""
        return None

    def lower_conv(self, conv: Conv, algorithm: Algorithm) -> list[Launch]:
        """Return the launches that run `conv`. Raise Unsupported if the algorithm cannot run it as it is."""
        if missing := classify_conv(conv) & ~self.declare_fusion(conv).get(algorithm.name, Fusion.NONE):
            raise Unsupported(f"it cannot fuse: {', '.join(missing.to_names())}")
        layout = self.require_layout(conv, algorithm)
        is_misfit = any(map(layout.find_misfits, conv.passes)) if layout else conv.filter_order != "HWIO"
        if is_misfit:
            raise Unsupported("it needs its tensors in another layout")
        return self.emit_conv(conv, algorithm)

    @abstractmethod
    def emit_conv(self, conv: Conv, algorithm: Algorithm) -> list[Launch]:
        """Do the work of `lower_conv`, after that has made its checks. This may raise Unsupported too."""

    @abstractmethod
    def lower_map(self, op: Map) -> list[Launch]: ...

    def find_chains(
        self, ops: Sequence[Op], keep: Collection[Tensor], choose: Callable[[Conv], Algorithm]
    ) -> list[range]:
        """Return the runs of consecutive ops that go to `lower_chain` instead of the usual lowering."""
        return []

    def lower_chain(self, ops: Sequence[Op]) -> list[Launch]:
        """Return the launches of a chain. They need not store what only the chain itself reads."""
        raise NotImplementedError

    def merge_launches(self, launches: list[Launch], may_delay: bool = True) -> list[Launch]:
        """Return the same work in fewer launches, where neighbours can be merged into one.

        If it `may_delay` launches to make them neighbours, their operands stay in memory for longer.
        """
        return launches

    def count_scratch_bytes(self, launches: Sequence[Launch]) -> int:
        """Return the device memory that these launches need in addition to their tensors."""
        return 0

    @abstractmethod
    def link(self, launches: Sequence[Launch], address: Callable[[Tensor], Address]) -> Executable:
        """Compile the kernels and bind their arguments. A launch may be listed more than once."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    def count_room_for_data(self) -> float:
        """Return the bytes of the largest data set to keep on the device. Feature maps need the rest."""
        return self.free_bytes() / 4

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Return a new buffer, filled with zeros."""

    def adopt(self, data: Bytes) -> Any:
        """Return a buffer of `data` that kernels only read. A device on the host uses `data` in place."""
        buffer = self.allocate(data.size)
        self.write(Address(buffer, 0), data)
        return buffer

    @abstractmethod
    def write(self, address: Address, data: Bytes) -> None: ...

    def write_repeated(self, address: Address, pattern: Bytes, nbytes: int) -> None:
        """Fill so many bytes with copies of `pattern`. The last copy may be cut short."""
        self.write(address, np.resize(pattern, nbytes))

    def allocate_pinned(self, nbytes: int) -> Bytes:
        """Allocate pinned host memory, which the device copies from quickly."""
        return np.empty(nbytes, np.uint8)

    def write_concurrently(self, address: Address, data: Bytes) -> None:
        """Write without waiting for the runs under way. None of them may touch these bytes."""
        self.write(address, data)

    @abstractmethod
    def read(self, address: Address, nbytes: int) -> Bytes:
        """Return a copy of the bytes on the host."""

    def read_concurrently(self, address: Address, nbytes: int) -> Bytes:
        """Read on any thread, without waiting for the runs under way. None of them may write these bytes."""
        return self.read(address, nbytes)

    def synchronize(self) -> None:  # noqa: B027 - A device on the host has nothing to wait for.
        """Wait until all runs have finished."""
