"""LLVM IR to object code."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm

from cnnctl.kernels.cpu.target import Target


def host_target() -> Target:
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    return family.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


def optimised(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The templates have chosen their own schedule.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def compile_object(source: str, target: Target) -> bytes:
    machine = target_machine(target)
    return bytes(machine.emit_object(optimised(source, machine)))
