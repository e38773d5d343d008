"""What a checkpoint records of its run, and whether a job may continue that run."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cnnctl.compiler.choices import Choices
from cnnctl.errors import InputError
from cnnctl.job import Job, parse_job
from cnnctl.training.algorithms import AlgorithmRecord
from cnnctl.training.blueprint import Blueprint
from cnnctl.training.checkpoint import Progress, Record
from cnnctl.training.course import learning_rates

# These say where and for how long to train. The data is compared by content, so it may move.
MAY_CHANGE = (
    "device", "threads", "memory", "tune", "parallel", "data.train", "data.val", "data.test",
    "train.epochs", "train.time_limit", "train.checkpoint_every",
)  # fmt: skip


def new_record(blueprint: Blueprint, progress: Progress) -> Record:
    job, data = blueprint.job, blueprint.data
    return Record(
        job=_dumped(job),
        layers=[layer.model_dump(mode="json", by_alias=True) for layer in job.model.resolved_layers],
        signature=data.signature,
        data_fingerprint=data.fingerprint,
        platform=blueprint.platform,
        progress=progress,
        algorithms=AlgorithmRecord.of(blueprint.backend, blueprint.choices).model_dump(),
    )


def recorded_job(record: Record, overrides: Sequence[str] = (), **settings: Any) -> Job:
    """The job with the very layers that were trained, whatever has become of its zoo entry."""
    return parse_job({**record.job, "model": {"layers": record.layers}, **settings}, overrides)


def require_same_run(record: Record, blueprint: Blueprint, path: Path) -> None:
    # Parsing gives the settings of later releases their defaults.
    job, then = blueprint.job, _dumped(parse_job(record.job))
    differences = list(_differences(then, _dumped(job)))
    if not differences and recorded_job(record).model.resolved_layers != job.model.resolved_layers:
        differences.append("the zoo entry has other layers")
    if not differences and record.data_fingerprint != blueprint.data.fingerprint:
        differences.append(
            "the data differs in its images, its labels or its split (data.train, val or test)"
        )
    if differences:
        listed = "; ".join(differences[:10])
        raise InputError(f"cannot resume {path}: {listed}. Undo that, or start afresh with another --out.")


def recorded_choices(record: Record, blueprint: Blueprint) -> Choices:
    return AlgorithmRecord.model_validate(record.algorithms).choices(blueprint.backend)


def resumption_notes(record: Record, blueprint: Blueprint) -> Iterator[str]:
    progress, job, steps = record.progress, blueprint.job, blueprint.batching.steps
    yield f"Resuming in epoch {progress.epoch + 1}, after step {progress.step}."
    if record.platform != blueprint.platform:
        yield f"The run was on {record.platform}, so its bits may differ from an unbroken run's."
    elif recorded_choices(record, blueprint) not in ({}, blueprint.choices):
        yield "Some of the run's algorithms are ruled out now, so its bits may differ from an unbroken run's."
    before = parse_job(record.job)
    if before.parallel.arithmetic != job.parallel.arithmetic:
        yield "The run had other workers, so its bits may differ from an unbroken run's."
    if before.train.epochs != job.train.epochs:
        places = (progress.epoch * steps + progress.batch, job.train.epochs * steps - 1)
        now, last = (learning_rates(job, steps, place, 1)[0] for place in places)
        was = learning_rates(before, steps, max(places[0] - 1, 0), 1)[0]
        yield (
            f"The schedule now spans {job.train.epochs} epochs, not {before.train.epochs}: "
            f"the learning rate moves from {was:.3g} to {now:.3g}, and ends at {last:.3g}."
        )


def _dumped(job: Job) -> dict[str, Any]:
    return job.model_dump(mode="json", by_alias=True)


def _differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if key in MAY_CHANGE or old == new:
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    else:
        yield f"{key} was {json.dumps(old):.80} and is now {json.dumps(new):.80}"
