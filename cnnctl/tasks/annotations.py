"""What a source says about its samples. The task decides how that is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cnnctl.errors import InputError

if TYPE_CHECKING:
    from cnnctl.tasks.labels import Labels

Array = NDArray[Any]
Indices = NDArray[np.int32]
T = TypeVar("T")
MASKS_AT_ONCE = 32


class Numbers(NamedTuple):
    names: tuple[str, ...]
    values: Array  # (samples, names), finite


class Mask(NamedTuple):
    name: str  # for messages
    pixels: Array  # integers, (H,W) or in colour (H,W,3)
    palette: Array | None = None  # the (256,3) colours that its values are shown in
    lossy: bool = False  # whether compression has blurred its values


@dataclass(frozen=True)
class Masks:
    """A mask for each sample, read when it is asked for."""

    count: int
    read: Callable[[int], Mask]

    def converted(self, change: Callable[[Mask], Array]) -> Masks:
        def read(row: int) -> Mask:
            mask = self.read(row)
            return Mask(mask.name, change(mask))

        return replace(self, read=read)

    def each(self, work: Callable[[int, Mask], T]) -> Iterator[T]:
        """In order, on threads. The first failure ends it soon."""
        with ThreadPoolExecutor() as pool:
            for start in range(0, self.count, MASKS_AT_ONCE):
                rows = range(start, min(start + MASKS_AT_ONCE, self.count))
                yield from pool.map(lambda row: work(row, self.read(row)), rows)


class Annotation:
    """The columns, array or folders that hold one output's targets. A reading that it lacks is refused."""

    origin: str

    def likely_task(self) -> str:
        """A guess, for a starter job."""
        return "classification"

    def classes(self) -> Labels:
        """One class for each sample."""
        raise self._lacks("class for each sample")

    def numbers(self) -> Numbers:
        raise self._lacks("numbers to predict")

    def flags(self, separators: str) -> Numbers:
        """Whether each class applies to each sample."""
        numbers = self.numbers()
        for row, column in np.argwhere((numbers.values != 0) & (numbers.values != 1))[:1]:
            raise InputError(
                f"{self.place(row)}: {numbers.names[column]!r} is {numbers.values[row, column]:g}, "
                "where this task needs 0 or 1."
            )
        return numbers

    def masks(self) -> Masks:
        raise self._lacks("masks")

    def place(self, row: int) -> str:
        return f"{self.origin}, sample {row}"

    def _lacks(self, what: str) -> InputError:
        return InputError(f"{self.origin}: holds no {what}. Check the job's task, and its data.")


def task_for_numbers(values: Array) -> str:
    """Of (samples, columns): a few whole numbers in one column are probably classes."""
    if values.shape[1] > 1:
        return "multi_label" if np.isin(values, (0, 1)).all() else "regression"
    few = len(np.unique(values)) <= max(2, min(len(values) // 10, 100))
    return "classification" if few and (np.rint(values) == values).all() else "regression"


def flags_of(tags: Sequence[Sequence[str]]) -> Numbers:
    """From the names of each sample's classes."""
    names = tuple(sorted({name for own in tags for name in own}))
    places, values = (
        {name: place for place, name in enumerate(names)},
        np.zeros((len(tags), len(names)), bool),
    )
    for row, own in zip(values, tags):
        row[[places[name] for name in own]] = True
    return Numbers(names, values)
