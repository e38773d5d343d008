"""Samples that are decoded and ready to be sent to a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cnnctl.tasks.arrays import Array, Indices

__all__ = ["Array", "Downloaded", "Indices", "Progress", "Samples"]

Progress = Callable[[int, int], None]  # It is called with the number of decoded images and the total.
Downloaded = Callable[[str, int, int], None]  # It is called with a name, the bytes so far and the total.


@dataclass(frozen=True, eq=False)
class Samples:
    """A selection from the N rows of some stored arrays. The splits of one source share those arrays.

    An input is a read-only (N, H, W, C) array of finite values, and may be memory-mapped. With
    `resize: patch`, images and masks keep their own sizes, so their arrays may be ragged (see `ragged.py`).
    """

    inputs: Mapping[str, Array]
    targets: Mapping[str, Array]  # The keys are outputs. It is empty if the samples have no labels.
    rows: Indices  # These rows are selected, in this order.
    paths: Sequence[str] | None = None  # All N rows have one, if they came from files or from a table.
    skipped: Sequence[str] = ()  # Each unreadable file has an entry, "path: cause".
    digests: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    sizes: Indices | None = None  # This holds the height and width of all N images before resizing.
    # Labelled samples have three kinds of digest, each with one uint64 for each of the N rows.
    # `input_digests` covers an input's stored pixels, and `digests` joins those of all inputs. `identities`
    # covers an input's source, such as a file's bytes, so it does not depend on data.size or other settings.
    input_digests: Mapping[str, Array] = field(default_factory=dict)
    identities: Mapping[str, Array] = field(default_factory=dict)
    # For each input that `resize: pad` has padded, this holds the N images' own heights and widths.
    unpadded_sizes: Mapping[str, Indices] = field(default_factory=dict)
    # Version 0.2.0 padded all images of a patch job to this size. The fingerprint of such a run needs it.
    canvas: tuple[int, int] | None = None
    originals: Sequence[Any] | None = None  # These are the files or images that `predict` was given.

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def x(self) -> Array:
        """The first input."""
        return next(iter(self.inputs.values()))

    @property
    def y(self) -> Array:
        """The targets of the first output."""
        return next(iter(self.targets.values()))

    def image(self, name: str, row: int) -> Array:
        """Return one stored (H, W, C) image of an input. For patches, it has its own size."""
        pixels: Array = self.inputs[name][row]
        return pixels

    def name(self, row: int) -> str:
        """Return what a user calls this row: its file or line, or its place in the array."""
        return str(row) if self.paths is None else self.paths[row]
