"""Turns a job's `data` section, or the data that `evaluate` is given, into stored samples."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnnctl.data.cache.digests import compute_fingerprint
from cnnctl.data.dataset import Data, Origins
from cnnctl.data.prepare.labelled import check_unreadable, prepare_samples
from cnnctl.data.prepare.policies import choose_policies, fix_policies
from cnnctl.data.prepare.statistics import choose_preprocessing
from cnnctl.data.prepare.tables import (
    describe_rows,
    encode_splits,
    fit_encoders,
    require_tables,
    warn_of_unseen,
)
from cnnctl.data.preprocessing import Expected
from cnnctl.data.samples import Downloaded, Progress, Samples
from cnnctl.data.signature import Signature
from cnnctl.data.sources import Columns, Hints, Source
from cnnctl.data.sources.base import are_rows
from cnnctl.data.sources.known import DOWNLOADS, download_missing
from cnnctl.data.sources.mask_files import MaskFolder
from cnnctl.data.spec import DataSpec, locate
from cnnctl.data.split import Side, Split, SplitRecord, TrainedOn, restore_split, split_samples
from cnnctl.data.split.groups import refuse_shared_groups
from cnnctl.data.tables.encoders import Encoders
from cnnctl.errors import DataWarning, InputError
from cnnctl.layers import OUTPUT
from cnnctl.tasks import Task
from cnnctl.tasks.annotations import Labels

Wanted = Mapping[str, tuple[Task, tuple[str, ...]]]  # by output: its task, and its columns if they are named


def download(spec: DataSpec, progress: Downloaded) -> None:
    """Fetch the job's known data sets now, with a progress report. Loading would fetch them without one."""
    for name in DOWNLOADS.keys() & {spec.train, spec.val, spec.test}:
        download_missing(name, progress)


def load_data(
    spec: DataSpec,
    expected: Expected | Signature | None = None,
    progress: Progress | None = None,
    outputs: Wanted | None = None,
    earlier: SplitRecord | TrainedOn | None = None,
) -> Data:
    """Read, decode and split a job's data. It decides the signature, unless a trained model's is `expected`.

    `earlier` is the split that a run has recorded, which is then restored, or else what the first weights
    were trained on, which a new split keeps out of validation.
    """
    outputs = outputs or {OUTPUT: (Task.parse("classification"), spec.label or ())}
    expected = expected or Expected()
    columns = choose_columns(spec, outputs, expected if isinstance(expected, Signature) else None)
    if isinstance(expected, Signature) and expected.preprocessing.is_from_0_2:
        columns = replace(columns, hints=replace(columns.hints, masks_are_images=True))
    inherited = _inherit_encoders(expected.encoders, columns)
    sources = _read_sources(spec, _read_like(columns, inherited))
    first = sources["train"]
    if isinstance(expected, Signature):
        tasks, policies = expected.outputs, fix_policies(expected.inputs)
    else:
        tasks = {name: task.fit_names(first.annotations[name]) for name, (task, _) in outputs.items()}
        policies = choose_policies(spec, expected, first)
    splits = {}
    for name, source in sources.items():
        splits[name], decodings = prepare_samples(source, tasks, policies, progress)
        policies = fix_policies(decodings)
    notes = [
        note for source in sources.values() for note in source.notes if source is first or not source.features
    ]
    notes += check_unreadable(list(splits.values()), spec.unreadable)
    notes += [note for samples in splits.values() for note in _list_target_notes(samples, tasks)]
    whole = splits["train"]
    if isinstance(earlier, SplitRecord):
        split, seen = restore_split(first, whole, spec, tasks, earlier), earlier.trained_on
    else:
        seen = earlier or TrainedOn()
        split = split_samples(sources, splits, spec, tasks, seen)
    splits = _divide_samples(splits, split, spec)
    encoders = {**fit_encoders(first, splits["train"].rows, skipped=inherited), **inherited}
    for source in sources.values():
        require_tables(source, encoders)
    splits = encode_splits(splits, encoders, first.origin)
    train = splits["train"]
    if not isinstance(expected, Signature):
        decodings |= {name: describe_rows(train.inputs[name].shape[3]) for name in encoders}
        expected = Signature(
            inputs=choose_preprocessing(spec, expected, decodings, first.features, encoders, train),
            outputs={name: task.fit_scaling(train.targets[name], train.rows) for name, task in tasks.items()},
        )
    for name, task in expected.outputs.items():
        notes += task.list_training_notes(train.targets[name], train.rows)
    for augmentation in spec.augment:
        augmentation.check(expected)
    return Data(
        train,
        splits.get("val"),
        splits.get("test"),
        expected,
        compute_fingerprint(splits, tasks),
        (*notes, *split.notes),
        Origins(
            replace(whole, inputs=train.inputs),
            split.sides,
            seen,
            split.near_copies,
            split.groups,
            split.other_sides,
        ),
    )


