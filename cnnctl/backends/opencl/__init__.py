"""Any card with an OpenCL 1.2 driver, through pyopencl."""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import pyopencl as cl

from cnnctl.backends.base import Address, Bytes, Launch
from cnnctl.backends.gpu import GpuBackend
from cnnctl.backends.kernel_cache import generator_version
from cnnctl.backends.opencl.executable import OpenClExecutable, pieces
from cnnctl.cache import cache_folder
from cnnctl.errors import InputError, RunError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.dialects import OPENCL
from cnnctl.kernels.gpu.recipe import Limits

# A driver's remarks on generated code are of no use to whoever trains a network.
warnings.filterwarnings("ignore", category=cl.CompilerWarning)


def opencl_devices() -> list[Any]:
    """In the order of their numbers: discrete GPUs, integrated ones, and then the rest."""
    devices: list[Any] = []
    with contextlib.suppress(cl.Error):  # OpenCL reports having no platform, or no device, as an error
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += platform.get_devices()
    return sorted(devices, key=lambda device: (not is_discrete(device), not device.type & cl.device_type.GPU))


def is_discrete(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU) and not device.host_unified_memory


def describe(device: Any) -> str:
    kind = (
        "GPU" if is_discrete(device) else "integrated GPU" if device.type & cl.device_type.GPU else "no GPU"
    )
    return f"{device.name.strip()}, {kind}, {device.platform.name.strip()}"


def objection(device: Any) -> str | None:
    if not device.available or not device.compiler_available:
        return "its driver reports it busy, or has no compiler"
    if device.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
        return "its driver is older than OpenCL 1.2. Install a newer one"
    return None


@dataclass(frozen=True, eq=False)
class Buffer:
    memory: Any
    nbytes: int


@functools.cache
def _context(device: Any) -> Any:
    return cl.Context([device])


class OpenClBackend(GpuBackend):
    dialect = OPENCL
    kernels_per_program = 32  # starting a compiler takes as long as several kernels do

    def __init__(self, number: int, threads: int | None = None) -> None:
        self._device = device = opencl_devices()[number]
        group = min(Limits.threads, device.max_work_group_size, device.max_work_item_sizes[0])
        limits = Limits(group, min(Limits.shared_bytes, device.local_mem_size))
        super().__init__("opencl", number, describe(device), limits, threads)
        self.precisions = (DType.float32, DType.bfloat16, DType.float16)
        self.precisions += (DType.float64,) * bool(device.double_fp_config)
        self.largest_buffer: int = device.max_mem_alloc_size
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        with self._reporting():
            self._queue = cl.CommandQueue(_context(device))

    @property
    def identity(self) -> str:
        return f"opencl {self.description} {self._device.driver_version} {generator_version()}"

    @contextlib.contextmanager
    def _reporting(self, wanted: str = "this job") -> Iterator[None]:
        """Drivers allocate when a buffer is first used, so any call may find memory short."""
        try:
            yield
        except cl.MemoryError as error:
            raise self.out_of_memory(wanted) from error
        except cl.Error as error:
            raise RunError(f"{self.name} ({self.description}) failed: {error}") from error

    def compile(self, source: str) -> Any:
        exact = self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
        program = cl.Program(self._queue.context, source)
        return program.build(options, cache_dir=str(cache_folder("opencl")))

    def link(self, launches: Sequence[Launch], address: Callable[[Tensor], Address]) -> OpenClExecutable:
        bound, held = {}, set()
        with self._reporting():
            for launch, (program, name) in self.programs(launches, address).items():
                kernel = cl.Kernel(program, name)
                for slot, (buffer, offset) in enumerate(map(address, launch.tensors)):
                    kernel.set_arg(2 * slot, buffer.memory)
                    kernel.set_arg(2 * slot + 1, np.uint64(offset))
                    held.add(buffer)
                bound[launch] = pieces(kernel, launch.kernel)
        return OpenClExecutable(self._queue, [bound[launch] for launch in launches], held, self._reporting)

    def free_bytes(self) -> int:
        """OpenCL does not tell what other programs hold."""
        free = self._device.global_mem_size - sum(buffer.nbytes for buffer in self._buffers)
        return int(min(free, psutil.virtual_memory().available) if self._device.host_unified_memory else free)

    def room_for_data(self) -> float:
        return min(super().room_for_data(), self.largest_buffer)

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > self.largest_buffer:
            raise InputError(
                f"the job needs {nbytes:,} bytes in one buffer, for its feature maps or its data set, and "
                f"{self.name} allows {self.largest_buffer:,}. Lower train.micro_batch or data.size, "
                "or set device=cpu."
            )
        size = max(nbytes, 1)
        with self._reporting(f"another {nbytes:,} bytes"):
            buffer = Buffer(cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, size), size)
            cl.enqueue_fill_buffer(self._queue, buffer.memory, np.uint8(0), 0, size).wait()
        self._buffers.add(buffer)
        return buffer

    def write(self, address: Address, data: Bytes) -> None:
        with self._reporting():
            cl.enqueue_copy(self._queue, address.buffer.memory, data, dst_offset=address.offset)

    def read(self, address: Address, nbytes: int) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        with self._reporting():
            cl.enqueue_copy(self._queue, data, address.buffer.memory, src_offset=address.offset)
        return data

    def synchronize(self) -> None:
        with self._reporting():
            self._queue.finish()
