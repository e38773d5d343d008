"""From the values in a mask file to classes. A colour counts as one number, above those of any grey."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator

from cnnctl.errors import InputError
from cnnctl.tasks.annotations import Array, Mask, Masks

IGNORED = 255  # in a stored mask: a pixel that no loss or metric counts
COLOUR = 2**32
MOST_UNNAMED = 32  # classes; more values than that are probably instance ids
Value = int | str  # a grey value or a palette's index, #rrggbb, or other
REMEDY = (
    "Say what each value means, as in task: {type: segmentation, classes: {background: 0, object: other}}"
)


def _parsed(given: object) -> object:
    if isinstance(given, list | tuple) and len(given) == 3 and all(c in range(256) for c in given):
        return "#" + bytes(map(int, given)).hex()
    if type(given) is int and abs(given) < 2**31:
        return given
    if isinstance(given, str) and re.fullmatch(r"other|#[0-9a-fA-F]{6}", given):
        return given.lower()
    raise ValueError("expected a whole number, a colour such as [255, 0, 0] or '#ff0000', or other")


MaskValue = Annotated[Value, BeforeValidator(_parsed, json_schema_input_type=Value | tuple[int, int, int])]


def code(value: Value) -> int:
    return value if isinstance(value, int) else int(_codes(np.array(list(bytes.fromhex(value[1:])))))


def _codes(colours: Array) -> Array:
    red, green, blue = np.moveaxis(colours.astype(np.int64), -1, 0)
    grey = (red == green) & (green == blue)
    return np.asarray(np.where(grey, red, COLOUR + (red << 16 | green << 8 | blue)))


def _shown(value: int) -> str:
    return f"colour #{value - COLOUR:06x}" if value >= COLOUR else f"value {value}"


def _distinct(mask: Mask, by_colour: bool) -> tuple[Array, Array, Array]:
    """A table of codes, the mask as places in it, and the places that occur."""
    pixels = _codes(mask.pixels) if mask.pixels.ndim == 3 else mask.pixels
    if pixels.dtype != np.uint8:
        table, places = np.unique(pixels, return_inverse=True)
        return table.astype(np.int64), places.reshape(pixels.shape), np.arange(len(table))
    table = _codes(mask.palette) if by_colour and mask.palette is not None else np.arange(256)
    return table, pixels, np.flatnonzero(np.bincount(pixels.ravel()))


def classes_of(mask: Mask, meanings: Mapping[Value, int]) -> Array:
    """In a lossy file, each pixel takes the nearest of the listed values."""
    listed = {code(value): place for value, place in meanings.items() if value != "other"}
    table, places, used = _distinct(
        mask, by_colour=any(isinstance(v, str) and v != "other" for v in meanings)
    )
    if mask.lossy and "other" in meanings:
        raise InputError(f"{mask.name}: JPEG blurs values, so `other` cannot be told apart. List each value.")
    found = _nearest(table[used], np.array([*listed])) if mask.lossy else table[used]
    classes = np.zeros(len(table), np.uint8)
    for place, value in zip(used, found.tolist()):
        if value not in listed and "other" not in meanings:
            raise InputError(f"{mask.name}: has the {_shown(value)}, which is no class. {REMEDY}")
        classes[place] = listed.get(value, meanings.get("other", 0))
    return np.asarray(classes[places])


def _nearest(values: Array, listed: Array) -> Array:
    own, theirs = (
        np.where(each[:, None] >= COLOUR, each[:, None] >> [16, 8, 0] & 255, each[:, None])
        for each in (values, listed)
    )
    return np.asarray(listed[((theirs**2).sum(axis=1) - 2 * own @ theirs.T).argmin(axis=1)])


class _Seen(NamedTuple):
    name: str
    values: frozenset[int]
    indexed: bool  # by a palette


def plain_values(masks: Masks, ignore: Value | None, named: int) -> list[int]:
    """Each class's value, if the masks are plainly class indices or black and white.

    `named` is the number of classes, or 0 if the job does not name them.
    """
    seen = list(masks.each(lambda _, mask: _seen(mask, ignore)))
    values = frozenset[int]().union(*(each.values for each in seen))
    if 255 in values and values <= {0, 255} and named in (0, 2):
        return [0, 255]
    if (
        255 in values
        and ignore is None
        and not any({1, 255} <= each.values for each in seen)
        and values <= {0, 1, 255}
    ):
        raise InputError(
            f"{_holder(seen, 255)} holds 255 where {_holder(seen, 1)} holds 1. Save all masks alike or, "
            "if 255 means unlabelled, set task: {type: segmentation, ignore: 255}"
        )
    most = max(values - {255}, default=0)
    if not named and not all(each.indexed for each in seen) and _are_no_indices(seen, values - {255}):
        raise InputError(
            f"{_holder(seen, most)}: its values, up to {most}, look like shades or instance ids. {REMEDY}, "
            "or name the classes in order, as in classes: [background, road, car]"
        )
    return list(range(named or max(most + 1, 2)))


def _seen(mask: Mask, ignore: Value | None) -> _Seen:
    if mask.lossy:
        raise InputError(
            f"{mask.name}: JPEG blurs a mask's values. Save masks as PNG, or list the values, of which each "
            "pixel then takes the nearest: task: {type: segmentation, classes: {background: 0, object: 255}}"
        )
    table, _, used = _distinct(mask, by_colour=False)
    values = frozenset(table[used].tolist()) - {None if ignore in (None, "other") else code(ignore or 0)}
    for value in sorted(value for value in values if not 0 <= value <= 255):
        raise InputError(f"{mask.name}: has the {_shown(value)}, which is no class index. {REMEDY}")
    return _Seen(mask.name, values, mask.palette is not None)


def _holder(seen: list[_Seen], value: int) -> str:
    return next(each.name for each in seen if value in each.values)


def _are_no_indices(seen: list[_Seen], values: frozenset[int]) -> bool:
    """Shades leave wide gaps. Instances are numbered from 1 in each mask, up to different counts."""
    most, own = max(values, default=0), [each.values - {0, 255} for each in seen]
    counted = all(len(each) == max(each, default=0) for each in own) and len({*map(len, own)} - {0}) > 1
    return most >= MOST_UNNAMED or most > 2 * len(values) or (counted and most > 3)