def _list_target_notes(samples: Samples, tasks: Mapping[str, Task]) -> list[str]:
    return [note for name, y in samples.targets.items() for note in tasks[name].kind.list_notes(y)]


def _divide_samples(given: Mapping[str, Samples], split: Split, spec: DataSpec) -> dict[str, Samples]:
    """Give the samples of data.train to their sides. A source that the job names replaces that side."""
    whole, sides = given["train"], split.sides
    parts = {side.name: replace(whole, rows=whole.rows[sides == side]) for side in Side if side in sides}
    if spec.val == "none":
        parts.pop("val", None)
    others = {name: samples for name, samples in given.items() if name != "train"}
    ends = np.cumsum([0, *map(len, others.values())])[1:]
    # If the number of samples has changed since the split was recorded, the fingerprint will show it.
    if split.other_sides is not None and others and len(split.other_sides) == ends[-1]:
        for (name, samples), own in zip(others.items(), np.split(split.other_sides, ends)):
            others[name] = replace(samples, rows=samples.rows[own != Side.unused])
    parts |= others
    # The order of the splits enters the data's fingerprint.
    return {name: parts[name] for name in [*given, "val", "test"] if name in parts}


def load_samples(
    path: str | Path,
    signature: Signature,
    columns: Columns | None = None,
    unreadable: str = "refuse",
    progress: Progress | None = None,
    whole: bool = True,
) -> Samples:
    """Return data as a trained network needs it. A known name stands for its test split.

    Unless the `whole` is wanted, a folder that has its own split stands for its test or validation part.
    """
    from cnnctl.data.layouts import read_source

    columns = _read_like(columns or Columns(), signature.encoders)
    source = read_source(locate(path), columns, held_out=True)
    require_tables(source, signature.encoders)
    samples, _ = prepare_samples(source, signature.outputs, fix_policies(signature.inputs), progress)
    check_unreadable([samples], unreadable)
    for note in _list_target_notes(samples, signature.outputs):
        warnings.warn(note, DataWarning, stacklevel=2)
    if not whole and Path(source.origin).is_dir() and (splits := source.splits):
        is_held_out = np.array(splits)[samples.rows] == ("test" if "test" in splits else "val")
        samples = replace(samples, rows=samples.rows[is_held_out])
    for name, encoders in signature.encoders.items():
        warn_of_unseen(source.tables[name], encoders, source.origin)
    return encode_splits({"all": samples}, signature.encoders, source.origin)["all"]


def choose_columns(spec: DataSpec, outputs: Wanted, trained: Signature | None = None) -> Columns:
    """Return what a job asks of its sources. A trained model asks for the features that it learnt from."""
    learnt = {name: rule.columns for name, rule in trained.inputs.items() if rule.columns} if trained else {}
    labels = {name: own for name, (_, own) in outputs.items()}
    first_task, _ = next(iter(outputs.values()))
    classes = next(iter(trained.outputs.values())).names if trained else ()
    hints = Hints(spec.layout, spec.masks, first_task.type, classes, spec.run_order)
    encoders = {name: rule.encoders for name, rule in trained.inputs.items()} if trained else {}
    inputs = {**spec.input_columns, **learnt}
    return Columns(inputs, labels, spec.group, spec.encoding, hints, spec.categories or (), encoders)


