"""What a source says about its samples. The task decides how that is read."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnnctl.errors import InputError
from cnnctl.spec import describe_unknown
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.boxes import BoxSet
from cnnctl.tasks.masks import Masks

LARGEST = 1e38  # No number may be larger, because float32 holds little more.
SEPARATORS = ";,|"  # These part the names in a cell, unless the job gives others.


class Numbers(NamedTuple):
    names: tuple[str, ...]
    values: Array  # (samples, names), finite
    numbered: bool = False  # whether the source has no names for them

    def reorder(self, names: tuple[str, ...]) -> Numbers:
        """Return the columns in the order of `names`, ignoring case. Unnamed columns take those names.

        If the names do not match, the columns are returned as they are.
        """
        if len(names) != len(self.names) or names == self.names:
            return self
        if self.numbered:
            return Numbers(names, self.values)
        spelt: Callable[[str], str] = str if {*names} == {*self.names} else str.casefold
        places = {spelt(name): place for place, name in enumerate(self.names)}
        order = [places.pop(spelt(name), None) for name in names]
        return self if None in order else Numbers(names, self.values[:, np.array(order)])


class Annotation:
    """The columns, array or folders that hold one output's targets.

    A task asks for them as classes, numbers, flags, masks or boxes. A form that they lack is refused.
    """

    origin: str

    def guess_task(self) -> str:
        """Return the task that `init` should write, unless the user names one."""
        return "classification"

    def read_classes(self) -> Labels:
        """Return one class for each sample."""
        raise self._explain_missing("class for each sample")

    def read_numbers(self) -> Numbers:
        raise self._explain_missing("numbers to predict")

    def read_flags(self, separators: str) -> Numbers:
        """Return 1 where a class applies to a sample, and 0 where it does not."""
        numbers = self.read_numbers()
        if len(strays := np.argwhere((numbers.values != 0) & (numbers.values != 1))):
            row, column = strays[0]
            raise InputError(
                f"{self.describe_row(row)}: {numbers.names[column]!r} is {numbers.values[row, column]:g}, "
                "where this task needs 0 or 1."
            )
        return numbers

    def read_masks(self) -> Masks:
        raise self._explain_missing("masks")

    def read_boxes(self) -> BoxSet:
        raise self._explain_missing("boxes")

    def describe_row(self, row: int) -> str:
        return f"{self.origin}, sample {row}"

    def _explain_missing(self, what: str) -> InputError:
        return InputError(f"{self.origin}: holds no {what}. Check the job's task, and its data.")


@dataclass(frozen=True, eq=False)
class Labels(Annotation):
    """Each sample's class, as an index into the source's own list of names."""

    origin: str
    names: tuple[str, ...]
    y: Indices
    numbered: bool = False  # whether the names are just the source's integers

    def read_classes(self) -> Labels:
        return self

    def read_numbers(self) -> Numbers:
        """Read classes whose names are numbers, such as folders of ages."""
        if words := [name for name in self.names if not re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", name)]:
            raise InputError(
                f"{self.origin}: the class {words[0]!r} is not a number. Check the job's task and loss."
            )
        return Numbers(("y",), np.array(self.names, np.float64)[self.y, None])

    def read_flags(self, separators: str) -> Numbers:
        return Numbers(self.names, self.y[:, None] == np.arange(len(self.names)))

    def reindex(self, classes: Sequence[str]) -> Indices:
        """Return the labels as indices into another list, so that a class that is absent shifts nothing."""
        places = {name: place for place, name in enumerate(classes)}
        if self.numbered and not any(name.lstrip("-").isdigit() for name in classes):
            places = {str(place): place for place in range(len(classes))}
        require_known((self.names[used] for used in np.flatnonzero(np.bincount(self.y))), places, self.origin)
        return np.array([places.get(name, 0) for name in self.names], np.int32)[self.y]


def require_known(names: Iterable[str], known: Collection[str], origin: str) -> None:
    if (name := next((name for name in names if name not in known), None)) is not None:
        raise InputError(
            f"{origin}: {describe_unknown('class', name, known)} "
            "(the training data has no such class: rename it, or remove these samples)"
        )


def guess_task_for_numbers(values: Array) -> str:
    """Guess the task for (samples, columns) targets. A few whole numbers in one column are classes."""
    if values.shape[1] > 1:
        return "multi_label" if np.isin(values, (0, 1)).all() else "regression"
    few = len(np.unique(values)) <= max(2, min(len(values) // 10, 100))
    return "classification" if few and (np.rint(values) == values).all() else "regression"


def make_flags(tags: Sequence[Sequence[str]]) -> Numbers:
    """Turn the names of each sample's classes into a column of 0 and 1 for each class."""
    names = tuple(sorted({name for own in tags for name in own}))
    places = {name: place for place, name in enumerate(names)}
    values = np.zeros((len(tags), len(names)), np.uint8)
    values.put([row * len(names) + places[name] for row, own in enumerate(tags) for name in own], 1)
    return Numbers(names, values)
