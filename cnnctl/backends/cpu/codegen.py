"""Compiles LLVM IR to object code, in several processes if there is much of it."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm

from cnnctl.backends.processes import start_process_pool
from cnnctl.errors import RunError
from cnnctl.kernels.cpu.target import Target

SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA = 158, 0x1023, 18  # These are Linux's, on x86-64.


def detect_host_target() -> Target:
    """Describe this processor. It counts as having AMX only if this process is allowed to use that."""
    host = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    if host.has_amx and not _request_amx():
        return replace(host, features=host.features.replace("+amx", "-amx"))
    return host


def _request_amx() -> bool:
    """Ask Linux to let all threads of this process use AMX's tile registers, and return whether it agreed.

    Without that, the first instruction that touches them would end the process.
    """
    arguments = map(ctypes.c_long, (SYS_ARCH_PRCTL, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


def create_target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


def compile_object(source: str, target: Target) -> bytes:
    """Optimise a module of LLVM IR, and return its object file."""
    machine = create_target_machine(target)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The templates have already unrolled and vectorised their loops.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@contextlib.contextmanager
def start_compilers(processes: int) -> Iterator[Callable[[str, Target], Future[bytes]]]:
    """Give a function that runs `compile_object` in the background, and returns a future of its result.

    llvmlite compiles on only one thread at a time, so parallel compilation needs processes. If the block is
    left early, as on Ctrl-C, the jobs that have not started are cancelled.
    """

    def submit(source: str, target: Target) -> Future[bytes]:
        job = pool.submit(compile_object, source, target)
        stack.callback(job.cancel)
        return job

    try:
        pool = start_process_pool(processes) if processes > 1 else ThreadPoolExecutor(1)
        with pool, contextlib.ExitStack() as stack:
            yield submit
    except BrokenExecutor:
        raise RunError("a process that compiles kernels was killed, perhaps for lack of memory.") from None
