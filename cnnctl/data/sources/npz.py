"""NumPy archives with `x`, `y` and, if the classes have names, `classes`. Nothing is unpickled."""

from __future__ import annotations

import zipfile
from pathlib import Path

import numpy as np

from cnnctl.data.arrays import as_images
from cnnctl.data.labels import array_labels, texts
from cnnctl.data.limits import MAX_CLASSES, require_memory
from cnnctl.data.samples import Array
from cnnctl.data.sources.base import Columns, Source
from cnnctl.errors import InputError


def read_npz(path: Path, columns: Columns) -> Source:
    arrays = _arrays(path, wanted={"x", "y", "classes", columns.group})
    x = as_images(arrays["x"], path)
    names, groups = arrays.get("classes"), arrays.get(columns.group or "")
    if names is not None and (names.ndim != 1 or len(names) > MAX_CLASSES):
        raise InputError(
            f"{path}: classes must be a list of at most {MAX_CLASSES:,} names, not {names.shape}."
        )
    if groups is not None and groups.shape not in ((len(x),), (len(x), 1)):
        raise InputError(f"{path}: {columns.group} must have one value for each of the {len(x)} samples.")
    labels = array_labels(arrays["y"], len(x), path, None if names is None else texts(names, path))
    return Source(str(path), x, labels, None if groups is None else texts(groups, path))


def _arrays(path: Path, wanted: set[str | None]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            if not {"x", "y"} <= members.keys():
                raise InputError(
                    f"{path}: needs arrays named x and y, and has {list(members)[:20]}. "
                    "Save it with numpy.savez(path, x=images, y=labels)."
                )
            members = {name: member for name, member in members.items() if name in wanted}
            require_memory(sum(member.file_size for member in members.values()), path)
            return {name: _read(archive, member) for name, member in members.items()}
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
