"""The half of the CUDA back end that uses the card, through CuPy: memory, compiled kernels and launches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from cnnctl.backends.base import Address, Algorithm, Bytes, Launch
from cnnctl.backends.cuda import nvrtc
from cnnctl.backends.cuda.cudnn_layout import CudnnConv
from cnnctl.backends.cuda.driver import Card, explain_broken_cudnn
from cnnctl.backends.cuda.executable import CudaExecutable, StreamCall, bind_kernel
from cnnctl.backends.cuda.planner import CudaPlanner, CudnnCall
from cnnctl.backends.gpu import CompiledKernel
from cnnctl.errors import InputError
from cnnctl.units import format_bytes

if TYPE_CHECKING:
    from cnnctl.backends.cuda.cudnn_plans import Cudnn

runtime = cupy.cuda.runtime
OUT_OF_MEMORY = 2  # The status is the same in CUDA's runtime API and in its driver API.


class CudaBackend(CudaPlanner):
    driver_errors = (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)

    def __init__(self, number: int, card: Card, threads: int | None = None) -> None:
        super().__init__(number, card, threads)
        self._device, self._capability = cupy.cuda.Device(number), card.capability
        with self.use_device():
            self.stream = cupy.cuda.Stream(non_blocking=True)
            self.side_stream = cupy.cuda.Stream(non_blocking=True)
            self._copy_stream = cupy.cuda.Stream(non_blocking=True)
            self._cudnn = _load_cudnn() if self.has_cudnn else None

    @contextlib.contextmanager
    def use_device(self, purpose: str = "this job") -> Iterator[None]:
        """This also makes the card the current one of the calling thread.

        It does not switch back afterwards. That would create a context on card 0, which takes memory there.
        """
        with super().use_device(purpose):
            self._device.use()
            yield

    def is_out_of_memory(self, error: Any) -> bool:
        return bool(error.status == OUT_OF_MEMORY)

    def free_bytes(self) -> int:
        with self.use_device():
            return int(runtime.memGetInfo()[0])

    def describe_libraries(self) -> str:
        cudnn = self._cudnn.version if self._cudnn else "no cuDNN"
        return f"{runtime.driverGetVersion()} NVRTC {nvrtc.get_version()} {cudnn}"

    def suggest_cudnn_algorithms(self, conv: CudnnConv, brief: bool) -> list[Algorithm]:
        assert self._cudnn
        with self.use_device():
            return self._cudnn.suggest_algorithms(conv, brief)

    def find_cudnn_workspace(self, call: CudnnCall) -> int:
        assert self._cudnn
        with self.use_device():
            return self._cudnn.build_plan(call.conv, call.algorithm).workspace_bytes

    def compile(self, source: str) -> Any:
        machine_code = nvrtc.compile_cached(source, self._capability)
        module = cupy.cuda.Module()
        with self.use_device():
            module.load(machine_code)
        return module

    def bind(
        self, launch: Launch, compiled: CompiledKernel | None, addresses: Sequence[Address]
    ) -> StreamCall:
        """A launch's kernel is a generated one, a CudnnCall, or a function of the pointers and a stream."""
        kernel, pointers = launch.kernel, [_get_pointer(address) for address in addresses]
        if compiled:
            function = compiled.program.get_function(compiled.name)
            enqueue = bind_kernel(function, kernel.groups, kernel.threads, pointers)
        elif self._cudnn and isinstance(kernel, CudnnCall):
            enqueue = functools.partial(
                self._cudnn.build_plan(kernel.conv, kernel.algorithm).execute, pointers
            )
        else:
            enqueue = functools.partial(kernel, pointers)

        memory = {t: range(start, start + t.nbytes) for t, start in zip(launch.tensors, pointers)}
        return StreamCall(
            enqueue, launch.side_stream, list(memory.values()), [memory[t] for t in launch.writes]
        )

    def make_executable(self, bound: Sequence[StreamCall], buffers: Collection[Any]) -> CudaExecutable:
        return CudaExecutable(self, bound, buffers)

    def allocate(self, nbytes: int) -> Any:
        """This bypasses CuPy's memory pool, which would keep freed buffers and round sizes up."""
        with self.use_device(f"another {format_bytes(nbytes)}"):
            memory = cupy.cuda.Memory(max(nbytes, 1))
            runtime.memsetAsync(memory.ptr, 0, nbytes, self.stream.ptr)
            self.stream.synchronize()  # Otherwise the zeros could overwrite a later upload on its own stream.
        return memory

    def allocate_pinned(self, nbytes: int) -> Bytes:
        with self.use_device(f"another {format_bytes(nbytes)}"):
            pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(max(nbytes, 1)), 0)
        return np.frombuffer(pinned, np.uint8, nbytes)

    def write(self, address: Address, data: Bytes) -> None:
        target, source = _get_pointer(address), data.ctypes.data
        self._copy(self.stream, target, source, data.size, runtime.memcpyHostToDevice)

    def write_concurrently(self, address: Address, data: Bytes) -> None:
        target, source = _get_pointer(address), data.ctypes.data
        self._copy(self._copy_stream, target, source, data.size, runtime.memcpyHostToDevice)

    def write_repeated(self, address: Address, pattern: Bytes, nbytes: int) -> None:
        """Upload the pattern once. The card then doubles the filled part until it is long enough."""
        start, filled = _get_pointer(address), pattern.size
        self.write(address, pattern[:nbytes])
        with self.use_device():
            while filled < nbytes:
                size = min(filled, nbytes - filled)
                runtime.memcpyAsync(
                    start + filled, start, size, runtime.memcpyDeviceToDevice, self.stream.ptr
                )
                filled += size

    def read(self, address: Address, nbytes: int) -> Bytes:
        return self._download(self.stream, address, nbytes)

    def read_concurrently(self, address: Address, nbytes: int) -> Bytes:
        return self._download(self._copy_stream, address, nbytes)

    def _download(self, stream: Any, address: Address, nbytes: int) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        self._copy(stream, data.ctypes.data, _get_pointer(address), nbytes, runtime.memcpyDeviceToHost)
        return data

    def _copy(self, stream: Any, target: int, source: int, nbytes: int, direction: int) -> None:
        with self.use_device():
            runtime.memcpyAsync(target, source, nbytes, direction, stream.ptr)
            stream.synchronize()

    def synchronize(self) -> None:
        with self.use_device():
            self.stream.synchronize()


def _load_cudnn() -> Cudnn:
    """A cuDNN that does not load stops the job, because training without it is many times slower."""
    try:
        from cnnctl.backends.cuda.cudnn_plans import Cudnn

        return Cudnn()
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(explain_broken_cudnn(error)) from error


def _get_pointer(address: Address) -> int:
    return int(address.buffer.ptr + address.offset)
