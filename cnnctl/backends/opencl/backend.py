"""Allocates memory, compiles kernels and binds launches on an OpenCL device."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import pyopencl as cl

from cnnctl.backends.base import Address, Bytes, Launch
from cnnctl.backends.gpu import CompiledKernel, GpuBackend
from cnnctl.backends.kernel_cache import hash_generator
from cnnctl.backends.opencl.driver import describe, find_devices
from cnnctl.backends.opencl.executable import Dispatch, OpenClExecutable, split_launch
from cnnctl.cache import get_cache_folder
from cnnctl.errors import InputError
from cnnctl.graph.dtypes import DType
from cnnctl.kernels.dialects import OPENCL
from cnnctl.kernels.gpu.spec import GpuLimits
from cnnctl.units import format_bytes

# A driver's warnings about generated code are of no use to someone who trains a network.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


@dataclass(frozen=True, eq=False)
class Buffer:
    memory: Any
    nbytes: int


_context_lock = threading.Lock()
_contexts: dict[Any, Any] = {}


def _get_context(device: Any) -> Any:
    """All back ends and compiler threads on one device share a context, and so can share compiled kernels."""
    with _context_lock:
        if device not in _contexts:
            _contexts[device] = cl.Context([device])
        return _contexts[device]


class OpenClBackend(GpuBackend):
    dialect = OPENCL
    kernels_per_program = 32  # Starting the compiler takes as long as compiling several kernels.
    driver_errors = (cl.Error,)

    def __init__(self, number: int, threads: int | None = None) -> None:
        self._device = device = find_devices()[number]
        limits = GpuLimits(
            threads=min(GpuLimits.threads, device.max_work_group_size, device.max_work_item_sizes[0]),
            shared_bytes=min(GpuLimits.shared_bytes, device.local_mem_size),
        )
        super().__init__("opencl", number, describe(device), limits, threads)
        self.precisions = (DType.float32, DType.bfloat16, DType.float16)
        if device.double_fp_config:
            self.precisions += (DType.float64,)
        self.largest_buffer: int = device.max_mem_alloc_size
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()

    @functools.cached_property
    def _queue(self) -> Any:
        """The queue is made on first use, so that a process that only plans does not occupy the card."""
        with self.use_device():
            return cl.CommandQueue(_get_context(self._device))

    @property
    def identity(self) -> str:
        return f"opencl {self.description} {self._device.driver_version} {hash_generator()}"

    def is_out_of_memory(self, error: Any) -> bool:
        """Drivers allocate a buffer when it is first used, so any call may run out of memory."""
        return isinstance(error, cl.MemoryError)

    def compile(self, source: str) -> Any:
        options = ["-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        program = cl.Program(_get_context(self._device), source)
        return program.build(options, cache_dir=str(get_cache_folder("opencl")))

    def bind(
        self, launch: Launch, compiled: CompiledKernel | None, addresses: Sequence[Address]
    ) -> list[Dispatch]:
        assert compiled, "OpenCL runs only generated kernels"
        kernel = cl.Kernel(compiled.program, compiled.name)
        for slot, (buffer, offset) in enumerate(addresses):
            kernel.set_arg(2 * slot, buffer.memory)
            kernel.set_arg(2 * slot + 1, np.uint64(offset))
        return split_launch(kernel, launch.kernel)

    def make_executable(self, bound: Sequence[list[Dispatch]], buffers: Collection[Any]) -> OpenClExecutable:
        return OpenClExecutable(self._queue, bound, buffers, self.use_device)

    def free_bytes(self) -> int:
        """This counts only our own buffers, because OpenCL does not tell what other programs hold."""
        free = self._device.global_mem_size - sum(buffer.nbytes for buffer in self._buffers)
        if self._device.host_unified_memory:
            free = min(free, psutil.virtual_memory().available)
        return int(free)

    def count_room_for_data(self) -> float:
        return min(super().count_room_for_data(), self.largest_buffer)

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > self.largest_buffer:
            raise InputError(
                f"the job needs {format_bytes(nbytes)} in one buffer, for its feature maps or its data set, "
                f"and {self.name} allows {format_bytes(self.largest_buffer)}. Lower train.micro_batch or "
                "data.size, or set device=cpu."
            )
        size = max(nbytes, 1)
        with self.use_device(f"another {format_bytes(nbytes)}"):
            buffer = Buffer(cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size), size)
            cl.enqueue_fill_buffer(self._queue, buffer.memory, np.uint8(0), 0, size).wait()
        self._buffers.add(buffer)
        return buffer

    def write(self, address: Address, data: Bytes) -> None:
        with self.use_device():
            cl.enqueue_copy(self._queue, address.buffer.memory, data, dst_offset=address.offset)

    def read(self, address: Address, nbytes: int) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        with self.use_device():
            cl.enqueue_copy(self._queue, data, address.buffer.memory, src_offset=address.offset)
        return data

    def synchronize(self) -> None:
        with self.use_device():
            self._queue.finish()
