"""Follows a trial's score through its epochs and folds, and prunes the trial if it falls behind."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

import numpy as np

from cnnctl.job import Job
from cnnctl.sweeps.results import State, Trial
from cnnctl.sweeps.study import Fold, RunningTrial
from cnnctl.training.watcher import EpochMetrics


class Pruned(Exception):
    """The trial is behind the others."""


class Tally:
    """`score` and `loss` are those of the best epoch so far or, with folds, the finished folds' means."""

    def __init__(self, trial: RunningTrial, job: Job, folds: int | None) -> None:
        self.trial, self.folds = trial, trial.finished_folds
        self._job, self._all_folds = job, folds
        self.score: float | None = None
        self._loss: float | None = None
        self._fold_scores: list[float] = []
        self._start_run()

    def end_epoch(self, metrics: EpochMetrics, is_best: bool) -> None:
        score, loss = metrics[f"val_{self._job.monitor}"], metrics["val_loss"]
        assert loss is not None
        self._curve.append((math.nan if score is None else score, loss))
        if not self._all_folds:
            if is_best:
                self.score, self._loss = self._curve[-1]
            self._prune_if_behind(len(self._curve), self._job.train.epochs)

    def end_fold(self) -> None:
        assert self._all_folds
        self.folds.append(Fold(self._curve, time.perf_counter() - self._started))
        self.trial.record_fold(self.folds[-1])
        self._start_run()
        self._prune_if_behind(len(self.folds), self._all_folds)

    def describe(self, state: State, reason: str | None = None) -> Trial:
        seconds = time.perf_counter() - self._started + sum(fold.seconds for fold in self.folds)
        epochs = len(self._curve) + sum(len(fold.curve) for fold in self.folds)
        scores = (None, None, []) if reason else (self.score, self._loss, self._fold_scores)
        trial = self.trial
        return Trial(trial.number, trial.settings, state, *scores, epochs, round(seconds, 3), reason)

    def _prune_if_behind(self, done: int, total: int) -> None:
        if self.score is not None and self.trial.should_prune(done, total, self.score):
            raise Pruned

    def _start_run(self) -> None:
        self._curve: list[tuple[float, float]] = []
        self._started = time.perf_counter()
        if self.folds:
            scores, losses = score_folds(self.folds, self._job)
            self._fold_scores, self.score, self._loss = scores, float(np.mean(scores)), float(np.mean(losses))


def score_folds(folds: Sequence[Fold], job: Job) -> list[list[float]]:
    """Return the folds' scores and their losses, all at one epoch. A fold that ended sooner keeps its last.

    If each fold took its own best epoch, it would also take its own luck, and the mean would be too good. So,
    as in XGBoost's `cv`, the epoch is that with the best mean. A job with no validation data keeps its last
    epoch, and is scored by that.
    """
    epochs = max(len(fold.curve) for fold in folds)
    curves = np.array([np.pad(fold.curve, [(0, epochs - len(fold.curve)), (0, 0)], "edge") for fold in folds])
    means = job.make_scorer().metrics[job.monitor] * curves[:, :, 0].mean(axis=0)
    epoch = -1 if job.data.val == "none" else np.nan_to_num(means, nan=-math.inf).argmax()
    return list(curves[:, epoch].T.tolist())
