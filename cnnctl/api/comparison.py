"""Compares runs: the settings that differ, their scores, and the spread of the scores over seeds."""

from __future__ import annotations

import itertools
import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnctl.api.arguments import PathLike
from cnnctl.errors import InputError
from cnnctl.training.splits import read_validation_names
from cnnctl.training.storage.checkpoint import Record, read_record
from cnnctl.training.storage.folder import RunFolder, find_checkpoint

MAX_DETAILS = 4  # If lists differ in more places than this, they are only numbered as variants.
MAX_SHOWN_LENGTH = 60  # A longer list or mapping is not shown whole.
CONTENT = "data (content)"
Settings = dict[str, Any]  # The keys are dotted keys of the job.
Column = tuple[str, list[Any]]  # This is a dotted key, with its value in each run.


@dataclass(frozen=True)
class Entry:
    """One run, with the epoch of its checkpoint and the metrics of that epoch."""

    run: str
    settings: Settings  # These are only the settings that differ between the runs.
    epoch: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. `std` is the sample standard deviation."""

    runs: list[str]
    settings: Settings
    mean: dict[str, float]
    std: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    runs: list[Entry]
    groups: list[Group]
    skipped: list[str]  # These runs have not finished an epoch.
    warnings: list[str]  # These name the runs that were validated on different samples.


def compare(runs: PathLike | Iterable[PathLike]) -> Comparison:
    """Compare runs. A run folder is scored at its best epoch, and a checkpoint file at its own epoch."""
    given = [Path(runs)] if isinstance(runs, str | os.PathLike) else [Path(run) for run in runs]
    skipped = [run for run in given if _has_no_scores(RunFolder(run))]
    scored = [run for run in given if run not in skipped]
    if skipped and not scored:
        raise InputError(f"{skipped[0]} has finished no epoch, so it has no scores to compare.")
    paths = [find_checkpoint(run) for run in scored]
    if not paths or len({path.resolve() for path in paths}) < len(paths):
        raise InputError("compare takes one or more runs, each of them once.")

    records = [read_record(path) for path in paths]
    columns, entries = _find_columns(records), []
    for index, (run, path, record) in enumerate(zip(scored, paths, records)):
        settings = {key: values[index] for key, values in columns.items()}
        epoch = record.progress.epoch
        entries.append(Entry(str(run), settings, epoch, _read_scores(path, epoch)))
    warnings = _compare_validation_samples(scored, paths, records)
    return Comparison(entries, _group_by_seed(entries), [str(run) for run in skipped], warnings)


def _compare_validation_samples(runs: list[Path], paths: list[Path], records: list[Record]) -> list[str]:
    """Warn of each run that was validated on other samples than the first run with validation was."""
    if len({record.data_fingerprint for record in records}) == 1:
        return []
    # Each run has a data.val or its samples' names. A run of 0.2.0 has no count of them.
    known: list[tuple[Path, str | frozenset[str], int | None]] = []
    for run, path, record in zip(runs, paths, records):
        source = record.job["data"]["val"]
        samples = source if isinstance(source, str) else read_validation_names(RunFolder(path.parent))
        if samples and samples != "none":
            known.append((run, samples, record.validation_samples))

    warnings = []
    for (first, expected, first_count), (run, samples, count) in itertools.product(known[:1], known[1:]):
        if samples == expected:
            if count and first_count and count != first_count:
                warnings.append(
                    f"{run} was validated on {count:,} samples of data.val and {first} on {first_count:,}, "
                    "so their scores may not compare."
                )
            continue
        if isinstance(samples, str) or isinstance(expected, str):
            warnings.append(f"{run} has another data.val than {first}, so their scores may not compare.")
        else:
            warnings.append(
                f"{run} was validated on other samples than {first}, which can change its scores. They share "
                f"{len(samples & expected):,} of its {len(samples):,}."
            )
    return warnings


def _has_no_scores(folder: RunFolder) -> bool:
    """Tell whether a run has started, but has not finished an epoch."""
    return folder.job.exists() and not folder.best.exists() and not folder.metrics.exists()


def _find_columns(records: list[Record]) -> dict[str, list[Any]]:
    """Return the settings that differ. If none of the data's do, its content is compared too."""
    columns = dict(_find_differences("", [{**record.job, "name": None} for record in records]))
    fingerprints = [record.data_fingerprint for record in records]
    if len(set(fingerprints)) > 1 and not any(key.startswith("data.") for key in columns):
        columns[CONTENT] = _number_variants(fingerprints)
    return columns


def _find_differences(key: str, values: list[Any]) -> Iterator[Column]:
    """Given each run's value of `key`, yield the keys under it whose values differ."""
    if all(value == values[0] for value in values):
        return
    if all(isinstance(value, dict) for value in values):
        for name in dict.fromkeys(itertools.chain(*values)):
            yield from _find_differences(f"{key}.{name}".lstrip("."), [value.get(name) for value in values])
        return
    if not any(isinstance(v, list | dict) and len(json.dumps(v)) > MAX_SHOWN_LENGTH for v in values):
        yield key, values
        return
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        details = list(_find_differences(key, [dict(enumerate(value)) for value in values]))
        if len(details) <= MAX_DETAILS:
            yield from details
            return
    yield key, _number_variants(values)


def _number_variants(values: list[Any]) -> list[Any]:
    """Replace values that are too long to show by "variant 1" and so on. Empty values stay as they are."""
    distinct = [value for i, value in enumerate(values) if value and value not in values[:i]]
    return [f"variant {distinct.index(value) + 1}" if value else value for value in values]


def _read_scores(checkpoint: Path, epoch: int) -> dict[str, float]:
    lines = [line for line in RunFolder(checkpoint.parent).read_history() if line["epoch"] == epoch]
    if not lines:
        raise InputError(f"{checkpoint} has no epoch in a metrics.jsonl beside it. Give a whole run folder.")
    metrics = {key: value for key, value in lines[0].items() if value is not None}
    return {key: value for key, value in metrics.items() if key.startswith(("train_", "val_"))}


def _group_by_seed(entries: list[Entry]) -> list[Group]:
    """A second run with the same seed is left out, because it is no new evidence."""
    alike: dict[str, dict[object, Entry]] = defaultdict(dict)
    for entry in entries:
        alike[json.dumps(_drop_seed(entry.settings))].setdefault(entry.settings.get("seed"), entry)
    return [_summarise_group(list(by_seed.values())) for by_seed in alike.values() if len(by_seed) > 1]


def _summarise_group(members: list[Entry]) -> Group:
    mean, std = {}, {}
    for name in members[0].metrics:
        values = [member.metrics[name] for member in members]
        mean[name], std[name] = statistics.fmean(values), statistics.stdev(values)
    return Group([member.run for member in members], _drop_seed(members[0].settings), mean, std)


def _drop_seed(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key != "seed"}
