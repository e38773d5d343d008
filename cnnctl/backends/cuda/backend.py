"""Memory, launches and graphs on an NVIDIA card, through CuPy."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from cnnctl.backends.base import Address, Algorithm, Bytes, Launch, Unsupported
from cnnctl.backends.cuda import nvrtc
from cnnctl.backends.cuda.staging import Problem, staged
from cnnctl.backends.gpu import GpuBackend, prefers_direct
from cnnctl.backends.kernel_cache import generator_version
from cnnctl.errors import RunError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Conv
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.dialects import CUDA
from cnnctl.kernels.gpu.recipe import Limits

if TYPE_CHECKING:
    from cnnctl.backends.cuda.plans import Planner

Call = Callable[[], None]
runtime = cupy.cuda.runtime
OUT_OF_MEMORY = 2  # the status, in both of CUDA's interfaces
HOLD = """extern "C" __global__ void hold(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}"""
CYCLES_PER_CALL = 200_000  # more than Python takes to queue one


class CudaBackend(GpuBackend):
    dialect = CUDA
    kernels_per_program = 1  # so each is cached for any network that has it
    searches_when_untuned = True  # cuDNN's first suggestion is often far from its best

    def __init__(self, number: int, description: str, threads: int | None = None) -> None:
        super().__init__("cuda", number, description, Limits(), threads)
        self._number = number
        with self.current():
            self._capability = int(cupy.cuda.Device(number).compute_capability)
            self.stream = cupy.cuda.Stream(non_blocking=True)
        # Older cards store bfloat16 just as well, but have no tensor cores for it.
        usual = (DType.bfloat16, DType.float32) if self._capability >= 80 else (DType.float32, DType.bfloat16)
        self.precisions = (*usual, DType.float16, DType.float64)

    @contextlib.contextmanager
    def current(self, wanted: str = "this job") -> Iterator[None]:
        """Makes this the calling thread's card, and turns its failures into messages."""
        try:
            with cupy.cuda.Device(self._number):
                yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            if error.status == OUT_OF_MEMORY:
                raise self.out_of_memory(wanted) from error
            raise RunError(f"{self.name} ({self.description}) failed: {error}") from error

    @functools.cached_property
    def _planner(self) -> Planner | None:
        try:
            from cnnctl.backends.cuda.plans import Planner

            with self.current():
                return Planner(self.stream.ptr)
        except (ImportError, OSError, RuntimeError):  # the front end is missing, or cuDNN itself
            return None

    @property
    def identity(self) -> str:
        libraries = f"NVRTC {nvrtc.version()} {self._planner.version if self._planner else 'no cuDNN'}"
        return f"cuda {self.description} {runtime.driverGetVersion()} {libraries} {generator_version()}"

    def _cudnn_algorithms(self, conv: Conv) -> list[Algorithm]:
        with self.current():
            return self._planner.algorithms(Problem.of(conv)) if self._planner else []

    def algorithms(self, conv: Conv) -> list[Algorithm]:
        engines: dict[str, Algorithm] = {}
        for algorithm in self._cudnn_algorithms(conv):
            engines.setdefault(algorithm.name, algorithm)
        ours = super().algorithms(conv)
        return [*ours, *engines.values()] if prefers_direct(conv) else [*engines.values(), *ours]

    def variants(self, conv: Conv, algorithm: Algorithm) -> list[Algorithm]:
        others = [a for a in self._cudnn_algorithms(conv) if a.name == algorithm.name and a != algorithm]
        return others + super().variants(conv, algorithm)

    def lower_conv(self, conv: Conv, algorithm: Algorithm) -> list[Launch]:
        if not algorithm.name.startswith("cudnn"):
            return super().lower_conv(conv, algorithm)
        if not self._planner:
            raise Unsupported("cuDNN is not installed")
        with self.current():
            plan = self._planner.plan(Problem.of(conv), algorithm)
        before, tensors, after = staged(conv)
        tensors.append(Tensor((max(plan.workspace_bytes, 1),), DType.uint8, conv.layer))
        first, last = ([x for op in ops for x in self.lower_map(op)] for ops in (before, after))
        return [*first, Launch(plan, tensors, tensors[2:], conv.layer), *last]

    def compile(self, source: str) -> Any:
        code, module = nvrtc.machine_code(source, self._capability), cupy.cuda.Module()
        with self.current():
            module.load(code)
        return module

    def call(self, module: Any, name: str, groups: int, threads: int, arguments: Sequence[int]) -> Call:
        """Pointers pass as the 64-bit integers that they are."""
        values = tuple(map(np.uint64, arguments))
        return functools.partial(module.get_function(name), (groups,), (threads,), values, stream=self.stream)

    def link(self, launches: Sequence[Launch], address: Callable[[Tensor], Address]) -> CudaExecutable:
        programs, calls = self.programs(launches, address), {}
        held: set[Any] = set()
        with self.current():
            for launch in dict.fromkeys(launches):
                kernel, places = launch.kernel, list(map(address, launch.tensors))
                pointers = [buffer.ptr + offset for buffer, offset in places]
                held.update(buffer for buffer, _ in places)
                if launch in programs:
                    calls[launch] = self.call(*programs[launch], kernel.groups, kernel.threads, pointers)
                else:
                    calls[launch] = functools.partial(kernel.run, *pointers)
        return CudaExecutable(self, [calls[launch] for launch in launches], held)

    def free_bytes(self) -> int:
        with self.current():
            return int(runtime.memGetInfo()[0])

    def allocate(self, nbytes: int) -> Any:
        """Past CuPy's pool, which would keep freed buffers and round sizes up."""
        with self.current(f"another {nbytes:,} bytes"):
            memory = cupy.cuda.Memory(max(nbytes, 1))
            runtime.memsetAsync(memory.ptr, 0, nbytes, self.stream.ptr)
        return memory

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        with self.current():
            runtime.memcpyAsync(target, source, nbytes, direction, self.stream.ptr)
            self.stream.synchronize()

    def write(self, address: Address, data: Bytes) -> None:
        self._copy(
            address.buffer.ptr + address.offset, data.ctypes.data, data.size, runtime.memcpyHostToDevice
        )

    def read(self, address: Address, nbytes: int) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        self._copy(data.ctypes.data, address.buffer.ptr + address.offset, nbytes, runtime.memcpyDeviceToHost)
        return data

    def synchronize(self) -> None:
        with self.current():
            self.stream.synchronize()


