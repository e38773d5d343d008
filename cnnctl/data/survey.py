"""Takes a quick look at some data, from which `init` writes a starter job."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from cnnctl.data.prepare.arrays import describe_native
from cnnctl.data.preprocessing import Native
from cnnctl.data.sources import Columns, Hints
from cnnctl.data.spec import LayoutName, check_encoding, locate
from cnnctl.errors import InputError
from cnnctl.layers import INPUT, OUTPUT
from cnnctl.spec import describe_unknown
from cnnctl.tasks import Task
from cnnctl.tasks.annotations import Annotation
from cnnctl.tasks.arrays import Array
from cnnctl.tasks.boxes import BoxSet, Role, measure_areas

if TYPE_CHECKING:
    from cnnctl.data.layouts import Recognition

SURVEYED = 32  # A survey opens about this many images.


@dataclass(frozen=True)
class Survey:
    task: Task  # with its names
    samples: int  # that train, unless some are held out by a drawn split
    counts: dict[str, int]  # by class, where a sample has classes
    size: tuple[int, int]  # the median height and width
    channels: int
    from_files: bool
    features: tuple[str, ...]  # a table's columns, unless all of them are used
    val_samples: int  # in a split of the data's own
    test_samples: int
    recognition: Recognition | None = None  # None for the name of a known data set
    notes: Sequence[str] = ()
    data_settings: Mapping[str, str] = field(default_factory=dict)  # that were inferred from the files
    task_lines: Sequence[str] = ()  # YAML for the task's settings, if the job must give more than its type
    left_out: dict[str, str] = field(default_factory=dict)  # why each of a table's other columns is not used
    small_box_side: float = 0  # A tenth of the boxes are smaller than a square of this side, at `size`.
    are_unsigned: bool = True  # This says whether the pixels are unsigned integers, which have a known white.


def survey(
    path: str | Path,
    label: Sequence[str] = (),
    features: Sequence[str] = (),
    task: str | None = None,
    layout: str | None = None,
    masks: str | None = None,
    encoding: str = "utf-8",
) -> Survey:
    """Recognise and describe some training data. This opens only a few of its images."""
    from cnnctl.data.layouts import read_source, recognise
    from cnnctl.data.tables.leaks import find_unfit_columns

    if task and not Task.has_type(task):
        raise InputError(describe_unknown("task", task, Task.registry))
    if layout and layout not in get_args(LayoutName):
        raise InputError(describe_unknown("layout", layout, get_args(LayoutName)))
    try:
        check_encoding(encoding)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    hints = Hints(layout, masks, task, is_guess=True)
    columns = Columns({INPUT: tuple(features)}, {OUTPUT: tuple(label)}, encoding=encoding, hints=hints)
    location = locate(path)
    recognition = recognise(location, columns) if isinstance(location, Path) else None
    source = recognition.read(columns) if recognition else read_source(location, columns)
    images, annotation = source.images, source.annotations[OUTPUT]
    splits = source.splits
    rows = np.flatnonzero(np.array(splits) == "train") if splits else np.arange(len(images))
    natives = (
        _read_some_natives([images[row] for row in rows.tolist()])
        if isinstance(images, list)
        else [describe_native(images)]
    )
    if not natives:
        raise InputError(f"{source.origin}: its files, such as {images[0]}, are not readable images.")
    height, width = map(statistics.median_low, zip(*(native.size or (0, 0) for native in natives)))
    settings = _propose_task(task or annotation.guess_task(), annotation, recognition)
    fitted = Task.parse(settings).fit_names(annotation)
    y = fitted.read_targets(annotation)
    counts = fitted.count_classes(y, rows.astype(np.int32)) if isinstance(y, np.ndarray) else None
    small_box_side = 0.0
    if isinstance(y, BoxSet):
        counts, small_box_side = _describe_boxes(y, rows.tolist(), (height, width))
    table = source.tables.get(INPUT)
    left_out = (
        {**table.left_out, **find_unfit_columns(table, np.asarray(y))} if table and not features else {}
    )
    kept = tuple(title for title in source.features.get(INPUT, ()) if title not in left_out)
    return Survey(
        fitted,
        len(rows),
        {} if counts is None else dict(zip(fitted.names, counts.tolist())),
        (height, width),
        max(native.channels for native in natives),
        isinstance(images, list),
        tuple(features) or (kept if left_out else ()),
        splits.count("val") if splits else 0,
        splits.count("test") if splits else 0,
        recognition,
        [note for note in source.notes if not any(f"column {title!r}" in note for title in left_out)],
        source.settings,
        _format_settings(settings) if len(settings) > 1 else (),
        left_out if kept else {},
        small_box_side,
        all(native.dtype.startswith("uint") for native in natives),
    )


def _describe_boxes(given: BoxSet, rows: list[int], size: tuple[int, int]) -> tuple[Array, float]:
    """Count the objects of each class, and measure the small ones as if all images had this size.

    As in mAP, each class weighs the same, so a rare class of small objects is not overlooked.
    """
    labels, sides = list[str](), list[float]()
    for image in (given.images[row] for row in rows):
        boxes = [box for box in image.boxes if box.role == Role.ordinary]
        labels += [box.label for box in boxes]
        areas = measure_areas(np.reshape([box.corners for box in boxes], (-1, 4)))
        whole = 1 if image.is_relative else math.prod(image.size or size)
        sides += np.sqrt(areas / whole * math.prod(size)).tolist()
    counts = Counter(labels)
    usable = [(side, 1 / counts[label]) for side, label in zip(sides, labels) if 0 < side < math.inf]
    values, weights = zip(*usable or [(0, 1)])
    small_side = np.percentile(values, 10, method="inverted_cdf", weights=weights)
    return np.array([counts[name] for name in given.names]), float(small_side)


def _propose_task(name: str, annotation: Annotation, recognition: Recognition | None) -> dict[str, Any]:
    """Return the job's `task` section."""
    from cnnctl.data.layouts.legends import find_legends
    from cnnctl.data.sources.cells import Cells
    from cnnctl.tasks.mask_mapping import propose_mapping

    if name == "segmentation":
        legends = find_legends(recognition.layout.tree) if recognition else []
        return {"type": name, **propose_mapping(annotation.read_masks(), legends)}
    if name == "multi_label" and isinstance(annotation, Cells) and annotation.has_spaced_names:
        return {"type": name, "separators": " "}
    return {"type": name}


def _format_settings(settings: dict[str, Any]) -> list[str]:
    import yaml

    has_list = isinstance(settings.get("classes"), list)
    return yaml.safe_dump(
        settings, sort_keys=False, allow_unicode=True, default_flow_style=None if has_list else False
    ).splitlines()


def _read_some_natives(paths: list[str]) -> list[Native]:
    from cnnctl.data.decoder import Unreadable, read_picture

    natives = []
    for path in paths[:: max(1, len(paths) // SURVEYED)]:
        for pages in (False, True):  # An animation is one frame, and only a stack needs its pages.
            with contextlib.suppress(Unreadable):
                natives.append(read_picture(path, pages, size=(1, 1)).native)
                break
    return natives
