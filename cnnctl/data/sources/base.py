"""What every kind of source is read into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from cnnctl.data.samples import Array
from cnnctl.layers import INPUT, OUTPUT
from cnnctl.tasks.annotations import Annotation

Images: TypeAlias = "Array | list[str]"  # as `as_images` gives them, or paths of files
Choice = Mapping[str, tuple[str, ...]]  # by input or output; no names leave the choice to the source


@dataclass(frozen=True)
class Columns:
    """The job's choice among a source's named columns or arrays."""

    inputs: Choice = field(default_factory=lambda: {INPUT: ()})
    labels: Choice = field(default_factory=lambda: {OUTPUT: ()})
    group: str | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """Samples, not yet decoded or split."""

    origin: str  # for messages
    inputs: Mapping[str, Images]
    annotations: Mapping[str, Annotation]  # by output
    groups: Sequence[str] | None = None  # if the source has the group column
    has_columns: bool = False  # whether the job's choice of columns applied
    notes: Sequence[str] = ()
    features: Choice = field(default_factory=dict)  # the columns of each input that is a table's
    lines: Sequence[str] | None = None  # what to call samples that no single file stands for

    @property
    def images(self) -> Images:
        """The first input."""
        return next(iter(self.inputs.values()))


def plain_source(origin: object, images: Images, annotation: Annotation, notes: Sequence[str] = ()) -> Source:
    """Of a kind that names no columns."""
    return Source(str(origin), {INPUT: images}, {OUTPUT: annotation}, notes=notes)


def are_rows(images: Images) -> bool:
    """Of features, rather than pictures."""
    return not isinstance(images, list) and images.shape[1:3] == (1, 1)
