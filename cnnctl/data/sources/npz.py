"""Reads NumPy archives with `x`, `y` and, if the classes have names, `classes`. Nothing is unpickled."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnctl.data.limits import require_memory
from cnnctl.data.prepare.arrays import convert_samples
from cnnctl.data.samples import Array
from cnnctl.data.sources.base import Choice, Columns, Source
from cnnctl.errors import InputError
from cnnctl.tasks.annotations import LARGEST, Annotation, Labels, Numbers, guess_task_for_numbers
from cnnctl.tasks.boxes import BoxSet, GivenBox, GivenBoxes
from cnnctl.tasks.labels import MAX_CLASSES, decode_names, read_array_labels
from cnnctl.tasks.masks import Mask, Masks, Reading

BOX_VALUES = 5  # A box has four coordinates and a class.


@dataclass(frozen=True, eq=False)
class TargetArray(Annotation):
    """One array of targets. The task decides whether it holds classes, numbers, masks or boxes."""

    origin: str
    key: str
    y: Array
    count: int  # the number of samples
    names: list[str] | None

    def guess_task(self) -> str:
        if self.y.ndim == 3 and self.y.shape[2] == BOX_VALUES and "box" in self.key.lower():
            return "detection"
        if self.y.ndim > 2:
            return "segmentation"
        whole = self.y.dtype.kind != "f" and self.y.size == self.count
        return "classification" if whole else guess_task_for_numbers(self.read_numbers().values)

    def read_classes(self) -> Labels:
        return read_array_labels(self.y, self.count, self.origin, self.names)

    def read_numbers(self) -> Numbers:
        self._require(self.y.ndim in (1, 2) and self.y.size > 0, "numbers shaped (N,) or (N, targets)")
        values = self.y.reshape(self.count, -1)
        extremes = np.array([values.min(axis=1), values.max(axis=1)], np.float64)
        is_finite = (abs(extremes) < LARGEST).all(axis=0)
        if not is_finite.all():
            place = self.describe_row(int(is_finite.argmin()))
            raise InputError(f"{place}: {self.key} is NaN or infinite. Remove the sample or fill it in.")
        width = values.shape[1]
        if self.names and len(self.names) == len({*self.names}) == width:
            return Numbers(tuple(self.names), values)
        names = [f"{self.key}{at + 1}" for at in range(width)] if width > 1 else [self.key]
        return Numbers(tuple(names), values, numbered=True)

    def read_masks(self) -> Masks:
        y = self.y[..., 0] if self.y.shape[3:] == (1,) else self.y
        are_masks = y.ndim == 3 and (y.dtype.kind != "f" or (np.rint(y) == y).all())
        self._require(are_masks, "whole numbers shaped (N,H,W)")
        return MaskArray([*map(self.describe_row, range(self.count))], y)

    def read_boxes(self) -> BoxSet:
        """A row is x0, y0, x1, y1 and a class. Rows with a negative class are padding."""
        self._require(self.y.shape[2:] == (BOX_VALUES,), "boxes shaped (N,K,5), each x0, y0, x1, y1, class")
        rows, slots = np.nonzero(~(self.y[..., -1] < 0))
        boxes = self.y[rows, slots]
        labels = read_array_labels(boxes[:, -1], len(boxes), f"{self.origin} (its boxes)", self.names)
        by_image: list[list[GivenBox]] = [[] for _ in range(self.count)]
        for row, index, corners in zip(rows.tolist(), labels.y.tolist(), boxes[:, :-1].tolist()):
            by_image[row].append(GivenBox(labels.names[index], corners))
        images = [GivenBoxes(self.describe_row(row), own) for row, own in enumerate(by_image)]
        return BoxSet(self.origin, images, labels.names, labels.numbered)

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

    def read_all(self, reading: Reading) -> Array:
        require_memory(2 * len(self.y) * math.prod(reading.shape), self.names[0])
        return np.concatenate([*self.iterate_blocks(reading)])


def read_npz(path: Path, columns: Columns) -> Source:
    with _open_archive(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        input_keys = _choose_keys(path, columns.inputs, "x", list(members))
        label_keys = _choose_keys(path, columns.labels, "y", list(members))
        class_keys = {name: "classes" if key == "y" else f"{key}_classes" for name, key in label_keys.items()}
        wanted = {*input_keys.values(), *label_keys.values(), *class_keys.values(), columns.group or ""}
        members = {key: member for key, member in members.items() if key in wanted}
        require_memory(sum(member.file_size for member in members.values()), path)
        arrays = {key: _read_array(archive, member) for key, member in members.items()}
    inputs = {name: convert_samples(arrays[key], path) for name, key in input_keys.items()}
    count, *other_counts = {len(x) for x in inputs.values()}
    if other_counts:
        raise InputError(f"{path}: {' and '.join(input_keys.values())} must hold equally many samples.")
    groups = _read_groups(path, arrays.get(columns.group or ""), columns.group, count)
    annotations = {
        name: TargetArray(str(path), key, arrays[key], count, _read_names(path, arrays.get(class_keys[name])))
        for name, key in label_keys.items()
    }
    has_columns = _follows_choice(columns.inputs, input_keys) and _follows_choice(columns.labels, label_keys)
    return Source(str(path), inputs, annotations, groups, has_columns)


def _choose_keys(path: Path, choice: Choice, default: str, present: list[str]) -> dict[str, str]:
    """A job with one input or output may name a CSV file's columns. The default array stands in for those."""
    keys = {}
    for name, given in choice.items():
        names_an_array = len(given) == 1 and (given[0] in present or len(choice) > 1)
        keys[name] = given[0] if names_an_array else default
        if keys[name] not in present:
            raise InputError(
                f"{path}: has no array {(given or [default])[0]!r}, but {present[:20]}. Unless the job "
                "names others, it needs arrays named x and y: numpy.savez(path, x=images, y=labels)."
            )
    return keys


def _follows_choice(choice: Choice, keys: dict[str, str]) -> bool:
    return all(given in ((), (keys[name],)) for name, given in choice.items())


def _read_groups(path: Path, groups: Array | None, key: str | None, count: int) -> list[str] | None:
    if groups is not None and groups.shape not in ((count,), (count, 1)):
        raise InputError(f"{path}: {key} must have one value for each of the {count} samples.")
    return None if groups is None else decode_names(groups, path)


def _read_names(path: Path, names: Array | None) -> list[str] | None:
    if names is not None and (names.ndim != 1 or len(names) > MAX_CLASSES):
        raise InputError(
            f"{path}: classes must be a list of at most {MAX_CLASSES:,} names, not {names.shape}."
        )
    return None if names is None else decode_names(names, path)


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (InputError, PermissionError):
        raise
    except Exception as error:  # zipfile and NumPy's header parser raise many different types.
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path}: holds Python objects, which are never loaded, as they could run code. "
                "Save arrays of numbers or text, with all images of one size."
            ) from None
        raise InputError(f"{path}: damaged, or not an .npz file ({error}). Save it again.") from None


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as file:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):  # Reaching the end also makes zipfile check the CRC.
            raise ValueError(f"{member.filename} is longer than its header says")
        return array
