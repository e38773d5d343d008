"""Loads kernels into this process as native code. Those that are not in the disk cache are compiled first."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import llvmlite.binding as llvm

from cnnctl.backends.cpu.codegen import create_target_machine, detect_host_target, start_compilers
from cnnctl.backends.kernel_cache import hash_text, read_entry, read_or_build, write_entry
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.llvm import lay_out_scratch, print_llvm
from cnnctl.kernels.spec import KernelSpec

# A cache entry starts with the kernel's number of chunks and its scratch bytes. The object file follows.
HEADER = struct.Struct("<2q")
MIN_KERNELS_PER_PROCESS = 8  # Fewer kernels compile in less time than a process takes to start.

SourceMaker = Callable[[], tuple[bytes, str]]  # This returns a function's header and its LLVM IR.


@dataclass(frozen=True)
class NativeKernel:
    """A loaded kernel. A launch calls `address` once for each chunk, with this much scratch memory."""

    address: int
    chunks: int
    scratch_bytes: int


class KernelLibrary:
    """The native code in this process. Code that has been loaded stays until the process ends."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine(target))
        # These are all keyed by symbol.
        self._loaded: dict[str, NativeKernel] = {}
        self._scratch_bytes: dict[str, int] = {}
        self._traced: dict[str, Kernel] = {}  # `measure_scratch` leaves its traces here for the compiler.

    def measure_scratch(self, spec: KernelSpec) -> int:
        """Return the bytes of scratch memory that a kernel needs in each thread, without compiling it.

        The answer has a cache entry of its own, because `cnnctl check` asks about kernels that may never run.
        """
        symbol = self._make_symbol(spec.key)

        def measure() -> bytes:
            self._traced[symbol] = spec.trace()
            return b"%d" % lay_out_scratch(self._traced[symbol])[1]

        if symbol in self._loaded:
            return self._loaded[symbol].scratch_bytes
        if symbol not in self._scratch_bytes:
            self._scratch_bytes[symbol] = int(read_or_build(f"{symbol} scratch", measure))
        return self._scratch_bytes[symbol]

    def load_kernels(self, specs: Sequence[KernelSpec], processes: int) -> list[NativeKernel]:
        """Return the native code of each spec. At most `processes` processes compile what is not cached."""
        symbols = [self._make_symbol(spec.key) for spec in specs]
        generators = {s: functools.partial(self._generate, spec, s) for s, spec in zip(symbols, specs)}
        self._load(generators, processes)
        return [self._loaded[symbol] for symbol in symbols]

    def load_function(self, key: str, print_source: Callable[[str], str]) -> int:
        """Load a function that is written directly in LLVM IR, and return its address.

        `print_source` gets the name that the function must have, and returns the IR.
        """
        symbol = self._make_symbol(key)
        self._load({symbol: lambda: (HEADER.pack(0, 0), print_source(symbol))}, processes=1)
        return self._loaded[symbol].address

    def _make_symbol(self, key: str) -> str:
        return "k" + hash_text(f"{self.target} {key}")

    def _generate(self, spec: KernelSpec, symbol: str) -> tuple[bytes, str]:
        kernel = self._traced.pop(symbol, None) or spec.trace()
        header = HEADER.pack(kernel.groups, lay_out_scratch(kernel)[1])
        return header, print_llvm(kernel, symbol, self.target)

    def _load(self, generators: Mapping[str, SourceMaker], processes: int) -> None:
        """Load each symbol that is not loaded yet, from the cache or else by generating and compiling it."""
        entries = {symbol: read_entry(symbol) for symbol in generators if symbol not in self._loaded}
        missing = {symbol: generators[symbol] for symbol, entry in entries.items() if not entry}
        entries |= self._compile(missing, processes)
        for entry in entries.values():
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(entry[HEADER.size :]))
        self._engine.finalize_object()
        for symbol, entry in entries.items():
            address = self._engine.get_function_address(symbol)
            self._loaded[symbol] = NativeKernel(address, *HEADER.unpack_from(entry))

    def _compile(self, generators: Mapping[str, SourceMaker], processes: int) -> dict[str, bytes]:
        """Write and return a cache entry for each symbol. One kernel compiles while the next is generated."""
        jobs, entries = [], {}
        with start_compilers(min(processes, len(generators) // MIN_KERNELS_PER_PROCESS)) as submit:
            for symbol, generate in generators.items():
                header, source = generate()
                jobs.append((symbol, header, submit(source, self.target)))
            for symbol, header, job in jobs:
                entries[symbol] = header + job.result()
                write_entry(symbol, entries[symbol])
        return entries


@functools.cache
def get_host_library() -> KernelLibrary:
    """Return the one library that all CPU back ends in this process share."""
    return KernelLibrary(detect_host_target())
