"""The CPU back end. It compiles generated vector kernels with LLVM, and runs them on a thread pool."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from cnnctl.backends.base import Address, Algorithm, Launch
from cnnctl.backends.cpu.algorithms import declare_fusion, list_algorithms, list_variants, make_template
from cnnctl.backends.cpu.chains import ChainFinder, make_chain
from cnnctl.backends.cpu.codegen import detect_host_target
from cnnctl.backends.cpu.executable import CpuExecutable, ThreadPool
from cnnctl.backends.cpu.library import KernelLibrary, get_host_library
from cnnctl.backends.cpu.scheduler import KernelCall
from cnnctl.backends.host import HostBackend, count_usable_cores
from cnnctl.backends.kernel_cache import hash_generator
from cnnctl.graph.dtypes import DType
from cnnctl.graph.fusion import Fusion
from cnnctl.graph.ops import Conv, Map, Op
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.cpu.chain.template import ChainTemplate
from cnnctl.kernels.cpu.maps import build_map_specs
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.spec import KernelSpec


class CpuBackend(HostBackend):
    """Runs on `threads` threads, by default one for each usable core.

    `target` sets the vector width and the register count that the kernels are written for. They are still
    compiled for the host, so any machine can test the kernels of any processor. Instructions that the host
    lacks are emulated. A `library` for a lesser processor than the host emulates more of them.
    """

    name = "cpu"
    has_channel_slices = True
    overwrites_paired_input = True
    precisions = (DType.float32, DType.bfloat16, DType.float64)
    tuned_only = ("amx",)  # No real processor has run it yet.

    def __init__(
        self, threads: int | None = None, target: Target | None = None, library: KernelLibrary | None = None
    ) -> None:
        self.threads, self.target = threads or count_usable_cores(), target or detect_host_target()
        self.description = f"{self.target.cpu}, {8 * self.target.vector_bytes}-bit vectors"
        self._library = library or get_host_library()
        self._thread_pool = ThreadPool(self._library, self.threads, self.allocate)

    @property
    def identity(self) -> str:
        return f"{super().identity} {self.threads} {hash_generator()}"

    def list_algorithms(self, conv: Conv) -> list[Algorithm]:
        return list_algorithms(conv, self.target)

    def list_variants(self, conv: Conv, algorithm: Algorithm) -> list[Algorithm]:
        return list_variants(conv, algorithm, self.target)

    def declare_fusion(self, conv: Conv) -> Mapping[str, Fusion]:
        return declare_fusion(conv)

    def emit_conv(self, conv: Conv, algorithm: Algorithm) -> list[Launch]:
        template = make_template(conv, algorithm, self.target, self.threads)
        return self._make_launches(template.build_specs(), conv.layer)

    def lower_map(self, op: Map) -> list[Launch]:
        return self._make_launches(build_map_specs(op, self.target), op.layer)

    def find_chains(
        self, ops: Sequence[Op], keep: Collection[Tensor], choose: Callable[[Conv], Algorithm]
    ) -> list[range]:
        return ChainFinder(ops, keep, choose, self.target, self.threads).find_chains()

    def lower_chain(self, ops: Sequence[Op]) -> list[Launch]:
        template = ChainTemplate(make_chain(ops), self.target, self.threads)
        return self._make_launches(template.build_specs(), ops[0].layer)

    def _make_launches(self, specs: Sequence[KernelSpec], layer: str) -> list[Launch]:
        """Wrap the specs in launches. The code depends on the target, so that is added to each cache key."""
        keyed = [replace(spec, key=f"{self.target}\n{spec.key}") for spec in specs]
        return [Launch(spec, spec.tensors, spec.writes, layer) for spec in keyed]

    def count_scratch_bytes(self, launches: Sequence[Launch]) -> int:
        needs = [self._library.measure_scratch(launch.kernel) for launch in set(launches)]
        return self.threads * max(needs, default=0)

    def link(self, launches: Sequence[Launch], address: Callable[[Tensor], Address]) -> CpuExecutable:
        distinct = list(dict.fromkeys(launches))
        kernels = self._library.load_kernels([launch.kernel for launch in distinct], self.threads)
        calls = {}
        for launch, kernel in zip(distinct, kernels):
            arguments = [buffer[offset:] for buffer, offset in map(address, launch.tensors)]
            calls[launch] = KernelCall(kernel, arguments)
        return CpuExecutable(self._thread_pool, [calls[launch] for launch in launches])
