"""Reads the cells of a table that hold all the boxes of an image, as JSON."""

from __future__ import annotations

import cmath
import json
import math
from typing import Any

import numpy as np

from cnnctl.data.sources.boxes import make_box
from cnnctl.data.sources.table import Table
from cnnctl.tasks.boxes import GivenBox, Role, enclose_points

CLASS_KEYS = ("category", "categories", "label")  # Hugging Face has these beside "bbox".
CROWD_KEYS = ("iscrowd", "is_crowd")
LABEL_STUDIO_KEY = "rectanglelabels"


def read_box_cells(table: Table, at: int, labels: list[str]) -> list[list[GivenBox]]:
    """Return each row's boxes. Those that name no class of their own get the row's label."""
    by_row = []
    for row, cell in enumerate(table.list_cells(at)):
        try:
            content = json.loads(f"[{cell.replace(';', ',')}]" if cell[:1] not in ("[", "{") else cell)
            is_studio = LABEL_STUDIO_KEY in cell
            by_row.append([*map(_read_region, content)] if is_studio else _read_extents(content, labels[row]))
        except (ValueError, TypeError, LookupError, RecursionError):
            problem = (
                f"expected boxes such as [left, top, width, height], each with a class, not {cell[:40]!r}."
            )
            raise table.make_error(row, problem, at) from None
    return by_row


def _read_extents(content: Any, label: str) -> list[GivenBox]:
    """Take one box, a list of boxes, or Hugging Face's mapping with lists of boxes and of classes."""
    if isinstance(content, list) and content and isinstance(content[0], dict):
        content = {key: [each[key] for each in content] for key in content[0]}
    extents = np.array(content["bbox"] if isinstance(content, dict) else content, float).reshape(-1, 4)
    names = [label] * len(extents)
    crowds = [False] * len(extents)
    if isinstance(content, dict):
        names = next((content[key] for key in CLASS_KEYS if key in content), names)
        crowds = next((content[key] for key in CROWD_KEYS if key in content), crowds)
    roles = [Role.crowd if int(is_crowd or 0) else Role.ordinary for is_crowd in crowds]
    corners = np.hstack([extents[:, :2], extents[:, :2] + extents[:, 2:]])
    return [
        make_box(str(name), own, role) for name, own, role in zip(names, corners.tolist(), roles, strict=True)
    ]


def _read_region(region: dict[str, Any]) -> GivenBox:
    """Return shares of the image. Label Studio has percentages, and turns a box about its first corner."""
    size = np.array([region["original_width"], region["original_height"]], float)
    width, height = size * (region["width"], region["height"]) / 100
    turn = cmath.rect(1, math.radians(region.get("rotation") or 0))
    offsets = (np.array([0, width, 1j * height, width + 1j * height]) * turn).view(float).reshape(4, 2)
    (label,) = region[LABEL_STUDIO_KEY]
    return make_box(str(label), enclose_points(np.array([region["x"], region["y"]]) / 100 + offsets / size))
