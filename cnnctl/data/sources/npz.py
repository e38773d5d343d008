"""NumPy archives with `x`, `y` and, if the classes have names, `classes`. Nothing is unpickled."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnctl.data.arrays import as_images
from cnnctl.data.limits import require_memory
from cnnctl.data.samples import Array
from cnnctl.data.sources.base import Choice, Columns, Source
from cnnctl.errors import InputError
from cnnctl.tasks.annotations import LARGEST, Annotation, Numbers, task_for_numbers
from cnnctl.tasks.labels import MAX_CLASSES, Labels, array_labels, texts
from cnnctl.tasks.masks import Mask, Masks, Reading


@dataclass(frozen=True, eq=False)
class Targets(Annotation):
    origin: str
    key: str
    y: Array
    count: int  # of the samples
    names: list[str] | None

    def likely_task(self) -> str:
        if self.y.ndim > 2:
            return "segmentation"
        whole = self.y.dtype.kind != "f" and self.y.size == self.count
        return "classification" if whole else task_for_numbers(self.numbers().values)

    def classes(self) -> Labels:
        return array_labels(self.y, self.count, self.origin, self.names)

    def numbers(self) -> Numbers:
        self._require(self.y.ndim in (1, 2) and self.y.size > 0, "numbers shaped (N,) or (N, targets)")
        values = self.y.reshape(self.count, -1)
        extremes = np.array([values.min(axis=1), values.max(axis=1)], np.float64)
        for row in np.flatnonzero(~(abs(extremes) < LARGEST).all(axis=0))[:1]:
            raise InputError(
                f"{self.place(row)}: {self.key} is NaN or infinite. Remove the sample or fill it in."
            )
        width = values.shape[1]
        if self.names and len(self.names) == len({*self.names}) == width:
            return Numbers(tuple(self.names), values)
        names = [f"{self.key}{at + 1}" for at in range(width)] if width > 1 else [self.key]
        return Numbers(tuple(names), values, numbered=True)

    def masks(self) -> Masks:
        y = self.y[..., 0] if self.y.shape[3:] == (1,) else self.y
        self._require(
            y.ndim == 3 and (y.dtype.kind != "f" or (np.rint(y) == y).all()), "whole numbers shaped (N,H,W)"
        )
        return MaskArray([*map(self.place, range(self.count))], y)

    def _require(self, fits: object, what: str) -> None:
        if self.y.dtype.kind not in "biuf" or not fits or len(self.y) != self.count:
            raise InputError(
                f"{self.origin}: for this task and N={self.count}, {self.key} must hold {what}, "
                f"not {self.y.dtype} shaped {self.y.shape}."
            )


@dataclass(frozen=True, eq=False)
class MaskArray(Masks):
    names: list[str]
    y: Array

    def read(self, row: int) -> Mask:
        return Mask(self.y[row])

    def table(self, reading: Reading) -> Array:
        require_memory(2 * len(self.y) * math.prod(reading.shape), self.names[0])
        return np.concatenate([*self.blocks(reading)])


def read_npz(path: Path, columns: Columns) -> Source:
    with _archive(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        inputs, labels = (
            _keys(path, columns.inputs, "x", [*members]),
            _keys(path, columns.labels, "y", [*members]),
        )
        lists = {name: "classes" if key == "y" else f"{key}_classes" for name, key in labels.items()}
        wanted = {*inputs.values(), *labels.values(), *lists.values(), columns.group or ""} & members.keys()
        require_memory(sum(members[key].file_size for key in wanted), path)
        arrays = {key: _read(archive, members[key]) for key in wanted}
    xs = {name: as_images(arrays[key], path) for name, key in inputs.items()}
    (count, *others), groups = {len(x) for x in xs.values()}, arrays.get(columns.group or "")
    if others:
        raise InputError(f"{path}: {' and '.join(inputs.values())} must hold equally many samples.")
    if groups is not None and groups.shape not in ((count,), (count, 1)):
        raise InputError(f"{path}: {columns.group} must have one value for each of the {count} samples.")
    annotations = {
        name: Targets(str(path), key, arrays[key], count, _names(path, arrays.get(lists[name])))
        for name, key in labels.items()
    }
    chosen = [*zip(columns.inputs.values(), inputs.values()), *zip(columns.labels.values(), labels.values())]
    applied = all(names in ((), (key,)) for names, key in chosen)
    return Source(str(path), xs, annotations, None if groups is None else texts(groups, path), applied)


def _keys(path: Path, choice: Choice, usual: str, present: list[str]) -> dict[str, str]:
    """The usual name also stands in for a lone input's or output's columns, which may be a CSV file's."""
    keys = {}
    for name, given in choice.items():
        keys[name] = given[0] if len(given) == 1 and (given[0] in present or len(choice) > 1) else usual
        if keys[name] not in present:
            raise InputError(
                f"{path}: has no array {(given or [usual])[0]!r}, but {present[:20]}. Unless the job "
                "names others, it needs arrays named x and y: numpy.savez(path, x=images, y=labels)."
            )
    return keys


def _names(path: Path, names: Array | None) -> list[str] | None:
    if names is not None and (names.ndim != 1 or len(names) > MAX_CLASSES):
        raise InputError(
            f"{path}: classes must be a list of at most {MAX_CLASSES:,} names, not {names.shape}."
        )
    return None if names is None else texts(names, path)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (InputError, PermissionError):
        raise
    except Exception as error:  # zipfile and NumPy's header parser raise a dozen types between them
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path}: holds Python objects, which are never loaded, as they could run code. "
                "Save arrays of numbers or text, with all images of one size."
            ) from None
        raise InputError(f"{path}: damaged, or not an .npz file ({error}). Save it again.") from None


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as file:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):  # reaching the end is also what makes zipfile check its CRC
            raise ValueError(f"{member.filename} is longer than its header says")
        return array