def _inherit_encoders(encoders: Encoders, columns: Columns) -> Encoders:
    """Weights that were trained on a table keep their features, unless the job chooses other columns."""
    inherited = {}
    for name in encoders.keys() & columns.inputs.keys():
        chosen = {title.casefold() for title in columns.inputs[name]}
        if not chosen or chosen == {encoder.name.casefold() for encoder in encoders[name]}:
            inherited[name] = encoders[name]
    return inherited


def _read_like(columns: Columns, encoders: Encoders) -> Columns:
    """Have these inputs read from the columns that their encoders know, and in the same way."""
    titles = {name: tuple(encoder.name for encoder in own) for name, own in encoders.items() if own}
    return replace(columns, inputs={**columns.inputs, **titles}, encoders={**columns.encoders, **encoders})


def _read_sources(spec: DataSpec, columns: Columns) -> dict[str, Source]:
    from cnnctl.data.layouts import read_source

    sources = {"train": read_source(spec.train, columns)}
    same_features = replace(columns, inputs={**columns.inputs, **sources["train"].features})
    tables = sources["train"].tables
    same_features = _read_like(
        same_features, {name: tables[name].encoders if name in tables else () for name in columns.inputs}
    )
    if isinstance(labels := next(iter(sources["train"].annotations.values())), Labels):
        same_features = replace(same_features, hints=replace(columns.hints, classes=labels.names))
    if run_order := sources["train"].settings.get("run_order"):
        same_features = replace(same_features, hints=replace(same_features.hints, run_order=run_order))
    for name, location in (("val", spec.val), ("test", spec.test)):
        if isinstance(location, str | Path) and location != "none":
            sources[name] = read_source(location, same_features, held_out=True)
    _refuse_idle_settings(spec, columns, list(sources.values()))
    if spec.group:
        refuse_shared_groups(list(sources.values()), spec.group)
    return sources


def _refuse_idle_settings(spec: DataSpec, columns: Columns, sources: list[Source]) -> None:
    inputs = [images for source in sources for images in source.inputs.values()]
    has_files, named = any(isinstance(each, list) for each in inputs), any(s.has_columns for s in sources)
    has_mask_files = any(isinstance(each, MaskFolder) for each in sources[0].annotations.values())
    categories = {title.casefold() for title in spec.categories or ()}
    features = {title.casefold() for titles in sources[0].features.values() for title in titles}
    has_images = not all(map(are_rows, inputs))
    for key, idle, use in (
        ("layout", spec.layout and isinstance(spec.train, str), "files and folders"),
        ("run_order", spec.run_order and "run_order" not in sources[0].settings, "masks of run lengths"),
        ("masks", spec.masks and not has_mask_files, "images that are paired with mask files"),
        ("label", any(columns.labels.values()) and not named, "CSV files and arrays of that name"),
        ("features", spec.features and not sources[0].features, "tables"),
        ("categories", not categories <= features, "the input columns of a table"),
        ("inputs", spec.inputs and not named, "CSV files and arrays of those names"),
        ("pages", spec.pages != "refuse" and not has_files, "image files"),
        ("unreadable", spec.unreadable != "refuse" and not has_files, "image files"),
        ("size", spec.size not in (None, (1, 1)) and not has_images, "images"),
        ("channels", spec.channels and not has_images, "images"),
        ("resize", spec.resize != "stretch" and not has_images, "images"),
        ("normalize", spec.percentiles and not has_images, "images, if it is by percentiles"),
    ):
        if idle:
            raise InputError(f"data.{key} applies only to {use}, which {spec.train} is not. Remove it.")
