"""The kinds of work that can be fused into a convolution. Each algorithm declares the kinds that it runs."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Flag, auto

from cnnctl.graph.expr import Expr, list_loads, walk
from cnnctl.graph.ops import Conv, Map
from cnnctl.graph.tensor import Shape, is_elementwise


class Fusion(Flag):
    """A set of kinds of fused work. `a in b` says that b covers a."""

    NONE = 0
    # An operand is a formula of tensors that are read at the operand's own position, or are broadcast.
    PROLOGUE = auto()
    # The result goes through such formulas, and each of them is stored.
    EPILOGUE = auto()
    # The epilogue also sums formulas, or takes their maxima, for each channel.
    REDUCTION = auto()
    # The prologue or the epilogue also reads other positions, as pooling and batch assembly do.
    GATHER = auto()
    # A backward_data pass also computes the filter gradient, from the same loads of dy.
    FILTER_GRADIENT = auto()
    # A forward pass also stores the values of its prologue, for other ops that need them.
    SAVED_OPERAND = auto()

    def to_names(self) -> list[str]:
        return [str(kind.name).lower() for kind in self]

    @staticmethod
    def from_names(names: Iterable[str]) -> Fusion:
        fusion = Fusion.NONE
        for name in names:
            fusion |= Fusion.__members__.get(name.upper(), Fusion.NONE)
        return fusion


ALL_MAPS = Fusion.PROLOGUE | Fusion.EPILOGUE | Fusion.REDUCTION | Fusion.GATHER


def classify_prologue(formula: Expr, shape: Shape) -> Fusion:
    """Return what an algorithm must support to evaluate `formula` as an operand of that shape."""
    return Fusion.PROLOGUE | _classify_loads(list_loads([formula]), shape)


def classify_epilogue(op: Map) -> Fusion:
    """Return what an algorithm must support to run `op` as its epilogue."""
    reduction = Fusion.REDUCTION if op.reduced_shape else Fusion.NONE
    return Fusion.EPILOGUE | reduction | _classify_loads(op.loads, op.shape)


def reduces_only_per_channel(op: Map) -> bool:
    """Whether each reduction of `op` has one result for each channel. An epilogue can run no others."""
    return op.reduced_shape in (None, (1, 1, 1, *op.shape[3:]))


def classify_conv(conv: Conv) -> Fusion:
    """Return the kinds of work that have been fused into `conv`."""
    *operand_tensors, result = conv.direct_tensors
    fusion = Fusion.NONE if result else classify_epilogue(conv.epilogue)
    for operand, tensor, shape in zip(conv.operands, operand_tensors, conv.geometry.shapes(conv.kind)):
        if tensor is None:
            fusion |= classify_prologue(operand, shape)
    if conv.saved_operand:
        fusion |= Fusion.SAVED_OPERAND
    if conv.filter_gradient:
        fusion |= Fusion.FILTER_GRADIENT | classify_conv(conv.filter_gradient)
    return fusion


def _classify_loads(loads: Iterable[Expr], shape: Shape) -> Fusion:
    """A load whose address is the same at every position is only a scalar, and so is no gather."""
    addresses = [index for load in loads if not is_elementwise(load, shape) for index in load.args]
    return Fusion.GATHER if any(expr.op == "index" for expr in walk(addresses)) else Fusion.NONE
