"""Label assignment: decides which cells of a detector must find which object.

This is the task-aligned assignment of TOOD (Feng et al., 2021). A cell is well aligned with an object if it
scores the object's class highly, and its box overlaps the object's.

1. An object's candidates are the cells of a small window around its centre, on each level.
2. Each object chooses its best aligned candidates.
3. A cell that several objects chose goes to the one that its box overlaps most.
4. A cell's weight is its alignment, as a share of the best one among the cells of its object.

Only step 3 visits every pair of an object and a cell, and it stores nothing for a pair. So memory grows with
the objects plus the cells, and not with their product. No gradient flows through any step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cnnctl.graph.argmax import SCORE_STEPS, record_argmax
from cnnctl.graph.builder import Formula, Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, const, pick
from cnnctl.graph.maths import clamp, exp, floor, log, maximum, minimum, stop_gradient, where
from cnnctl.graph.scalars import as_runtime_scalar
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.detection import CORNERS, Detections
from cnnctl.layers.losses.overlap import Box, compute_iou
from cnnctl.layers.losses.sigmoid import compute_log_sigmoids

WINDOW = 5  # A window has this many cells a side. It has fewer than 32 cells, so each gets a bit of an int32.
SLOTS = WINDOW * WINDOW
IGNORED_REGION = -2  # In a target, this class marks a region such as a crowd. Padding has -1.
TINY_IOU = 1e-6  # This keeps the logarithm finite, so that even a box that misses its object has a rank.


class Assignment(NamedTuple):
    """What each cell must learn. Each tensor is (rows, cells, 1, 1)."""

    label: Tensor  # This is the class of the cell's object, -1 for background, or IGNORED_REGION.
    corners: Sequence[Tensor]  # These are x0, y0, x1 and y1 of the cell's object.
    weight: Tensor  # It is 1 for the best cell of each object, and 0 for a cell without an object.
    quality: Tensor  # This is the score to learn: the weight, times the best IoU among the object's cells.


class Assigner:
    """Records the assignment for one batch. In here, `n` is an image and `k` is a box of its target.

    `corners` has the four predicted corners, each as a tensor (rows, cells, 1, 1).
    """

    def __init__(self, graph: Graph, output: Detections, corners: Sequence[Tensor], target: Tensor) -> None:
        self._graph, self._output, self._corners, self._target = graph, output, corners, target
        self._levels, self._real = output.levels, graph.precision.real
        self._rows, self._cells, self._boxes = output.shape[0], output.shape[1], target.shape[1]
        self._windows = (self._rows, self._boxes, len(self._levels), SLOTS)
        self._origins = [self._record_window_origins(axis) for axis in (0, 1)]

    def assign(self, top_k: int, alpha: float, beta: float) -> Assignment:
        """A cell's alignment is score^alpha * IoU^beta. It is handled as a logarithm, lest it underflow."""
        graph, windows = self._graph, self._windows
        candidates = graph.compute(windows, self._find_candidate)

        def read_cell(*position: Expr) -> Expr:
            return maximum(candidates.at(*position), 0)

        def measure_overlap(n: Expr, k: Expr, *place: Expr) -> Expr:
            return compute_iou(self._read_prediction(n, read_cell(n, k, *place)), self._read_box(n, k))

        overlaps = graph.compute(windows, measure_overlap)

        def measure_alignment(n: Expr, k: Expr, *place: Expr) -> Expr:
            channel = CORNERS + clamp(self._read_label(n, k), 0, self._output.shape[3] - CORNERS - 1)
            logit = stop_gradient(self._output.at(n, read_cell(n, k, *place), 0, channel))
            log_score, log_iou = compute_log_sigmoids(logit)[0], log(overlaps.at(n, k, *place) + TINY_IOU)
            value = as_runtime_scalar(alpha, self._real) * log_score
            value += as_runtime_scalar(beta, self._real) * log_iou
            return where(candidates.at(n, k, *place) >= 0, value, -math.inf)

        alignments = graph.compute(windows, measure_alignment)
        chosen = self._record_choices(alignments, top_k)
        owners = self._record_owners(chosen)

        def record_best(values: Tensor) -> Tensor:
            """Record each object's largest value, among the cells that it has won."""

            def read(n: Expr, k: Expr, *place: Expr) -> Expr:
                has_won = owners.at(n, 0, read_cell(n, k, *place)).equals(k.to(DType.int32))
                is_candidate = candidates.at(n, k, *place) >= 0
                return where(is_candidate & has_won, values.at(n, k, *place), -math.inf)

            return graph.reduce("max", windows, read, (*windows[:2], 1, 1))

        return self._record_targets(owners, alignments, record_best(alignments), record_best(overlaps))

    def _record_window_origins(self, axis: int) -> Tensor:
        """Record the first column (axis 0) or row (axis 1) of each window. It may lie outside the grid."""

        def compute(n: Expr, k: Expr, level: Expr) -> Expr:
            box = self._read_box(n, k)
            stride = pick(level, [each.stride for each in self._levels]).to(self._real)
            return floor((box[axis] + box[axis + 2]) / (2 * stride)).to(DType.int32) - WINDOW // 2

        return self._graph.compute(self._windows[:3], compute)

    def _find_candidate(self, n: Expr, k: Expr, level: Expr, slot: Expr) -> Expr:
        """Return the cell in one slot of a window, or -1 if its anchor point is not inside the object.

        A tiny object may hold no anchor point, so every object counts as two of the finest cells across.
        """
        height, width, stride, first = (pick(level, values) for values in zip(*self._levels))
        slot = slot.to(DType.int32)
        column = self._origins[0].at(n, k, level) + slot % WINDOW
        row = self._origins[1].at(n, k, level) + slot // WINDOW
        box, finest = self._read_box(n, k), min(each.stride for each in self._levels)
        is_candidate = self._read_label(n, k) >= 0
        for index, size, low, high in (column, width, box.x0, box.x1), (row, height, box.y0, box.y1):
            point = (index.to(self._real) + 0.5) * stride.to(self._real)
            is_inside = abs(point - 0.5 * (low + high)) <= maximum(0.5 * (high - low), finest)
            is_candidate &= (index >= 0) & (index < size) & is_inside
        return where(is_candidate, first + row * width + column, -1)

    def _record_choices(self, alignments: Tensor, top_k: int) -> Tensor:
        """Record a bitmask for each window, with the cells that are among their object's best `top_k`."""
        graph, (rows, boxes, levels, _) = self._graph, self._windows
        count = levels * SLOTS
        listed = alignments.view((rows, boxes, count))

        def is_ahead(n: Expr, k: Expr, rival: Expr, own: Expr) -> Expr:
            theirs, ours = listed.at(n, k, rival), listed.at(n, k, own)
            wins_tie = theirs.equals(ours) & (rival.to(DType.int32) < own.to(DType.int32))
            return where((theirs > ours) | wins_tie, 1, 0)

        ranks = graph.reduce("sum", (rows, boxes, count, count), is_ahead, (rows, boxes, 1, count))

        def compute_bit(n: Expr, k: Expr, level: Expr, slot: Expr) -> Expr:
            is_best = ranks.at(n, k, 0, level * SLOTS + slot) < top_k
            is_chosen = is_best & (alignments.at(n, k, level, slot) > -math.inf)
            return where(is_chosen, const(1, DType.int32) << slot.to(DType.int32), 0)

        return graph.reduce("sum", self._windows, compute_bit, (rows, boxes, levels, 1))

    def _record_owners(self, chosen: Tensor) -> Tensor:
        """Record the box that each cell belongs to, or -1. Any object comes before an ignored region."""
        levels, columns, rows = (
            self._graph.compute((self._cells,), lambda cell, part=part: self._locate(cell)[part])
            for part in range(3)
        )

        def rate(n: Expr, k: Expr, cell: Expr) -> tuple[Expr, Expr]:
            level, column, row = levels.at(cell), columns.at(cell), rows.at(cell)
            numbers, box = range(len(self._levels)), self._read_box(n, k)
            left, top = (pick(level, [origins.at(n, k, i) for i in numbers]) for origins in self._origins)
            across, down = column - left, row - top
            is_in_window = (across >= 0) & (across < WINDOW) & (down >= 0) & (down < WINDOW)
            bits = pick(level, [chosen.at(n, k, i, 0) for i in numbers])
            is_chosen = is_in_window & (bits >> where(is_in_window, down * WINDOW + across, 0) & 1).equals(1)

            stride = pick(level, [each.stride for each in self._levels]).to(self._real)
            x, y = ((index.to(self._real) + 0.5) * stride for index in (column, row))
            is_inside = (x >= box.x0) & (x <= box.x1) & (y >= box.y0) & (y <= box.y1)
            is_ignored = is_inside & self._read_label(n, k).equals(IGNORED_REGION)
            overlap = maximum(compute_iou(self._read_prediction(n, cell), box), 1 / SCORE_STEPS)
            return is_chosen | is_ignored, where(is_chosen, overlap, 0)

        return record_argmax(self._graph, (self._rows, self._boxes, self._cells), 1, rate)

    def _record_targets(
        self, owners: Tensor, alignments: Tensor, best_alignments: Tensor, best_overlaps: Tensor
    ) -> Assignment:
        def record(formula: Formula) -> Tensor:
            """Record `formula(n, k, cell)`, where `k` owns the cell. A cell without an owner gets box 0."""
            shape = (self._rows, self._cells, 1, 1)
            return self._graph.compute(
                shape, lambda n, cell, *_: formula(n, maximum(owners.at(n, 0, cell), 0), cell)
            )

        label = record(lambda n, k, cell: where(owners.at(n, 0, cell) < 0, -1, self._read_label(n, k)))

        def compute_weight(n: Expr, k: Expr, cell: Expr) -> Expr:
            level, column, row = self._locate(cell)
            left, top = (origins.at(n, k, level) for origins in self._origins)
            slot = clamp((row - top) * WINDOW + column - left, 0, SLOTS - 1)
            share = exp(minimum(alignments.at(n, k, level, slot) - best_alignments.at(n, k, 0, 0), 0))
            return where(label.at(n, cell, 0, 0) >= 0, share, 0)

        weight = record(compute_weight)
        quality = record(
            lambda n, k, cell: weight.at(n, cell, 0, 0) * maximum(best_overlaps.at(n, k, 0, 0), 0)
        )
        corners = [record(lambda n, k, _, i=i: self._read_box(n, k)[i]) for i in range(CORNERS)]
        return Assignment(label, corners, weight, quality)

    def _locate(self, cell: Expr) -> tuple[Expr, Expr, Expr]:
        """Return the level, the column and the row of a cell."""
        cell = cell.to(DType.int32)
        level = sum((where(cell < each.first, 0, 1) for each in self._levels[1:]), const(0, DType.int32))
        places = [(maximum(cell - each.first, 0), each.width) for each in self._levels]
        column = pick(level, [place % width for place, width in places])
        return level, column, pick(level, [place // width for place, width in places])

    def _read_prediction(self, n: Expr, cell: Expr) -> Box:
        return Box(*(stop_gradient(corner.at(n, cell, 0, 0)) for corner in self._corners))

    def _read_box(self, n: Expr, k: Expr) -> Box:
        return Box(*(self._target.at(n, k, i).to(self._real) for i in range(CORNERS)))

    def _read_label(self, n: Expr, k: Expr) -> Expr:
        return self._target.at(n, k, CORNERS).to(DType.int32)
