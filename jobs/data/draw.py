"""Draws shapes.npz and pairs.npz beside this file."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

KINDS = ("disc", "square", "triangle")
rng = np.random.default_rng(0)


def picture(side, kinds, radii):
    """Shapes of random colour, size, place and angle, a mask of their kinds from 1, and their boxes."""
    image, mask = Image.new("RGB", (side, side), tuple(rng.integers(0, 90, 3))), Image.new("L", (side, side))
    boxes = []
    for kind in kinds:
        radius, angle = rng.uniform(*radii), rng.uniform(0, 360)
        circle = (*rng.uniform(radius, side - radius, 2), radius)
        alone = Image.new("L", (side, side))
        for canvas, fill in ((image, tuple(rng.integers(120, 256, 3))), (mask, int(kind) + 1), (alone, 1)):
            ImageDraw.Draw(canvas).regular_polygon(circle, (32, 4, 3)[kind], angle, fill)
        boxes.append([*alone.getbbox(), kind])
    return np.asarray(image), np.asarray(mask), np.array(boxes, np.int8)


def shapes(count=1000):
    x, masks, boxes = map(np.array, zip(*(picture(32, rng.integers(0, 3, 2), (6, 9)) for _ in range(count))))
    return {
        "x": x,
        "mask": masks,
        "kinds": np.stack([(masks == kind).any(axis=(1, 2)) for kind in (1, 2, 3)], axis=1),
        "kinds_classes": KINDS,
        "boxes": boxes,
        "boxes_classes": KINDS,
        "area": (masks > 0).sum(axis=(1, 2)),
    }


def pairs(count=1500):
    first, same = rng.integers(0, 3, count), np.arange(count) % 2
    second = np.where(same, first, (first + rng.integers(1, 3, count)) % 3)
    left, right = ([picture(20, [kind], (6, 9))[0] for kind in kinds] for kinds in (first, second))
    return {"left": left, "right": right, "same": same}


for name, arrays in (("shapes", shapes()), ("pairs", pairs())):
    np.savez_compressed(Path(__file__).with_name(f"{name}.npz"), **arrays)
