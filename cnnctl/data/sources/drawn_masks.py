"""Masks that are drawn when they are needed, from polygons or run lengths."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from cnnctl.data.limits import MAX_PIXELS
from cnnctl.data.samples import Array
from cnnctl.errors import InputError
from cnnctl.tasks.annotations import Annotation, Labels
from cnnctl.tasks.boxes import IGNORED_LABEL
from cnnctl.tasks.labels import normalise_name
from cnnctl.tasks.masks import IGNORED, BadMask, Mask, Masks, Reading

BACKGROUND = "background"


@dataclass(frozen=True, eq=False)
class DrawnMasks(Masks, Annotation):
    origin: str
    names: Sequence[str]  # the paths of their images
    class_names: tuple[str, ...]  # of each value
    files: Sequence[str]  # that describe the masks
    draw: Callable[[int], Array]  # returns the (H, W) values of one row
    variant: str = ""  # any setting that changes what is drawn

    @property
    def legend(self) -> tuple[str, ...]:
        return self.class_names

    def guess_task(self) -> str:
        return "segmentation"

    def read_classes(self) -> Labels:
        raise InputError(
            f"{self.origin}: describes masks, not a class for each image. Set task: segmentation."
        )

    def read_masks(self) -> Masks:
        return self

    def read(self, row: int) -> Mask:
        try:
            return Mask(self.draw(row), legend=self.legend)
        except (ValueError, TypeError, LookupError, OverflowError, OSError) as error:
            cause = f"its annotation cannot be drawn ({error})"
            raise BadMask(cause, f"Repair the annotations in {self.origin}.") from None

    def read_all(self, reading: Reading) -> Array:
        from cnnctl.data.cache.array_cache import ArrayCache

        legend_digest = hashlib.sha256(ascii(self.legend).encode()).hexdigest()
        label = f"{reading.identity} {self.variant} {legend_digest}"
        shape = (len(self.names), *reading.shape)
        with ArrayCache.open(f"{self.origin} (drawn masks)", [*self.files, *self.names]) as cache:
            return cache.load_or_build(label, shape, reading.dtype, self.iterate_blocks(reading))


def number_classes(names: Iterable[str], origin: object) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return a legend that starts with the background, and the value of each of the given names.

    LabelMe's `_background_` and `__ignore__` have their usual meanings.
    """
    legend, values = {BACKGROUND: 0}, {}
    for name in dict.fromkeys(names):
        if name == IGNORED_LABEL:
            values[name] = IGNORED
        elif name.strip("_").lower() == BACKGROUND:
            values[name] = 0
        else:
            values[name] = legend.setdefault(normalise_name(name), len(legend))
    if len(legend) > IGNORED:
        raise InputError(f"{origin}: has {len(legend):,} classes, over the limit of {IGNORED} for masks.")
    return tuple(legend), values


def read_image_size(path: str) -> tuple[int, int]:
    """Return an image's upright height and width."""
    from cnnctl.data.decoder import Unreadable, read_picture  # This imports Pillow.

    try:
        size = read_picture(path, pages=True, size=(1, 1)).native.size
    except Unreadable:  # It is reported, or skipped, with the other unreadable images.
        return 1, 1
    assert size is not None
    return size


def check_canvas(height: object, width: object) -> tuple[int, int]:
    """Return the size that an annotation gives for its image, unless no image can have it."""
    rows, columns = int(str(height)), int(str(width))
    if min(rows, columns) < 1 or rows * columns > MAX_PIXELS:
        raise ValueError(f"it gives the image the size {rows} by {columns}")
    return rows, columns
