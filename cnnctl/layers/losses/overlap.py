"""Formulas for how well two boxes overlap."""

from __future__ import annotations

from typing import NamedTuple

from cnnctl.graph.expr import Expr
from cnnctl.graph.maths import maximum, minimum

TINY_AREA = 1e-7  # This many square pixels keep the ratios finite for empty boxes.


class Box(NamedTuple):
    x0: Expr
    y0: Expr
    x1: Expr
    y1: Expr

    @property
    def area(self) -> Expr:
        return (self.x1 - self.x0) * (self.y1 - self.y0)


def compute_iou(a: Box, b: Box) -> Expr:
    """Return the area of the intersection over that of the union."""
    intersection, union = _measure_areas(a, b)
    return intersection / union


def compute_generalised_iou(a: Box, b: Box) -> Expr:
    """Return the IoU, less the share of the enclosing box that neither covers (Rezatofighi et al., 2019).

    Unlike the IoU, it has a gradient for boxes that do not touch.
    """
    intersection, union = _measure_areas(a, b)
    hull = Box(minimum(a.x0, b.x0), minimum(a.y0, b.y0), maximum(a.x1, b.x1), maximum(a.y1, b.y1))
    return intersection / union + union / (hull.area + TINY_AREA) - 1


def _measure_areas(a: Box, b: Box) -> tuple[Expr, Expr]:
    width = maximum(minimum(a.x1, b.x1) - maximum(a.x0, b.x0), 0)
    height = maximum(minimum(a.y1, b.y1) - maximum(a.y0, b.y0), 0)
    intersection = width * height
    return intersection, a.area + b.area - intersection + TINY_AREA
