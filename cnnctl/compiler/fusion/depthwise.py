"""Fuses a depthwise-separable convolution, by writing its depthwise half as a map.

Producer-consumer fusion then makes that map the prologue of the 1x1 convolution that follows. This applies
to validation only. In training the backward pass reads the depthwise result as well, and a trained network's
constant filters allow the faster kernels in `kernels/cpu/chain`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cnnctl.compiler.fusion.context import FusionContext
from cnnctl.graph.expr import const, indices
from cnnctl.graph.fusion import Fusion
from cnnctl.graph.maths import where
from cnnctl.graph.ops import Conv, Map, Op, Store
from cnnctl.graph.pooling import Window, list_taps
from cnnctl.graph.usedef import UseDef

MAX_TAPS = 9


def unroll_depthwise_convolutions(ops: Sequence[Op], context: FusionContext) -> list[Op]:
    """Turn each small depthwise convolution into a map, if only a 1x1 convolution uses its result."""
    usedef = UseDef(ops)
    result = list(ops)
    for position, op in enumerate(ops):
        if (
            isinstance(op, Conv)
            and _is_small_depthwise(op)
            and not op.operands[1].attr.root.constant
            and _can_absorb(_find_consumer(usedef, op), context)
        ):
            result[position] = _unroll(op)
    return result


def _can_absorb(op: Op | None, context: FusionContext) -> bool:
    return (
        isinstance(op, Conv) and is_pointwise(op) and Fusion.PROLOGUE | Fusion.GATHER in context.allowed(op)
    )


def is_pointwise(op: Op | None) -> bool:
    """Whether `op` is a forward 1x1 convolution. It has no halo, so it evaluates its prologue about once."""
    return isinstance(op, Conv) and op.kind == "forward" and op.geometry.kernel == (1, 1)


def _is_small_depthwise(conv: Conv) -> bool:
    g = conv.geometry
    is_depthwise = g.groups == g.in_channels == g.out_channels > 1 and g.dilation == (1, 1)
    return conv.kind == "forward" and is_depthwise and math.prod(g.kernel) <= MAX_TAPS


def _find_consumer(usedef: UseDef, op: Op) -> Op | None:
    """Follow the result of `op` through maps of the same shape, and return the first other op that reads it.

    Return None if a tensor on the way does not have exactly one reader.
    """
    while len(op.writes) == 1:
        readers = [usedef.ops[position] for position in usedef.readers(op.writes[0])]
        if len(readers) != 1 or readers[0] is op:
            return None
        if isinstance(readers[0], Conv) or readers[0].shape != op.shape:
            return readers[0]
        op = readers[0]
    return None


def _unroll(conv: Conv) -> Map:
    """Write y[n, h, w, c] as the sum, over the taps (i, j), of x[n, h + i, w + j, c] * weight[i, j, 0, c]."""
    g = conv.geometry
    x, weight = (operand.attr for operand in conv.operands)
    channel = indices(conv.shape)[3]
    rows, columns = map(Window, g.size, g.kernel, g.stride, g.padding)
    total = const(0, conv.dtype)
    for tap, position, in_bounds in list_taps((rows, columns), Window.list_inputs, conv.shape):
        i, j = divmod(tap.attr, columns.kernel)
        total = where(in_bounds, x.at(*position), 0) * weight.at(i, j, 0, channel) + total
    return Map(conv.shape, (Store(conv.writes[0], total),), conv.layer)
