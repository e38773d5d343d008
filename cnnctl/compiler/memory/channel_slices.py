"""Concatenation and slicing without copies, for a back end whose kernels take channel slices.

The parts of a concatenation become slices of its result, so the ops that produce them store straight into
it. The concatenations of a DenseNet block all share the buffer of the last one. In the same way, a copy of
some channels of a tensor, such as the gradient of a part, becomes a slice of that tensor.

Fusion needs each tensor to have one writer. So `protect_concatenations` only keeps fusion away from the
chosen concatenations, and `alias_channel_slices` removes them once fusion is done.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cnnctl.compiler.fusion.context import FusionContext
from cnnctl.compiler.memory.in_place import select_read_in_place
from cnnctl.graph.concatenation import concatenate, is_concatenation, list_starts
from cnnctl.graph.expr import indices, split_constant
from cnnctl.graph.ops import Conv, Exchange, Map, Op, Store, find_elementwise_outputs
from cnnctl.graph.substitution import rename_tensors
from cnnctl.graph.tensor import Tensor
from cnnctl.graph.usedef import UseDef

# Consumers read two parts through the concatenation's formula instead. That needs no copy either, and lets a
# U-Net evaluate its upsampling and its norms on the way, so that those parts are never stored at all.
MIN_PARTS = 3
MAX_WIDENING = 1.5  # A result that is stored over a wider operand keeps all of that operand's bytes live.


class Place(NamedTuple):
    buffer: Tensor
    channel: int


def protect_concatenations(ops: Sequence[Op], context: FusionContext) -> list[Op]:
    """Make each concatenation that will be done in place work on views, which fusion never looks through."""
    if not context.has_channel_slices:
        return list(ops)
    concatenations, _ = _plan_buffers(ops, context.keep)

    def protect(op: Op) -> Op:
        result, *parts = (tensor.view(tensor.shape) for tensor in (*op.writes, *op.reads))
        return Map(op.shape, (Store(result, concatenate(parts)),), op.layer)

    return [protect(op) if op in concatenations else op for op in ops]


def alias_channel_slices(ops: Sequence[Op], keep: Collection[Tensor]) -> list[Op]:
    """Remove the concatenations and the copies of channels whose results can be views instead."""
    concatenations, places = _plan_buffers(ops, keep)
    views = {
        tensor: buffer.slice_channels(channel, tensor.shape[3])
        for tensor, (buffer, channel) in places.items()
        if tensor is not buffer
    }
    return _alias_copies([rename_tensors(op, views) for op in ops if op not in concatenations], keep)


def overwrite_wider_operands(ops: Sequence[Op], keep: Collection[Tensor]) -> list[Op]:
    """Store a result over the first channels of a dead operand that is a little wider.

    The gradient of a DenseNet block's buffer is such a result. It loses some channels at each layer.
    """
    usedef, movable = UseDef(ops), _find_movable(ops, keep)
    views: dict[Tensor, Tensor] = {}
    result: list[Op] = []
    for position, original in enumerate(ops):
        op = rename_tensors(original, views)
        dead = [x for x in find_wider_operands(op) if x in movable and usedef.readers(x)[-1] == position]
        for target, operand in zip(find_elementwise_outputs(op), dead):
            if target in movable and target.dtype is operand.dtype:
                views[target] = operand.slice_channels(0, op.shape[3])
                op = rename_tensors(op, {target: views[target], operand: views[target]})
        result.append(op)
    return result


def find_wider_operands(op: Op) -> list[Tensor]:
    """Return the temporaries of which a data gradient reads only the first channels, at its own position."""
    if not (isinstance(op, Conv) and op.kind == "backward_data"):
        return []
    channels = op.shape[3]
    alike = [x for x in op.epilogue.reads if x.shape[:-1] == op.shape[:3] and x.base is None]
    wider = [x for x in alike if channels < x.shape[3] <= MAX_WIDENING * channels and not x.persistent]
    return sorted(select_read_in_place(op, wider, allows_paired_input=False), key=lambda x: x.size)


def _plan_buffers(ops: Sequence[Op], keep: Collection[Tensor]) -> tuple[set[Op], dict[Tensor, Place]]:
    """Choose the concatenations to do in place, and return them with the place of each part and result.

    The last one is planned first, because an earlier one may be a part of it, or join some of its parts.
    """
    candidates = [op for op in ops if is_concatenation(op)]
    movable = _find_movable(ops, keep) if candidates else set()
    places: dict[Tensor, Place] = {}
    buffers: dict[Op, Tensor] = {}
    for op in reversed(candidates):
        result, *parts = (tensor.origin for tensor in (*op.writes, *op.reads))
        if not movable.issuperset([result, *parts]) or len(set(parts)) < len(parts):
            continue
        buffer, first = places.get(result) or places.get(parts[0]) or Place(result, 0)
        wanted = {x: Place(buffer, first + start) for x, start in zip(parts, list_starts(parts))}
        # A part may only get a new place within channels that are reserved for this result.
        is_reserved = result in places or buffer is result
        if all(places.get(x, place if is_reserved else None) == place for x, place in wanted.items()):
            places |= {result: Place(buffer, first), **wanted}
            buffers[op] = buffer

    results = {op.writes[0].origin for op in buffers}
    part_counts = Counter(place.buffer for tensor, place in places.items() if tensor not in results)
    chosen = {op for op, buffer in buffers.items() if part_counts[buffer] >= MIN_PARTS}
    return chosen, {
        tensor: place for tensor, place in places.items() if part_counts[place.buffer] >= MIN_PARTS
    }


def _alias_copies(ops: Sequence[Op], keep: Collection[Tensor]) -> list[Op]:
    movable = _find_movable(ops, keep)
    views: dict[Tensor, Tensor] = {}
    result: list[Op] = []
    for original in ops:
        op = rename_tensors(original, views)
        if isinstance(op, Map):
            views |= {s.target: view for s in op.stores if s.target in movable and (view := _match_slice(s))}
        stores = [store for store in op.stores if store.target not in views]
        if len(stores) == len(op.stores):
            result.append(op)
        elif stores:
            result.append(op.with_stores(stores))
    return result


def _match_slice(store: Store) -> Tensor | None:
    """If a store only copies some channels of a temporary, return a view of those channels."""
    target, load = store.target, store.value
    if load.op != "load" or load.attr.root.persistent or load.attr.dtype is not target.dtype:
        return None
    source: Tensor = load.attr
    is_plain = source.base is None or source.pitch
    if not is_plain or source.shape[:-1] != target.shape[:3] or source.shape[3] <= target.shape[3]:
        return None
    n, h, w, c = indices(target.shape)
    _, first = split_constant(load.args[3])
    return source.slice_channels(first, target.shape[3]) if load is source.at(n, h, w, c + first) else None


def _find_movable(ops: Sequence[Op], keep: Collection[Tensor]) -> set[Tensor]:
    """Return the temporary feature maps that every op accesses by position, so that they may be strided."""
    tensors = [tensor for op in ops for tensor in op.tensors]
    fixed = {tensor.root for tensor in keep}
    fixed |= {tensor.root for tensor in tensors if tensor.shape != tensor.root.shape}
    fixed |= {tensor.root for op in ops if isinstance(op, Exchange) for tensor in op.tensors}
    for conv in (each for op in ops if isinstance(op, Conv) for each in op.passes):
        # Filters and their gradients are accessed as matrices.
        fixed.add((conv.writes[0] if conv.kind == "backward_filter" else conv.operands[1].attr).root)
    written = {tensor for op in ops for tensor in find_elementwise_outputs(op)}
    written |= {op.writes[0].root for op in ops if is_concatenation(op)}
    # A map with one channel is stored in vectors along its rows, which must then be contiguous.
    return {x for x in written - fixed if len(x.shape) == 4 and x.shape[3] > 1 and not x.persistent}
