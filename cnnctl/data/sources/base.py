"""What every kind of source is read into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cnnctl.data.labels import Labels
from cnnctl.data.samples import Array


@dataclass(frozen=True)
class Columns:
    """The job's choice among a source's named columns."""

    label: str | None = None
    group: str | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """Labelled samples, not yet decoded or split."""

    origin: str  # for messages
    images: Array | list[str]  # as `as_images` gives them, or paths of files
    labels: Labels
    groups: Sequence[str] | None = None  # if the source has the group column
    has_columns: bool = False  # whether the label column could be chosen
    notes: Sequence[str] = ()
