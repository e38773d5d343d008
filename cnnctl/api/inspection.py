"""What a trained model's layers make of one image: statistics, and pictures."""

from __future__ import annotations

import io
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.training.files import write_output
from cnnctl.training.folder import empty_folder

MEASURES = ("mean", "std", "min", "max")
SIDE = 1024  # pixels, that a picture of small maps is enlarged towards
MOST_ZOOM = 32
POSITIVE, NEGATIVE, BORDER = (255, 200, 90), (70, 160, 255), 64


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

    def picture(self) -> NDArray[np.uint8]:
        """The channels in rows, on one scale: black at zero, amber above it and blue below."""
        height, width, channels = self.values.shape
        columns = math.ceil(math.sqrt(channels))
        rows = math.ceil(channels / columns)
        zoom = int(np.clip(SIDE // (columns * max(height, width)), 1, MOST_ZOOM))
        tiles = self._colours().transpose(2, 0, 1, 3).repeat(zoom, 1).repeat(zoom, 2)
        framed = np.pad(
            tiles, [(0, rows * columns - channels), (0, 1), (0, 1), (0, 0)], constant_values=BORDER
        )
        grid = framed.reshape(rows, columns, *framed.shape[1:]).swapaxes(1, 2)
        return np.asarray(grid.reshape(rows * framed.shape[1], -1, 3)[:-1, :-1], np.uint8)

    def _colours(self) -> NDArray[np.uint8]:
        """A few outliers must not leave all the rest black."""
        values = np.nan_to_num(self.values, posinf=0, neginf=0)[..., None]
        full = np.quantile(abs(values[values != 0]), 0.99) if values.any() else 1
        colours = np.minimum(abs(values) / full, 1) * np.where(values > 0, POSITIVE, NEGATIVE)
        return np.asarray(colours, np.uint8)


def write_maps(maps: list[FeatureMap], out: Path | None, name: str) -> Path:
    """A PNG file for each, and statistics.json, into `out` or else a new folder with that `name`."""
    from PIL import Image

    folder = empty_folder(out, Path("inspect", name), "--out")
    for number, each in enumerate(maps, 1):
        content = io.BytesIO()
        Image.fromarray(each.picture()).save(content, "PNG", compress_level=1)
        write_output(folder / f"{number:0{len(str(len(maps)))}}-{each.layer[:50]}.png", content.getvalue())
    statistics = json.dumps([each.statistics for each in maps], indent=2)
    write_output(folder / "statistics.json", f"{statistics}\n".encode())
    return folder
