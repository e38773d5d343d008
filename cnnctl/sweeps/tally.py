"""Follows a trial's score through its epochs and folds, and prunes the trial if it falls behind."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

from cnnctl.job import Job
from cnnctl.sweeps.results import State, Trial
from cnnctl.sweeps.study import Fold, RunningTrial
from cnnctl.training.watcher import EpochMetrics


class Pruned(Exception):
    """The trial is behind the others."""


class Tally:
    """The score is that of the current run's best epoch. Between two folds, it is the folds' mean."""

    def __init__(self, trial: RunningTrial) -> None:
        self.trial, self.folds = trial, trial.finished_folds
        self.score: float | None = None
        self._loss = 0.0
        self._start_run()

    def follow(self, job: Job, may_prune: bool) -> Callable[[EpochMetrics, bool], None]:
        """Return the function that is to be called after each epoch of this job."""
        key, self.score = f"val_{job.monitor}", None

        def end_epoch(metrics: EpochMetrics, is_best: bool) -> None:
            self._epochs += 1
            if is_best:
                self.score, self._loss = metrics[key], metrics["val_loss"] or 0
            if may_prune:
                self.prune_if_behind(self._epochs, job.train.epochs)

        return end_epoch

    def end_fold(self) -> None:
        assert self.score is not None
        self.folds.append(Fold(self.score, self._loss, self._epochs, time.perf_counter() - self._started))
        self.trial.record_fold(self.folds[-1])
        self._start_run()

    def prune_if_behind(self, done: int, total: int) -> None:
        """Raise Pruned if the score is poor after `done` of `total` epochs or folds."""
        if self.score is not None and self.trial.should_prune(done, total, self.score):
            raise Pruned

    def describe(self, state: State, reason: str | None = None) -> Trial:
        seconds = time.perf_counter() - self._started + sum(fold.seconds for fold in self.folds)
        return Trial(
            self.trial.number,
            self.trial.settings,
            state,
            score=None if reason else self.score,
            loss=None if reason else self._loss,
            fold_scores=[fold.score for fold in self.folds],
            epochs=self._epochs + sum(fold.epochs for fold in self.folds),
            seconds=round(seconds, 3),
            reason=reason,
        )

    def _start_run(self) -> None:
        self._epochs, self._started = 0, time.perf_counter()
        if self.folds:
            self.score = statistics.fmean(fold.score for fold in self.folds)
            self._loss = statistics.fmean(fold.loss for fold in self.folds)
