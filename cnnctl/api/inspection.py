"""What a trained model's layers make of one image: statistics, and pictures."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.report.pictures import indexed_png
from cnnctl.training.storage.files import write_output
from cnnctl.training.storage.folder import empty_folder

MEASURES = ("mean", "std", "min", "max")
SIDE = 1024  # pixels, that a picture of small maps is enlarged towards
MOST_ZOOM = 32
BLUE, BLACK, AMBER, GREY = (70, 160, 255), (0, 0, 0), (255, 200, 90), (64, 64, 64)
SHADES, BORDER = 127, 255  # on each side of zero; the palette's last place
PALETTE = np.vstack(
    [np.linspace(BLUE, BLACK, SHADES, endpoint=False), np.linspace(BLACK, AMBER, SHADES + 1), GREY]
).astype(np.uint8)


@dataclass(frozen=True)
class FeatureMap:
    layer: str
    type: str
    values: NDArray[Any] = field(repr=False)  # (height, width, channels)

    @property
    def statistics(self) -> dict[str, Any]:
        """Of the finite values. A channel is silent if it is zero everywhere."""
        finite = self.values[np.isfinite(self.values)].astype(np.float64)
        return {
            "layer": self.layer,
            "type": self.type,
            "shape": list(self.values.shape),
            **{name: float(getattr(finite, name)()) if finite.size else None for name in MEASURES},
            "zeros": float(np.mean(self.values == 0)),
            "silent_channels": int(np.sum(~self.values.any(axis=(0, 1)))),
            "not_finite": self.values.size - finite.size,
        }

    def png(self) -> bytes:
        """The channels in rows, on one scale: black at zero, amber above it and blue below."""
        return indexed_png(self._grid(), PALETTE.tobytes())

    def _repr_png_(self) -> bytes:
        """What a notebook shows."""
        return self.png()

    def _grid(self) -> NDArray[np.uint8]:
        height, width, channels = self.values.shape
        columns = math.ceil(math.sqrt(channels))
        rows = math.ceil(channels / columns)
        zoom = int(np.clip(SIDE // (columns * max(height, width)), 1, MOST_ZOOM))
        tiles = self._shades().transpose(2, 0, 1).repeat(zoom, 2).repeat(zoom, 1)
        framed = np.pad(tiles, [(0, rows * columns - channels), (0, 1), (0, 1)], constant_values=BORDER)
        grid = framed.reshape(rows, columns, *framed.shape[1:]).swapaxes(1, 2)
        return np.asarray(grid.reshape(rows * framed.shape[1], -1)[:-1, :-1], np.uint8)

    def _shades(self) -> NDArray[np.uint8]:
        """Places in the palette. A few outliers must not leave all the rest black."""
        values = np.nan_to_num(self.values, posinf=0, neginf=0)
        full = np.quantile(abs(values[values != 0]), 0.99) if values.any() else 1
        return np.asarray(np.rint(SHADES * np.clip(values / full, -1, 1)) + SHADES, np.uint8)


def write_maps(maps: list[FeatureMap], out: Path | None, name: str) -> Path:
    """A PNG file for each, and statistics.json, into `out` or else a new folder with that `name`."""
    folder, digits = empty_folder(out, Path("inspect", name), "--out"), len(str(len(maps)))
    for number, each in enumerate(maps, 1):
        write_output(folder / f"{number:0{digits}}-{each.layer[:50]}.png", each.png())
    statistics = json.dumps([each.statistics for each in maps], indent=2)
    write_output(folder / "statistics.json", f"{statistics}\n".encode())
    return folder
