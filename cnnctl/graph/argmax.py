"""The position of the largest score along an axis, found in one pass.

The score and the position are packed into one integer, with the score in the high bits. A maximum of those
integers then finds both, so the scores are never stored, and no back end needs a reduction of pairs.
"""

from __future__ import annotations

from collections.abc import Callable

from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import minimum, where
from cnnctl.graph.tensor import Shape, Tensor

POSITIONS = 2**16  # The axis may have this many elements.
SCORE_STEPS = 2**14


def record_argmax(graph: Graph, shape: Shape, axis: int, formula: Callable[..., tuple[Expr, Expr]]) -> Tensor:
    """Record the position along `axis` of the best element, or -1 where no element takes part.

    `formula(*position)` gives whether an element takes part, and its score from 0 to 1. Scores are rounded
    down to a multiple of 1 / SCORE_STEPS, and the first of several equal ones wins. A NaN counts as 0.
    """
    assert shape[axis] <= POSITIONS
    last = POSITIONS - 1

    def pack(*position: Expr) -> Expr:
        takes_part, score = formula(*position)
        steps = (where(score > 0, minimum(score, 1), 0) * SCORE_STEPS).to(DType.int32)
        return where(takes_part, steps * POSITIONS + (last - position[axis].to(DType.int32)), -1)

    best = graph.reduce("max", shape, pack, (*shape[:axis], 1, *shape[axis + 1 :]))
    return graph.map(lambda key: where(key < 0, -1, last - (key & last)), best)
