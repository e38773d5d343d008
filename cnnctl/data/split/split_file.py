"""Reads a split.csv, in which a run lists the side of each of its samples."""

from __future__ import annotations

import csv
from itertools import zip_longest
from pathlib import Path

import numpy as np

from cnnctl.data.samples import Array, Samples
from cnnctl.data.split.record import Side, shorten_name
from cnnctl.errors import InputError


def read_split_file(path: Path) -> list[tuple[str, Side]]:
    """Return the name and the side of each sample. A file of another form raises ValueError."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        try:
            return [(row["sample"] or "", Side[row["split"]]) for row in csv.DictReader(file)]
        except (KeyError, csv.Error) as error:
            raise ValueError(error) from None


def read_sides(path: Path, samples: Samples) -> Array:
    """Return the sides that the file of `data.split` gives to these samples. It must list exactly them."""
    try:
        rows = read_split_file(path)
    except OSError as error:
        raise InputError(f"data.split: cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise InputError(
            f"data.split: {path} needs the columns of a run's split.csv: `sample`, and `split` with train, "
            "val, test or unused."
        ) from None
    listed = (shorten_name(name) for name, _ in rows)
    found = (shorten_name(samples.name(row)) for row in samples.rows.tolist())
    for number, (there, here) in enumerate(zip_longest(listed, found, fillvalue="missing"), 1):
        if there != here:
            raise InputError(
                f"data.split: {path} is of other data. Its sample {number:,} is {there:.200}, and that of "
                f"data.train is {here}. Remove data.split to draw a new split."
            )
    sides = np.array([side for _, side in rows], np.uint8)
    if Side.train not in sides or Side.val not in sides:
        raise InputError(f"data.split: {path} must have both train and val samples.")
    return sides
