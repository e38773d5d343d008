"""From fused ops to launches with a place for every tensor. Nothing is compiled or allocated here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from cnnctl.backends.base import Algorithm, Backend, Launch
from cnnctl.compiler.pool import lifetimes, pack
from cnnctl.graph.ops import Conv, Op
from cnnctl.graph.tensor import Tensor

Choose = Callable[[Conv], Algorithm]


@dataclass(frozen=True)
class Program:
    """Fused ops. One step runs `body` so many times, once per slice of the batch, and then `finish`."""

    body: Sequence[Op]
    finish: Sequence[Op] = ()  # takes only persistent tensors from the body
    slices: int = 1
    outputs: Collection[Tensor] = ()  # readable after a step, until another program runs


@dataclass(frozen=True, eq=False)
class Plan:
    launches: Sequence[Launch]
    offsets: dict[Tensor, int]

    @property
    def pool_bytes(self) -> int:
        return max((offset + tensor.nbytes for tensor, offset in self.offsets.items()), default=0)

    @property
    def persistent(self) -> set[Tensor]:
        return {t.root for launch in set(self.launches) for t in launch.tensors if t.root.persistent}


def lower(ops: Sequence[Op], backend: Backend, choose: Choose) -> list[Launch]:
    lowered = (
        backend.lower_conv(op, choose(op)) if isinstance(op, Conv) else backend.lower_map(op) for op in ops
    )
    return [launch for launches in lowered for launch in launches]


def plan(program: Program, backend: Backend, choose: Choose | None = None) -> Plan:
    """Without `choose`, the back end's rule picks the algorithms."""
    choose = choose or (lambda conv: backend.algorithms(conv)[0])
    body, finish = lower(program.body, backend, choose), lower(program.finish, backend, choose)
    return Plan(body * program.slices + finish, pack(lifetimes(body + finish, program.outputs)))
