"""A whole run: from a job to a finished folder, starting afresh or from a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnctl.backends.base import Backend
from cnnctl.data import Samples, SplitRow, download, load_data
from cnnctl.job import Job, dump_job
from cnnctl.tasks.scoring import Batch
from cnnctl.training.algorithms import AlgorithmRecord
from cnnctl.training.blueprint import Blueprint, backend_for
from cnnctl.training.checkpoint import Arrays, Checkpoint, Progress, read_checkpoint
from cnnctl.training.course import ending, require_validation
from cnnctl.training.files import write_file, writing
from cnnctl.training.folder import RunFolder, claim
from cnnctl.training.loop import Loop
from cnnctl.training.pretrained import expected_by, match, read_pretrained
from cnnctl.training.resuming import new_record, recorded_choices, require_same_run, resumption_notes
from cnnctl.training.tables import csv_bytes
from cnnctl.training.trainer import Trainer
from cnnctl.training.tuning import settled
from cnnctl.training.watcher import EpochMetrics, Watcher


@dataclass(frozen=True)
class Run:
    """A finished run. It serves as the path of its folder."""

    folder: Path
    ending: str  # why it ended
    best_epoch: int
    history: list[EpochMetrics]
    test: dict[str, Any] | None  # the best checkpoint's scores on data.test

    def __fspath__(self) -> str:
        return str(self.folder)


Reporter = Callable[[Run, Blueprint, Iterable[Batch]], bytes]  # given the best outputs on validation data


def prepare(
    job: Job, watcher: Watcher, backend: Backend | None = None, rank: int = 0
) -> tuple[Blueprint, Arrays]:
    """The blueprint and the weights that the job gives. Every mistake in job or data shows here."""
    backend, pretrained = backend or backend_for(job), read_pretrained(job, watcher)
    download(job.data, watcher.downloaded)
    data = load_data(job.data, expected_by(pretrained), watcher.decoded, job.targets)
    for note in data.notes:
        watcher.note(note)
    if remark := job.schedule.remark(job.train.epochs):
        watcher.note(remark)
    require_validation(job.train, data)
    blueprint = Blueprint(job, data, backend, rank)
    if pretrained is None:
        return blueprint, {}
    matched = match(pretrained, blueprint.step.network, data.signature, job)
    watcher.note(matched.note)
    return blueprint, matched.tensors


def run_job(
    job: Job,
    out: Path | None,
    resume: bool,
    watcher: Watcher,
    reporter: Reporter,
    backend: Backend | None = None,
    trainer_for: Callable[[Blueprint], Trainer] = Trainer,
) -> Run:
    blueprint, weights = prepare(job, watcher, backend)
    blueprint.require_room()
    with claim(out, job.name, resume) as folder:
        checkpoint = _checkpoint_to_resume(folder, blueprint, watcher)
        progress = checkpoint.record.progress if checkpoint else Progress()
        if not ending(progress, job.train):
            recorded = recorded_choices(checkpoint.record, blueprint) if checkpoint else {}
            blueprint = settled(blueprint, recorded, watcher)
            _set_up(folder, blueprint)
            watcher.started(blueprint, folder.path)
            trainer = _trainer(trainer_for(blueprint), checkpoint, weights, watcher)
            del checkpoint, weights  # the device has them now
            progress = Loop(trainer, new_record(blueprint, progress), folder, watcher).run()
            del trainer  # or its pool would still be held while the best checkpoint is read
        if blueprint.data.test and not folder.test.exists():
            _score_test(trainer_for(blueprint), folder)
        test = json.loads(folder.test.read_bytes()) if blueprint.data.test else None
        run = Run(folder.path, str(ending(progress, job.train)), progress.best_epoch, folder.history(), test)
        if not folder.report.exists():
            outputs = _best_outputs(trainer_for(blueprint), folder, blueprint.data.val)
            write_file(folder.report, reporter(run, blueprint, outputs))
        return run


def _checkpoint_to_resume(folder: RunFolder, blueprint: Blueprint, watcher: Watcher) -> Checkpoint | None:
    found = folder.latest_checkpoint(watcher.note)
    if found is None:
        folder.trim_metrics(0)
        return None
    checkpoint, path = found
    require_same_run(checkpoint.record, blueprint, folder.path)
    folder.trim_metrics(checkpoint.record.progress.epoch)
    if path != folder.last:
        # Else the next save would put a damaged file in the place of this good one.
        write_file(folder.last, checkpoint.encode())
    return checkpoint


def _set_up(folder: RunFolder, blueprint: Blueprint) -> None:
    folder.write_job(dump_job(blueprint.job))
    algorithms = AlgorithmRecord.of(blueprint.backend, blueprint.choices)
    write_file(folder.algorithms, (algorithms.model_dump_json(indent=2) + "\n").encode())
    if split := blueprint.data.split:
        write_file(folder.split, csv_bytes(SplitRow._fields, split))
    for outdated in (folder.test, folder.report):
        with writing(outdated):
            outdated.unlink(missing_ok=True)


def _trainer(trainer: Trainer, checkpoint: Checkpoint | None, weights: Arrays, watcher: Watcher) -> Trainer:
    if checkpoint is None:
        trainer.start(weights)
        return trainer
    for note in resumption_notes(checkpoint.record, trainer.blueprint):
        watcher.note(note)
    progress = checkpoint.record.progress
    trainer.restore(checkpoint.tensors, progress.step, progress.loss_sum)
    return trainer


def _best_outputs(trainer: Trainer, folder: RunFolder, samples: Samples | None) -> Iterator[Batch]:
    if samples:
        trainer.start(read_checkpoint(folder.best).weights.tensors)
        yield from trainer.predictor.outputs(samples)


def _score_test(trainer: Trainer, folder: RunFolder) -> None:
    data = trainer.blueprint.data
    scorer = trainer.blueprint.job.scorer(data.signature.outputs)
    scores = scorer.score(_best_outputs(trainer, folder, data.test), len(data.test or ()))
    write_file(folder.test, (json.dumps(scores.to_json(), indent=2) + "\n").encode())
