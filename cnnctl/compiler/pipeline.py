"""The compiler's passes, in the order in which they run.

    graph -> autodiff -> choice of algorithms and fusion -> fusion -> layout -> memory plan -> launches

`autodiff.py` has appended the backward pass before the ops arrive here, and `autotune/` has made a `Choice`
for each convolution. `planner.py` decides which memory level to plan for, and `runtime.py` runs a plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from cnnctl.backends.base import Backend
from cnnctl.compiler.fusion.backward_pairs import pair_backward_passes
from cnnctl.compiler.fusion.bitmasks import save_bitmasks
from cnnctl.compiler.fusion.context import FusionContext
from cnnctl.compiler.fusion.depthwise import unroll_depthwise_convolutions
from cnnctl.compiler.fusion.hoisting import hoist_parameter_maps
from cnnctl.compiler.fusion.horizontal import fuse_horizontally
from cnnctl.compiler.fusion.producer_consumer import fuse_producers_into_consumers
from cnnctl.compiler.fusion.saved_operands import save_operands
from cnnctl.compiler.fusion.shifts import precompute_shifts
from cnnctl.compiler.layout.conversion import convert_layouts
from cnnctl.compiler.lowering import Lowering, hoist_constant_launches
from cnnctl.compiler.memory.channel_slices import (
    alias_channel_slices,
    overwrite_wider_operands,
    protect_concatenations,
)
from cnnctl.compiler.memory.eviction import RecomputeSchedule
from cnnctl.compiler.memory.in_place import reuse_in_place
from cnnctl.compiler.memory.liveness import extend_side_stream_lifetimes, find_lifetimes
from cnnctl.compiler.memory.pool import allocate_by_lifetime, allocate_separately
from cnnctl.compiler.memory.rematerialization import rematerialize
from cnnctl.compiler.program import Plan, Program
from cnnctl.graph.ops import Op
from cnnctl.graph.usedef import eliminate_dead_code

Observer = Callable[[str, Sequence[Op]], None]  # It receives the name of each pass, and the ops after it.

FUSION_PASSES = (
    protect_concatenations,  # Keeps the other passes away from those that will be done in place.
    pair_backward_passes,  # Makes one op of a layer's two backward passes, if one kernel runs both.
    hoist_parameter_maps,  # Clears the way between a convolution and its epilogue.
    unroll_depthwise_convolutions,  # Lets a 1x1 convolution absorb the depthwise one before it.
    fuse_producers_into_consumers,  # Makes prologues, such as a batch norm's scaling and its ReLU.
    precompute_shifts,  # Lets a device without float64 sums fuse a batch norm's statistics.
    fuse_horizontally,  # Makes epilogues, such as the sums for a batch norm's statistics.
    save_bitmasks,  # Lets a ReLU's backward pass read one bit for each element.
    save_operands,  # Lets a convolution evaluate a residual sum, and store it for the other readers.
)


def _ignore(name: str, ops: Sequence[Op]) -> None:
    pass


def fuse_ops(ops: Sequence[Op], context: FusionContext, observe: Observer = _ignore) -> list[Op]:
    """Run the fusion passes, and remove the dead code that each leaves behind."""
    ops = eliminate_dead_code(ops, context.keep)
    observe("eliminate_dead_code", ops)
    for run_pass in FUSION_PASSES:
        if (changed := run_pass(ops, context)) != ops:
            ops = eliminate_dead_code(changed, context.keep)
        observe(run_pass.__name__, ops)
    return ops


def assign_layouts(program: Program, lowering: Lowering, observe: Observer = _ignore) -> Program:
    """Give each convolution its tensors in the layout that its algorithm needs, and concatenate in place."""
    body = convert_layouts(program.body, program.outputs, lowering)
    observe("convert_layouts", body)
    if lowering.backend.has_channel_slices:
        body = alias_channel_slices(body, program.outputs)
        observe("alias_channel_slices", body)
    return replace(program, body=body, finish=convert_layouts(program.finish, program.outputs, lowering))


def build_plan(
    program: Program,
    lowering: Lowering,
    share_memory: bool = True,
    schedule: RecomputeSchedule | None = None,
    observe: Observer = _ignore,
) -> Plan:
    """Lower a program and plan its memory.

    Memory level 1 does not `share_memory`, level 2 does, and level 3 also has a `schedule` of reruns.
    """
    ops, keep = program.body, program.outputs
    if schedule:
        ops = rematerialize(ops, keep, schedule)
        observe("rematerialize", ops)
        if lowering.backend.has_channel_slices:
            ops = overwrite_wider_operands(ops, keep)
            observe("overwrite_wider_operands", ops)
    chains = lowering.backend.find_chains(ops, keep, lowering.choose)
    if share_memory:
        # The ops of a chain run at the same time, so none may overwrite what another reads.
        shared = [t for chain in chains if len(chain) > 1 for i in chain for t in ops[i].reads]
        ops = reuse_in_place(ops, [*keep, *shared], lowering.backend)
        observe("reuse_in_place", ops)

    setup, body = hoist_constant_launches(lowering.lower_with_chains(ops, chains))
    parts = (setup, body, lowering.lower(program.finish))
    setup, body, finish = (lowering.backend.merge_launches(each, may_delay=not schedule) for each in parts)

    # At level 3 memory is short, so the main stream may have to wait for the side stream's bytes.
    timeline = extend_side_stream_lifetimes(body) if share_memory and not schedule else body
    constants = [tensor for launch in setup for tensor in launch.writes]
    lifetimes = find_lifetimes(setup + timeline + finish, [*keep, *constants])
    offsets = allocate_by_lifetime(lifetimes) if share_memory else allocate_separately(lifetimes)
    return Plan(body * program.slices + finish, offsets, setup)


def plan_program(program: Program, backend: Backend) -> Plan:
    """Plan a small program as it is, at memory level 2, with the algorithms that the heuristic prefers."""
    lowering = Lowering(backend, lambda conv: backend.list_algorithms(conv)[0])
    return build_plan(assign_layouts(program, lowering), lowering)
