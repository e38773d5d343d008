"""In-place reuse: an op stores its result over an operand that nothing reads afterwards.

Kernels may assume that their arguments do not overlap. So the result does not just get the operand's offset
in the pool. It is renamed to that operand, and the kernel receives a single argument for both.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cnnctl.backends.base import Backend
from cnnctl.graph.expr import list_loads
from cnnctl.graph.ops import Conv, Op, find_elementwise_outputs, is_whole_temporary
from cnnctl.graph.substitution import rename_tensors
from cnnctl.graph.tensor import Tensor
from cnnctl.graph.usedef import UseDef


def reuse_in_place(ops: Sequence[Op], keep: Collection[Tensor], backend: Backend) -> list[Op]:
    """Rename each result to a dead operand of the same type, where it has one. `keep` is left alone.

    The results of per-channel maps are renamed only if the back end `overwrites_vectors`. A GPU may evaluate
    such a map in every group of the next kernel, and no group may overwrite what the others still read.
    """
    usedef = UseDef(ops)
    kept = {tensor.root for tensor in keep}
    names: dict[Tensor, Tensor] = {}
    for position, op in enumerate(ops):
        overwritable = find_overwritable(op, backend)
        dead = [t for t in overwritable if usedef.readers(t)[-1] == position and t not in kept]
        for result in find_elementwise_outputs(op):
            operand = next((tensor for tensor in dead if tensor.dtype is result.dtype), None)
            if operand and result not in kept and (backend.overwrites_vectors or len(op.shape) > 1):
                dead.remove(operand)
                names[result] = names.get(operand, operand)
    return [rename_tensors(op, names) for op in ops]


def find_overwritable(op: Op, backend: Backend) -> list[Tensor]:
    """Return the temporaries of which `op` reads each element only at that element's own position."""
    elementwise = op.epilogue if isinstance(op, Conv) else op
    candidates = [tensor for tensor in elementwise.reads if is_whole_temporary(tensor, op)]
    return select_read_in_place(op, candidates, backend.overwrites_paired_input)


def select_read_in_place(op: Op, candidates: Sequence[Tensor], allows_paired_input: bool) -> list[Tensor]:
    """Keep the candidates that `op` reads only at the position that it is storing.

    With `allows_paired_input`, that includes the input of a filter gradient that shares the kernel.
    """
    loads = list((op.epilogue if isinstance(op, Conv) else op).loads)
    convolved = op.all_operands if isinstance(op, Conv) else []
    if isinstance(op, Conv) and op.filter_gradient and allows_paired_input:
        x, dy = op.filter_gradient.operands
        loads, convolved = loads + list_loads([x]), [*op.operands, dy]
    own_position = {tensor.over(op.shape) for tensor in candidates}
    read_elsewhere = {load.attr.root for load in loads if load not in own_position}
    read_elsewhere.update(load.attr.root for load in list_loads(convolved))
    return [tensor for tensor in candidates if tensor not in read_elsewhere]
