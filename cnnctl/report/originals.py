"""Gets a sample's image back as it was before resizing, so that an answer can be drawn on it."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cnnctl.data import Samples, Signature, load_images
from cnnctl.data.samples import Array
from cnnctl.report.heat_maps import undo_resize
from cnnctl.report.pictures import to_rgb


def recover_image(samples: Samples, signature: Signature, row: int, longest_side: int | None = None) -> Array:
    """Return an (H, W, 3) picture of the main input. If its source is gone, the stored pixels are resized."""
    assert samples.sizes is not None
    name, rule, size = signature.main, signature.preprocessing, samples.sizes[row].tolist()
    scale = min(1, (longest_side or max(size)) / max(size))
    height, width = (max(1, round(side * scale)) for side in size)
    path = samples.name(row)
    if samples.originals is not None or (not path.isdecimal() and Path(path).is_file()):
        original = path if samples.originals is None else samples.originals[row]
        whole = rule.model_copy(update={"size": (height, width), "resize": "stretch"})
        return to_rgb(next(load_images({name: [original]}, {name: whole})).x[0])
    stored = to_rgb(samples.image(name, row))
    bands = [undo_resize(stored[..., band], rule, (height, width)) for band in range(3)]
    return np.asarray(np.nan_to_num(np.stack(bands, axis=-1)), np.uint8)
