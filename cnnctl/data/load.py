"""From a job's `data` section, or the data that evaluate is given, to stored samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from cnnctl.data.conform import Fixed, conform, skipped, training_policy
from cnnctl.data.digests import fingerprint
from cnnctl.data.preprocessing import Decoding, Expected, Preprocessing
from cnnctl.data.samples import Array, Data, Downloaded, Progress, Samples
from cnnctl.data.sources import Columns, Source, read_source
from cnnctl.data.sources.known import DOWNLOADS, download_missing
from cnnctl.data.spec import DataSpec, Normalize, locate
from cnnctl.data.split import groups_of, held_out, linked
from cnnctl.data.statistics import channel_statistics
from cnnctl.errors import InputError


def download(spec: DataSpec, progress: Downloaded) -> None:
    """Fetch the known data sets now, which loading would do in silence."""
    for name in DOWNLOADS.keys() & {spec.train, spec.val, spec.test}:
        download_missing(name, progress)


def load_data(spec: DataSpec, expected: Expected | None = None, progress: Progress | None = None) -> Data:
    """The training data decides the classes and the preprocessing. The other splits conform to it."""
    expected, sources = expected or Expected(), _sources(spec)
    first = sources["train"]
    classes = first.labels.names
    labels = {name: source.labels.among(classes, source.origin) for name, source in sources.items()}
    splits, policy = {}, training_policy(spec, expected, first)
    for name, source in sources.items():
        splits[name], decoding = conform(source, labels[name], policy, progress)
        policy = Fixed(decoding)
    notes = [note for source in sources.values() for note in source.notes]
    notes += skipped(list(splits.values()), spec.unreadable)
    if isinstance(spec.val, float):
        splits["train"], splits["val"] = _split(first, splits["train"], spec, spec.val, notes)
        notes += _unvalidated(splits["val"], classes)
    preprocessing = _preprocessing(spec, expected, decoding, splits["train"])
    for augmentation in spec.augment:
        augmentation.check(preprocessing)
    train, val, test = splits["train"], splits.get("val"), splits.get("test")
    return Data(train, val, test, classes, preprocessing, fingerprint(splits, classes), tuple(notes))


def load_samples(
    path: str | Path,
    classes: Sequence[str],
    preprocessing: Preprocessing,
    *,
    label: str | None = None,
    unreadable: Literal["refuse", "skip"] = "refuse",
    progress: Progress | None = None,
) -> Samples:
    """Labelled data as a trained network needs it. A known name stands for its test split."""
    source = read_source(locate(path), Columns(label), held_out=True)
    y = source.labels.among(classes, source.origin)
    decoding = Decoding(**preprocessing.model_dump(exclude={"mean", "std"}))
    samples, _ = conform(source, y, Fixed(decoding), progress)
    skipped([samples], unreadable)
    return samples


def _sources(spec: DataSpec) -> dict[str, Source]:
    columns = Columns(spec.label, spec.group)
    sources = {"train": read_source(spec.train, columns)}
    for name, location in (("val", spec.val), ("test", spec.test)):
        if isinstance(location, str | Path) and location != "none":
            sources[name] = read_source(location, columns, held_out=True)
    _refuse_idle_settings(spec, list(sources.values()))
    if spec.group:
        _refuse_shared_groups(list(sources.values()), spec.group)
    return sources


def _refuse_idle_settings(spec: DataSpec, sources: list[Source]) -> None:
    has_files = any(isinstance(source.images, list) for source in sources)
    for key, idle, use in (
        ("label", spec.label and not any(source.has_columns for source in sources), "CSV files"),
        ("pages", spec.pages != "refuse" and not has_files, "image files"),
        ("unreadable", spec.unreadable != "refuse" and not has_files, "image files"),
        ("group", spec.group and spec.val == "none" and not spec.test, "data with more than one split"),
    ):
        if idle:
            raise InputError(f"data.{key} applies only to {use}, which {spec.train} is not. Remove it.")


def _refuse_shared_groups(sources: list[Source], group: str) -> None:
    owners: dict[str, Source] = {}
    for source in sources:
        for name in dict.fromkeys(groups_of(source, group)):
            if owners.setdefault(name, source) is not source:
                raise InputError(
                    f"data.group: {name!r} is in both {owners[name].origin} and {source.origin}. Move its "
                    "samples to one side, or put all data under train and make val a fraction."
                )


def _split(
    source: Source, samples: Samples, spec: DataSpec, fraction: float, notes: list[str]
) -> tuple[Samples, Samples]:
    """Copies of one image stay together too, unless there is then too little else to validate on."""
    rows, y = samples.rows, samples.y[samples.rows]
    groups = np.array(groups_of(source, spec.group))[rows] if spec.group else rows
    chosen = held_out(y, linked(groups, samples.digests[rows]), fraction, spec.split_seed)
    if len(np.unique(y[chosen])) < len(np.unique(y)):
        regardless = held_out(y, linked(groups), fraction, spec.split_seed)
        if len(np.unique(y[regardless])) > len(np.unique(y[chosen])):
            chosen = regardless
            notes.append("Some classes consist of copies of one sample, so copies both train and validate.")
    if not chosen.any():
        raise InputError(
            f"{source.origin}: too few {'groups' if spec.group else 'samples'} to hold any out and "
            "still train on every class. Add data, or set data.val to none."
        )
    return replace(samples, rows=rows[~chosen]), replace(samples, rows=rows[chosen])


def _unvalidated(val: Samples, classes: Sequence[str]) -> list[str]:
    absent = [classes[label] for label in np.setdiff1d(val.y, val.y[val.rows])]
    return [f"{len(absent)} class(es) are too small to validate, such as {absent[0]!r}."] if absent else []


def _preprocessing(spec: DataSpec, expected: Expected, decoding: Decoding, train: Samples) -> Preprocessing:
    mean: Sequence[float] | Array
    std: Sequence[float] | Array
    if isinstance(spec.normalize, Normalize):
        mean, std = spec.normalize.mean, spec.normalize.std
    elif spec.normalize == "none":
        mean, std = [0], [1]
    elif expected.mean and expected.std and len(expected.mean) == decoding.channels:
        mean, std = expected.mean, expected.std
    else:
        mean, std = channel_statistics(train, decoding.scale)
    if not {len(mean), len(std)} <= {1, decoding.channels}:
        raise InputError(
            f"data.normalize has {len(mean)} mean(s) and {len(std)} std(s) for images with "
            f"{decoding.channels} channel(s). Give one for each channel, or one for all."
        )
    mean, std = (np.broadcast_to(values, decoding.channels).tolist() for values in (mean, std))
    return Preprocessing(**decoding.model_dump(), mean=tuple(mean), std=tuple(std))
