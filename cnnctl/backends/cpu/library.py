"""Native code for kernels: from memory, else from the disk cache, else compiled."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import queue
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

import cnnctl
from cnnctl.backends.cpu import codegen
from cnnctl.cache import cache_folder, publish
from cnnctl.errors import RunError
from cnnctl.kernels.cpu.recipe import Recipe
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.llvm import print_llvm, scratch_layout

HEADER = struct.Struct("<2q")  # chunks and scratch bytes; after a SHA-256 of the rest, before the object
KERNELS_PER_PROCESS = 4  # fewer compile faster than a process starts


@dataclass(frozen=True)
class Native:
    address: int
    chunks: int
    scratch_bytes: int


def host_target() -> Target:
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def generator_version() -> str:
    """Changes with any source file that kernels are made by, so a stale kernel is never used."""
    package = Path(cnnctl.__file__).parent
    files = sorted(
        path for room in ("graph", "kernels", "backends/cpu") for path in (package / room).rglob("*.py")
    )
    return hashlib.sha256(b"".join(map(Path.read_bytes, files)) + llvmlite.__version__.encode()).hexdigest()[
        :16
    ]


class Library:
    """Code, once loaded, stays for the life of the process."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._engine = llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), codegen.target_machine(*astuple(target))
        )
        self._machine = codegen.target_machine(*astuple(target))
        self._loaded: dict[str, Native] = {}
        self._scratch: dict[str, int] = {}

    def name(self, key: str) -> str:
        return "k" + hashlib.sha256(f"{generator_version()} {self.target} {key}".encode()).hexdigest()[:32]

    def scratch_bytes(self, recipe: Recipe) -> int:
        """Known without compiling."""
        name = self.name(recipe.key)
        if name not in self._scratch:
            entry = _read(name)
            self._scratch[name] = HEADER.unpack_from(entry)[1] if entry else scratch_layout(recipe.trace())[1]
        return self._scratch[name]

    def kernels(self, recipes: Sequence[Recipe], processes: int) -> list[Native]:
        names = [self.name(recipe.key) for recipe in recipes]
        self._load(
            {name: functools.partial(_source, recipe, name) for name, recipe in zip(names, recipes)},
            processes,
        )
        return [self._loaded[name] for name in names]

    def function(self, source: Callable[[str], str], key: str) -> int:
        """The address of a function written by hand. `source` gives its IR, given its name."""
        name = self.name(key)
        self._load({name: lambda: (HEADER.pack(0, 0), source(name))}, 1)
        return self._loaded[name].address

    def _load(self, sources: dict[str, Callable[[], tuple[bytes, str]]], processes: int) -> None:
        entries = {name: _read(name) for name in sources if name not in self._loaded}
        missing = [name for name, entry in entries.items() if not entry]

        def build(name: str, header: bytes, source: str) -> None:
            entries[name] = entry = header + compiler(source)
            publish(cache_folder("kernels") / name, hashlib.sha256(entry).digest() + entry)

        processes = min(processes, len(missing) // KERNELS_PER_PROCESS)
        with self._compiler(processes) as compiler, ThreadPoolExecutor(max(1, processes)) as pool:
            for job in [pool.submit(build, name, *sources[name]()) for name in missing]:
                job.result()
        for entry in entries.values():
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(entry[HEADER.size :]))
        self._engine.finalize_object()
        for name, entry in entries.items():
            self._loaded[name] = Native(self._engine.get_function_address(name), *HEADER.unpack_from(entry))

    @contextlib.contextmanager
    def _compiler(self, processes: int) -> Iterator[Callable[[str], bytes]]:
        if processes <= 1:
            yield lambda source: codegen.compile_object(source, self._machine)
            return
        command = [sys.executable, "-P", codegen.__file__, *astuple(self.target)]
        idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        with contextlib.ExitStack() as stack:
            for _ in range(processes):
                # In a process group of its own, so that Ctrl-C reaches only us. It ends when its input does.
                pipe = subprocess.PIPE
                idle.put(
                    stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0))
                )
            yield functools.partial(_compile_in, idle)


@functools.cache
def library(target: Target) -> Library:
    return Library(target)


def _compile_in(idle: queue.SimpleQueue[subprocess.Popen[bytes]], source: str) -> bytes:
    process = idle.get()
    try:
        assert process.stdin and process.stdout
        codegen.send(process.stdin, source.encode())
        if code := codegen.receive(process.stdout):
            return code
        raise RunError(f"the kernel compiler stopped with status {process.wait()}")
    finally:
        idle.put(process)


def _source(recipe: Recipe, name: str) -> tuple[bytes, str]:
    kernel = recipe.trace()
    return HEADER.pack(kernel.groups, scratch_layout(kernel)[1]), print_llvm(kernel, name)


def _read(name: str) -> bytes:
    """A cached kernel, or nothing if it is missing or damaged."""
    path = cache_folder("kernels") / name
    content = path.read_bytes() if path.exists() else b""
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else b""
