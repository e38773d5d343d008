"""`init`: recognises the layout of some data, and writes a first job for it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cnnctl.api.editors import MODELINE, write_schema
from cnnctl.api.starter.budget import draft_job
from cnnctl.api.starter.duration import measure_speed
from cnnctl.data import Survey, survey
from cnnctl.data.sources.own_splits import names_a_split, parse_split
from cnnctl.data.spec import KNOWN_NAMES
from cnnctl.errors import InputError
from cnnctl.job.train import Seconds
from cnnctl.training.storage.files import write_file


@dataclass(frozen=True)
class Starter:
    path: Path
    text: str
    device: str
    seconds: float  # Training is expected to take about this long on that device.
    notes: Sequence[str] = ()  # about the data, such as files that are left out


def init(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    label: str | Sequence[str] = (),
    features: Sequence[str] = (),
    task: str | None = None,
    layout: str | None = None,
    masks: str | None = None,
    encoding: str | None = None,
    scratch: bool = False,
    time: float | str | None = None,
) -> Starter:
    """Write a job for `data` to the new file `out`, or else to NAME.yaml in the working directory.

    `layout` and `masks` are the job's data.layout and data.masks, for data that can be read in several ways.
    Photos get a pretrained network, unless it must learn from `scratch`. `time` is a budget for training, in
    seconds or as text such as `10m`.
    """
    budget = None if time is None else _parse_budget(time)
    labels = [label] if isinstance(label, str) else label
    path = Path(out) if out else _choose_file_name(Path(data))
    if path.exists():
        raise InputError(f"{path} exists, and init overwrites nothing. Choose another --out.")

    def look_at(location: str | Path) -> Survey:
        return survey(location, labels, features, task, layout, masks, encoding or "utf-8")

    if data in KNOWN_NAMES:
        found, lines = look_at(str(data)), [f"train: {data}"]
    else:
        root, found = _survey_with_siblings(Path(data), look_at)
        lines = _write_sources(root, found, path.parent, is_layout_named=bool(layout))
    if found.task.type == "similarity":
        raise InputError("init writes jobs with one input. For pairs, start from: cnnctl examples siamese")
    lines += [
        f"{key}: {value}  # inferred; `check --picture` shows the result"
        for key, value in found.data_settings.items()
    ]
    if masks:
        lines.append(f"masks: {_quote(masks)}")
    if encoding:
        lines.append(f"encoding: {_quote(encoding)}")
    for key, names in (("label", labels), ("features", found.features)):
        if names:
            lines.append(f"{key}: [{', '.join(map(_quote, names))}]")
    lines += [
        f"# The column {title!r} is left out, because it {why}." for title, why in found.left_out.items()
    ]
    speed = measure_speed()
    draft = draft_job(found, lines, speed, scratch, budget)
    notes = list(found.notes)
    if budget and draft.seconds > budget:
        notes.append(
            "Even the quickest job needs more time than that, so train.time_limit will cut it short."
        )
    text = MODELINE + draft.text
    write_file(path, text.encode())
    write_schema(path.parent)
    return Starter(path, text, speed.device, draft.seconds, notes)


def _parse_budget(time: float | str) -> float:
    with contextlib.suppress(ValueError):
        time = float(time)
    try:
        return float(TypeAdapter(Seconds, config={"allow_inf_nan": False}).validate_python(time))
    except ValidationError:
        raise InputError("--time needs a positive duration, such as 90s, 10m or 2h.") from None


def _survey_with_siblings(data: Path, look_at: Callable[[Path], Survey]) -> tuple[Path, Survey]:
    """If `data` is the training folder beside other splits, survey the folder that holds them all."""
    is_training_folder = data.is_dir() and parse_split(data.name) == "train"
    if is_training_folder and names_a_split([entry.name for entry in data.parent.glob("*/")]):
        with contextlib.suppress(InputError):  # The other folders may have nothing to do with this one.
            found = look_at(data.parent.absolute())
            assert found.recognition is not None
            train = found.recognition.layout.split_paths.get("train", data.absolute())
            if train.is_relative_to(data.absolute()):
                return data.parent, found
    return data, look_at(data.absolute())


def _write_sources(root: Path, found: Survey, folder: Path, is_layout_named: bool) -> list[str]:
    """Return the lines of the job that say where the data is, and how it was recognised."""
    assert found.recognition is not None
    layout = found.recognition.layout
    paths = {"train": root}
    if layout.split_paths and layout.tree.path == root.absolute():  # An archive's files have no lasting path.
        paths = {split: root / own.relative_to(layout.tree.path) for split, own in layout.split_paths.items()}
    reason = "".join(character if character.isprintable() else "?" for character in layout.reason)
    lines = [f"# The layout is {layout.name}: {reason}."]
    lines += [f"{split}: {_write_path(path, folder)}" for split, path in paths.items()]
    if "val" not in paths and not found.val_samples:
        is_one_of_each = found.task.type == "classification" and max(found.counts.values()) < 2
        if found.samples < 2 or is_one_of_each:
            lines.append("val: none  # There are too few samples to hold any out.")
        else:
            lines.append("val: 0.1  # the share of the samples that is held out; or a path")
    if is_layout_named or not found.recognition.is_only_fit:
        lines.append(f"layout: {layout.name}")
    return lines


def _choose_file_name(data: Path) -> Path:
    """Name the job after its data, or after the folder above if the data is only called `train`."""
    place = Path(os.path.abspath(data))  # noqa: PTH100 - this removes `..` without following links
    name = place.parent.name if parse_split(place.name) == "train" else place.name
    stem = name.partition(".")[0] or "job"
    paths = (Path(f"{stem}.yaml" if n == 1 else f"{stem}-{n}.yaml") for n in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _write_path(path: Path, folder: Path) -> str:
    """Return a path as a job in `folder` must give it, which is relative to that folder."""
    whole, folder = path.resolve(), folder.resolve()
    # No relative path leads to another drive, and one that starts with ~ would read as a home folder.
    if whole.drive != folder.drive or any(part.startswith("~") for part in whole.parts):
        path = whole
    text = (path if path.is_absolute() else Path(os.path.relpath(whole, folder))).as_posix()
    return _quote(f"./{text}" if text in (*KNOWN_NAMES, "none") or text[0].isdigit() else text)


def _quote(text: str) -> str:
    plain = re.fullmatch(r"[\w.-]*(/[\w.-]+)+", text)
    return text if plain else json.dumps(text, ensure_ascii=False)
