"""LLVM IR to object code. Also a script, since llvmlite compiles on one thread per process.

As a script it takes a target's three fields, and answers each IR module on its standard input with an object.
Both travel as a length and then the bytes.
It imports nothing of cnnctl, to start quickly.
"""

from __future__ import annotations

import functools
import sys
from typing import IO, Any

import llvmlite.binding as llvm


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def target_machine(triple: str, cpu: str, features: str) -> Any:
    _initialize()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def compile_object(source: str, machine: Any) -> bytes:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The templates have chosen their own schedule.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def send(stream: IO[bytes], message: bytes) -> None:
    stream.write(len(message).to_bytes(8, "little") + message)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes:
    """Empty at the end of the stream."""
    return stream.read(int.from_bytes(stream.read(8), "little"))


if __name__ == "__main__":
    _machine = target_machine(*sys.argv[1:])
    while _source := receive(sys.stdin.buffer):
        send(sys.stdout.buffer, compile_object(_source.decode(), _machine))