class CudaExecutable:
    """The first run is call by call, so that libraries load what they need. Later ones replay a graph."""

    def __init__(self, backend: CudaBackend, calls: Sequence[Call], buffers: Collection[Any]) -> None:
        self._backend, self._stream, self._calls = backend, backend.stream, calls
        self._buffers = buffers  # the calls hold bare pointers
        self._graph: Any = None

    def run(self, count: int = 1) -> None:
        with self._backend.current():
            for _ in range(count):
                if self._graph is None:
                    self._queue_calls()
                    self._graph = self._captured()
                else:
                    self._graph.launch(self._stream)

    def _queue_calls(self) -> None:
        for call in self._calls:
            call()

    def _captured(self) -> Any:
        self._stream.begin_capture()
        try:
            self._queue_calls()
        finally:
            graph = self._stream.end_capture()
        return graph

    def profile(self) -> list[float]:
        """The card is held back while the calls are queued, or short ones would time Python."""
        module = self._backend.compile(HOLD)
        with self._backend.current():
            self._backend.call(module, "hold", 1, 1, [CYCLES_PER_CALL * len(self._calls)])()
            events = [self._stream.record()]
            for call in self._calls:
                call()
                events.append(self._stream.record())
            self._stream.synchronize()
            return [cupy.cuda.get_elapsed_time(*pair) / 1000 for pair in itertools.pairwise(events)]
