"""A whole run, from a job to a finished folder. It starts afresh, or from the folder's latest checkpoint."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from cnnctl.data import Data, Samples, SplitRow, audit
from cnnctl.data.split import SplitRecord
from cnnctl.errors import RunError
from cnnctl.job import Job, dump_job
from cnnctl.tasks.scoring import Batch
from cnnctl.training.loop import TrainingLoop
from cnnctl.training.multi_epoch import create_multi_epoch_runner
from cnnctl.training.preparation import prepare
from cnnctl.training.progress import find_stop_reason
from cnnctl.training.resuming import (
    describe_resumption,
    make_record,
    read_recorded_choices,
    recover_checkpoint,
    require_same_job,
)
from cnnctl.training.splits import read_split
from cnnctl.training.step.algorithms import AlgorithmRecord
from cnnctl.training.step.device import keep_recorded_precision
from cnnctl.training.step.planner import StepPlans
from cnnctl.training.step.program import Step
from cnnctl.training.step.trainer import Trainer
from cnnctl.training.storage.checkpoint import Progress, Record, read_checkpoint
from cnnctl.training.storage.files import explain_write_errors, write_file
from cnnctl.training.storage.folder import RunFolder, claim_folder
from cnnctl.training.storage.saver import Saver
from cnnctl.training.storage.tables import encode_csv
from cnnctl.training.strategy import Strategy
from cnnctl.training.summary import JobSummary, summarise_job
from cnnctl.training.watcher import EpochMetrics, Watcher


@dataclass(frozen=True)
class Run:
    """A finished run. It can be used wherever the path of its folder is expected."""

    folder: Path
    ending: str  # This says why the run ended.
    best_epoch: int
    history: list[EpochMetrics] = field(repr=False)
    test: dict[str, Any] | None = field(repr=False)  # These are the best checkpoint's scores on data.test.
    monitor: str = field(repr=False)  # This validation metric picked the best epoch.
    warnings: list[str] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__  # This allows an override such as f"model.weights={run}".


# A reporter renders report.html. Its last argument is the best checkpoint's outputs on the validation data.
Reporter = Callable[[Run, Job, Data, JobSummary, Iterable[Batch]], bytes]


def run_job(
    job: Job, out: Path | None, resume: bool, watcher: Watcher, reporter: Reporter, strategy: Strategy
) -> Run:
    """Train the job, and write its test scores and its report. A job with a mistake leaves no folder."""
    earlier = _read_earlier_run(RunFolder(out), job, resume) if out else None
    backend = strategy.open_backend(job)
    signature, split = None, None
    if earlier:
        record, split = earlier
        signature = record.signature
        job = keep_recorded_precision(job, backend, signature.preprocessing.size, record.platform)
    step, planner, weights = prepare(job, watcher, backend, signature=signature, split=split)
    data = step.data
    if not earlier:
        for warning in audit(data).warnings:
            watcher.note(f"Warning: {warning}")
        planner.require_room(planner.plan())

    with claim_folder(out, job.name, resume) as folder:
        checkpoint = recover_checkpoint(folder, job, data.fingerprint, watcher.note)
        if earlier and not checkpoint:
            raise RunError(f"the checkpoints in {out} vanished while the data was read. Start again.")
        progress = checkpoint.record.progress if checkpoint else Progress()
        is_over = find_stop_reason(progress, job.train) is not None
        if is_over and folder.report.exists() and (folder.test.exists() or not data.test):
            return _read_run(folder, job, data, progress)

        recorded = read_recorded_choices(checkpoint.record, backend) if checkpoint else {}
        plans = strategy.plan(step, planner, recorded, watcher)
        if is_over:
            return conclude_run(folder, step, plans, progress, reporter, strategy)

        summary = summarise_job(step, plans)
        write_setup_files(folder, job, data, plans)
        watcher.started(summary, folder.path)
        trainer = Trainer(step, strategy.create_executor(step, plans))
        if checkpoint:
            kept_algorithms = recorded.items() <= plans.choices.items()
            for note in describe_resumption(checkpoint.record, job, summary, kept_algorithms):
                watcher.note(note)
            trainer.restore(checkpoint.tensors, progress.step, progress.loss_sum)
        else:
            trainer.start(weights)
        del checkpoint, weights  # The device has these values now.

        record = make_record(job, data, summary.platform, plans, progress)
        loop = TrainingLoop(job, data, trainer, record, Saver(folder), watcher)
        progress = loop.run(create_multi_epoch_runner(step, trainer.executor))
        del trainer, loop  # This frees their memory before the best checkpoint is read.
        return conclude_run(folder, step, plans, progress, reporter, strategy)


def _read_earlier_run(folder: RunFolder, job: Job, resume: bool) -> tuple[Record, SplitRecord] | None:
    """Look at the folder before it is locked, so that a refusal does not wait until the data is read."""
    folder.require_free(resume)
    found = folder.read_latest_checkpoint(note=lambda _: None)
    if found is None:
        return None
    checkpoint, path = found
    require_same_job(checkpoint.record, job, folder.path)
    return checkpoint.record, read_split(checkpoint, path)


def write_setup_files(folder: RunFolder, job: Job, data: Data, plans: StepPlans) -> None:
    """Write the job, its algorithms and its split. Remove the results that more training makes outdated."""
    folder.write_job(dump_job(job))
    folder.write_plugins(job.plugins)
    algorithms = AlgorithmRecord.from_choices(plans.backend, plans.choices)
    write_file(folder.algorithms, (algorithms.model_dump_json(indent=2) + "\n").encode())
    if split := data.split:
        write_file(folder.split, encode_csv(SplitRow._fields, split))
    for outdated in (folder.test, folder.report):
        with explain_write_errors(outdated):
            outdated.unlink(missing_ok=True)


def conclude_run(
    folder: RunFolder,
    step: Step,
    plans: StepPlans,
    progress: Progress,
    reporter: Reporter,
    strategy: Strategy,
) -> Run:
    """Write the test scores and the report, if the folder does not have them yet."""
    job, data = step.job, step.data

    def predict_with_best(samples: Samples | None) -> Iterator[Batch]:
        if samples:
            trainer = Trainer(step, strategy.create_executor(step, plans))
            trainer.start(read_checkpoint(folder.best, for_resuming=False).weights.tensors)
            yield from trainer.predict(samples)

    if data.test and not folder.test.exists():
        scorer = job.make_scorer(data.signature.outputs)
        scores = scorer.score(predict_with_best(data.test), len(data.test))
        write_file(folder.test, (json.dumps(scores.to_json(), indent=2) + "\n").encode())
    run = _read_run(folder, job, data, progress)
    if not folder.report.exists():
        page = reporter(run, job, data, summarise_job(step, plans), predict_with_best(data.val))
        write_file(folder.report, page)
    return run


def _read_run(folder: RunFolder, job: Job, data: Data, progress: Progress) -> Run:
    history = folder.read_history()
    best = next((line for line in history if line["epoch"] == progress.best_epoch), {})
    return Run(
        folder=folder.path,
        ending=str(find_stop_reason(progress, job.train)),
        best_epoch=progress.best_epoch,
        history=history,
        test=json.loads(folder.test.read_bytes()) if data.test else None,
        monitor=job.monitor,
        warnings=list(_compare_with_guessing(data, best)),
    )


def _compare_with_guessing(data: Data, best: EpochMetrics) -> Iterator[str]:
    """Say which outputs do no better on the validation data than a constant answer would."""
    tasks = data.signature.outputs
    for name, task in tasks.items():
        prefix = f"val_{name}." if len(tasks) > 1 else "val_"
        scores = {metric: best.get(prefix + metric) for metric in task.metrics}
        if data.val is None or None in scores.values():
            continue
        counts = task.count_classes(data.val.targets[name], data.val.rows)
        if verdict := task.compare_with_guessing(cast("dict[str, float]", scores), counts):
            yield f"{'The model' if len(tasks) == 1 else f'The output {name!r}'} is {verdict}."
