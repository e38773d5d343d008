"""What a job asks of its data, and the `Source` that every layout is read into."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from cnnctl.data.samples import Array
from cnnctl.data.sources.own_splits import find_folder_splits, parse_splits
from cnnctl.data.tables.encoders import Encoders
from cnnctl.layers import INPUT, OUTPUT
from cnnctl.tasks.annotations import Annotation

if TYPE_CHECKING:
    from cnnctl.data.tables.features import Features

Images: TypeAlias = "Array | list[str]"  # an array as `convert_samples` gives it, or paths of files
Choice = Mapping[str, tuple[str, ...]]  # Columns by input or output. With none, the source chooses.


@dataclass(frozen=True)
class Hints:
    """What is known about the data before its layout is recognised."""

    layout: str | None = None  # data.layout
    masks: str | None = None  # data.masks
    task: str | None = None
    classes: tuple[str, ...] = ()  # those of the training data, if this is other data
    run_order: str | None = None  # data.run_order
    is_held_out: bool = False  # whether this is data to score, and not to train on
    is_guess: bool = False  # `init` sets this, because no job has said yet what the data is.
    masks_are_images: bool = False  # Runs of 0.2.0 set this, as they took masks in class folders for images.


@dataclass(frozen=True)
class Columns:
    """The job's choice among a source's named columns or arrays, and among the ways to read it."""

    inputs: Choice = field(default_factory=lambda: {INPUT: ()})
    labels: Choice = field(default_factory=lambda: {OUTPUT: ()})
    group: str | None = None
    encoding: str = "utf-8"  # of a CSV file
    hints: Hints = Hints()
    categories: tuple[str, ...] = ()  # data.categories
    # How the training data's tables are read, by input. The columns of any other input decide for themselves.
    encoders: Encoders = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Source:
    """Samples, not yet decoded or split."""

    origin: str  # for messages
    inputs: Mapping[str, Images]
    annotations: Mapping[str, Annotation]  # by output
    groups: Sequence[str] | None = None  # if the source has the group column
    has_columns: bool = False  # whether the job's choice of columns applied
    notes: Sequence[str] = ()
    tables: Mapping[str, Features] = field(default_factory=dict)  # the inputs that are columns of a table
    lines: Sequence[str] | None = None  # what to call samples that no single file stands for
    split_column: Sequence[str] | None = None  # its cells, if a column gives each sample's split
    given_splits: Sequence[str] | None = None  # each sample's "train", "val", "test" or "unused"
    settings: Mapping[str, str] = field(default_factory=dict)  # keys of `data` whose values were inferred

    @property
    def features(self) -> Choice:
        """The columns of each input that is a table's."""
        return {name: table.names for name, table in self.tables.items()}

    @property
    def images(self) -> Images:
        """The first input."""
        return next(iter(self.inputs.values()))

    @property
    def relative_paths(self) -> list[str] | None:
        """The paths of the first input's files, from the source's folder and with forward slashes."""
        if not isinstance(self.images, list):
            return None
        origin = Path(self.origin)
        root = f"{origin if origin.is_dir() else origin.parent}{os.sep}"
        return [path.removeprefix(root).replace(os.sep, "/") for path in self.images]

    @property
    def splits(self) -> list[str] | None:
        """Each sample's split ("train", "val" or "test"), if the user has divided this source already."""
        if self.given_splits is not None:
            return list(self.given_splits)
        if self.split_column is not None:
            return parse_splits(self.split_column, self.origin)
        paths = self.relative_paths
        return None if paths is None else find_folder_splits(paths, self.origin)


def make_source(origin: object, images: Images, annotation: Annotation, notes: Sequence[str] = ()) -> Source:
    """Return a source that has one input, one output and no named columns."""
    return Source(str(origin), {INPUT: images}, {OUTPUT: annotation}, notes=notes)


def are_rows(images: Images) -> bool:
    """Whether these are rows of features, and not pictures."""
    return not isinstance(images, list) and images.shape[1:3] == (1, 1)
