"""Tells whether two traced steps would compile to the same thing, so that one can replace the other."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from cnnctl.graph.ops import Exchange, Op
from cnnctl.graph.scalars import ScalarBuffer
from cnnctl.graph.tensor import Tensor
from cnnctl.training.step.program import Step


def fingerprint_step(step: Step) -> Hashable:
    """Return a value that is equal for steps that differ at most in their runtime scalars.

    Their jobs may also differ in what only the host reads, such as the seed and the learning rate. This
    compares the ops themselves, so it needs no list of harmless job keys, and it holds for plug-ins too.
    """
    job = step.job
    return (
        step.data,
        step.batching,
        (job.device, job.threads, step.precision, repr(job.memory), repr(job.tune)),
        tuple((p.name, p.layout, p.fans, repr(p.init)) for p in step.state.layout.parameters),
        tuple((name, values.tobytes()) for name, values in step.class_weights.items()),
        job.model.weights if step.feature_cache else None,  # The step holds the features of these weights.
        fingerprint_ops(_list_ops(step)),
    )


def fingerprint_ops(ops: Iterable[Op]) -> Hashable:
    """Describe what each op computes, and on which tensors. Tensors are numbered as they appear."""
    numbers: dict[Tensor, int] = {}

    def locate(tensor: Tensor) -> tuple[int, int]:
        return numbers.setdefault(tensor.origin, len(numbers)), tensor.start - tensor.origin.start

    computing = (op for op in ops if not isinstance(op, Exchange))
    return tuple((op.layer, op.signature, *map(locate, op.tensors)) for op in computing)


def list_runtime_scalars(step: Step) -> list[ScalarBuffer]:
    """Steps with equal fingerprints list their buffers in the same order."""
    roots = dict.fromkeys(tensor.root for op in _list_ops(step) for tensor in op.reads)
    return [root for root in roots if isinstance(root, ScalarBuffer)]


def _list_ops(step: Step) -> list[Op]:
    program = step.program.complete(list(step.program.ops))
    features = step.feature_cache.ops if step.feature_cache else []
    return [*program.body, *program.finish, *step.validation.program.ops, *features]
