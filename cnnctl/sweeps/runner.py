"""Trains one trial. It uses the loop of `cnnctl train`, and so gives the same bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cnnctl.data import Data
from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.sweeps.folder import SweepFolder
from cnnctl.sweeps.loaded_steps import LoadedStep, LoadedSteps
from cnnctl.sweeps.results import Trial
from cnnctl.sweeps.space import SearchSpace
from cnnctl.sweeps.study import RunningTrial
from cnnctl.sweeps.tally import Pruned, Tally
from cnnctl.sweeps.trial_data import KEPT_VARIANTS, TrialData
from cnnctl.sweeps.watchers import SweepWatcher
from cnnctl.tasks.scoring import format_metric
from cnnctl.training.loop import Diverged, TrainingLoop
from cnnctl.training.preparation import build_step
from cnnctl.training.resuming import make_record
from cnnctl.training.run import Reporter, Run, conclude_run, run_job, write_setup_files
from cnnctl.training.step.program import Step
from cnnctl.training.step.trainer import Trainer
from cnnctl.training.storage.checkpoint import Arrays, Progress, read_checkpoint
from cnnctl.training.storage.folder import RunFolder
from cnnctl.training.storage.saver import DeferredSaver
from cnnctl.training.strategy import Strategy
from cnnctl.training.summary import summarise_job


class TrialRunner:
    """Its constructor loads the data and traces the reference job, so that their mistakes show at once."""

    def __init__(self, space: SearchSpace, watcher: SweepWatcher) -> None:
        self._space, self._watcher, self._folds = space, watcher, space.spec.folds
        self._steps = LoadedSteps(KEPT_VARIANTS * (self._folds or 1), watcher)
        self.data = TrialData(space, watcher)
        self._trace(space.reference, self.data.reference)

    def run(self, trial: RunningTrial, folder: SweepFolder, is_best: Callable[[Trial], bool]) -> Trial:
        """Train a trial. If it has no folds and is the best so far, write its run."""
        try:
            job = self._space.make_job(trial.settings)
            if problem := self._space.find_problem(job):
                raise InputError(problem)
        except InputError as error:  # Settings that are valid one by one may not be valid together.
            return Trial(trial.number, trial.settings, "failed", None, reason=str(error))
        tally = Tally(trial, job, self._folds)
        try:
            if self._folds:
                self._cross_validate(job, self._folds, folder, tally)
            else:
                loaded, saver = self._train(*self.data.load_holdout(job, folder.split), folder, tally)
        except Pruned:
            return tally.describe("pruned")
        except Diverged as error:
            return tally.describe("diverged", error.cause)
        except InputError as error:
            return tally.describe("failed", str(error))
        except MemoryError:
            return tally.describe("failed", "it ran out of memory.")
        if tally.score is None or not math.isfinite(tally.score):
            return tally.describe("diverged", f"the validation {job.monitor} is not a number.")
        if not self._folds and is_best(tally.describe("complete")):
            folder.remove_runs([trial.number])  # A process that was killed may have begun to write it.
            write_setup_files(saver.folder, loaded.step.job, loaded.step.data, loaded.plans)
            saver.write()
        return tally.describe("complete")

    def conclude(
        self, settings: Mapping[str, Any], run: RunFolder, split_file: Path, reporter: Reporter
    ) -> tuple[Job, Run]:
        """Give the winner's run its test scores and its report. After folds, that run is trained here."""
        job = self._space.make_job(settings)
        if not self._folds:
            job, data = self.data.load_holdout(job, split_file)
            if run.last.exists() and run.best.exists() and not run.report.exists():
                loaded = self._steps.load(self._trace(job, data)[0])
                progress = read_checkpoint(run.last, for_resuming=False).record.progress
                return job, conclude_run(run, loaded.step, loaded.plans, progress, reporter, loaded)
        self._steps.clear()
        if not run.report.exists():
            what = "the best settings" if settings else "the job itself"
            self._watcher.note(f"Training {what} once more, on the job's own split.")
        return job, run_job(job, run.path, True, self._watcher, reporter, Strategy())

    def _cross_validate(self, job: Job, folds: int, folder: SweepFolder, tally: Tally) -> None:
        for fold in range(len(tally.folds), folds):
            self._train(*self.data.load_fold(job, fold), folder, tally)
            tally.end_fold()
            if not self._space.spec.space:
                score = format_metric(job.monitor, tally.score)
                self._watcher.note(f"fold {fold + 1}/{folds}  {job.monitor} {score} so far")

    def _trace(self, job: Job, data: Data) -> tuple[Step, Arrays]:
        backend = self._steps.open_backend(job)
        return build_step(job, data, self.data.read_weights(job), backend, self._watcher)

    def _train(
        self, job: Job, data: Data, folder: SweepFolder, tally: Tally
    ) -> tuple[LoadedStep, DeferredSaver]:
        step, weights = self._trace(job, data)
        loaded = self._steps.load(step)
        summary = summarise_job(loaded.step, loaded.plans)
        self._watcher.started(summary, folder.path)
        trainer = Trainer(loaded.step, loaded.executor)
        trainer.start(weights)
        saver = DeferredSaver(folder.locate_run(tally.trial.number))
        record = make_record(job, data, summary.platform, loaded.plans, Progress())
        with self._watcher.pass_epochs_to(tally.end_epoch):
            loop = TrainingLoop(job, data, trainer, record, saver, self._watcher)
            loop.run(loaded.get_multi_epoch_runner())
        return loaded, saver
