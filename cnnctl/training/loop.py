"""The training loop.

The device runs a fraction of a second's steps at a time. In between, the loop reports its progress, saves a
checkpoint if one is due, and stops if a signal has asked it to.
"""

from __future__ import annotations

import functools
import math
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnctl.data import Data
from cnnctl.errors import RunError
from cnnctl.job import Job
from cnnctl.tasks.scoring import Batch
from cnnctl.training.multi_epoch import MultiEpochRunner
from cnnctl.training.progress import (
    compute_learning_rates,
    count_seconds_left,
    find_stop_reason,
    finish_epoch,
    shuffle_epochs,
)
from cnnctl.training.signals import Interrupted, on_stop_signal
from cnnctl.training.step.timing import choose_steps_per_round
from cnnctl.training.step.trainer import Snapshot, Trainer
from cnnctl.training.storage.checkpoint import Checkpoint, Progress, Record
from cnnctl.training.storage.saver import LazyCheckpoint, Saver
from cnnctl.training.watcher import EpochMetrics, Status, Watcher


class Diverged(RunError):
    """The loss or the weights have become NaN or infinite."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"{self.cause} No checkpoint was replaced. Start again with a lower optimizer.lr, a "
            "schedule.warmup or a train.clip_norm."
        )


class EpochResult(NamedTuple):
    """An epoch that has been trained and validated."""

    scores: Mapping[str, float]
    rate: float  # This is the learning rate of its last step.
    training_seconds: float
    snapshot: Callable[[], Snapshot]


class FinishedEpoch(NamedTuple):
    """An epoch that has been added to the run's progress, and is ready to be saved."""

    metrics: EpochMetrics
    progress: Progress
    snapshot: Callable[[], Snapshot]

    @property
    def is_best(self) -> bool:
        return self.progress.best_epoch == self.progress.epoch


class TrainingLoop:
    """Trains from the progress in `record`. The trainer must already hold the state of that moment."""

    def __init__(
        self, job: Job, data: Data, trainer: Trainer, record: Record, saver: Saver, watcher: Watcher
    ) -> None:
        self._job, self._data, self._trainer = job, data, trainer
        self._record, self._progress = record, record.progress.model_copy()
        self._saver, self._watcher = saver, watcher
        self._copier = ThreadPoolExecutor(1, "snapshot")
        self._batching = trainer.feed.batching
        self._scorer = job.make_scorer(record.signature.outputs)
        self._monitor = job.monitor
        self._direction = self._scorer.metrics[self._monitor]
        # Every line of metrics has all these keys. Scripts may count on val_accuracy, whatever the task.
        self._empty_scores = dict.fromkeys(f"val_{name}" for name in (*self._scorer.metrics, "accuracy"))
        self._signal: signal.Signals | None = None
        self._saved_at = self._clock = time.perf_counter()
        self._step_seconds = math.inf
        self._validation_seconds, self._has_validated = 0.0, False
        self._caching_seconds = 0.0  # This part of the epoch ran the frozen layers, which later epochs skip.

    def run(self, runner: MultiEpochRunner | None) -> Progress:
        """Train until the run is over. A tiny job has a `runner`, which takes many epochs in one call."""
        with on_stop_signal(self._request_stop), self._saver, self._copier:
            self._trainer.cache_features(self._data.train.rows, self._report_features)
            while not find_stop_reason(self._progress, self._job.train):
                if runner and self._progress.batch == 0:
                    self._finish_epochs(self._run_many_epochs(runner))
                else:
                    self._finish_epochs([self._run_epoch()])
        self._stop_if_requested()  # Otherwise a script that loops over jobs would go on to the next one.
        return self._progress

    def _report_features(self, done: int, total: int) -> None:
        self._watcher.cached(done, total)
        self._caching_seconds = time.perf_counter() - self._clock
        self._save_or_stop_if_due()

    def _run_epoch(self) -> EpochResult:
        self._train_epoch()
        training_seconds = self._progress.epoch_seconds
        copying = self._start_snapshot()  # Validation changes no state, so the two can overlap.
        (scores,) = self._score(self._predict_validation(copying), passes=1)
        seconds = self._add_elapsed_time()
        if self._has_validated:  # The first validation also compiles, and runs any frozen layers.
            self._validation_seconds = seconds
        self._has_validated, self._caching_seconds = True, 0.0
        self._trainer.loss_sum = 0
        snapshot = copying.result()
        return EpochResult(scores, self._compute_latest_rate(), training_seconds, lambda: snapshot)

    def _train_epoch(self) -> None:
        """Take the epoch's remaining steps. The time limit can end it early, after at least one step."""
        progress = self._progress
        (order,) = shuffle_epochs(self._job, self._data, progress.epoch, 1)
        while progress.batch < self._batching.steps:
            if progress.batch and count_seconds_left(progress, self._job.train) <= 0:
                break
            self._save_or_stop_if_due()
            self._take_steps(order)
            self._watcher.stepped(self._make_status())

    def _take_steps(self, order: NDArray[np.int32]) -> None:
        """Run one round of steps, which ends in time for the next checkpoint and for the time limit."""
        progress, size, train = self._progress, self._batching.size, self._job.train
        within = min(train.checkpoint_every, count_seconds_left(progress, train))
        affordable = choose_steps_per_round(self._trainer, self._step_seconds, within)
        count = min(affordable, self._batching.steps - progress.batch)
        rates = self._compute_rates(progress.batch, count)
        started = time.perf_counter()
        self._trainer.run(order[progress.batch * size : (progress.batch + count) * size], rates)
        if step := self._trainer.diverged:
            raise _make_divergence_error("the loss", step, rates[step - progress.step - 1])
        self._step_seconds = (time.perf_counter() - started) / count
        progress.batch += count
        progress.step += count
        progress.loss_sum = self._trainer.loss_sum
        self._add_elapsed_time()

    def _run_many_epochs(self, runner: MultiEpochRunner) -> Iterator[EpochResult]:
        """Run a tiny job's epochs in one call. The progress moves to each epoch's end as it is yielded."""
        self._save_or_stop_if_due()
        epochs, steps = runner.run(self._progress.epoch), self._batching.steps
        with np.errstate(all="ignore"):
            scores = self._score([epochs.outputs], runner.epochs)
        seconds = self._add_elapsed_time() / runner.epochs
        results = zip(scores, epochs.rates.tolist(), epochs.loss_sums.tolist(), epochs.finite.tolist())
        for index, (own_scores, rate, loss_sum, is_finite) in enumerate(results):
            step = self._progress.step + steps
            if not is_finite:
                raise _make_divergence_error("the loss or the weights", step, rate)
            changes = {"batch": steps, "step": step, "loss_sum": loss_sum, "epoch_seconds": seconds}
            self._progress = self._progress.model_copy(update=changes)
            yield EpochResult(own_scores, rate, seconds, functools.partial(epochs.snapshot, index))

    def _predict_validation(self, snapshot: Future[Snapshot]) -> Iterator[Batch]:
        assert self._data.val is not None
        for outputs in self._trainer.predict(self._data.val):
            self._save_or_stop_if_due(snapshot)
            yield outputs

    def _score(self, batches: Iterable[Batch], passes: int) -> list[dict[str, float]]:
        """Return the validation metrics of each pass over the data, under their keys in metrics.jsonl."""
        if self._data.val is None:
            return [{}] * passes
        columns = self._scorer.measure(batches, passes)
        keys = [f"val_{name}" for name in columns]
        rows = zip(*(column.tolist() for column in columns.values()))
        return [dict(zip(keys, row)) for row in rows]

    def _finish_epochs(self, results: Iterable[EpochResult]) -> None:
        """Record and save epochs until the run is over. If one has diverged, those before it are saved."""
        finished: list[FinishedEpoch] = []
        try:
            for result in results:
                finished.append(self._record_epoch(result))
                if find_stop_reason(self._progress, self._job.train):
                    break
        finally:
            if finished:
                self._save_epochs(finished)

    def _record_epoch(self, result: EpochResult) -> FinishedEpoch:
        """Make the epoch's line of metrics, and move the progress to the start of the next epoch."""
        progress, seen = self._progress, self._samples_seen
        if not math.isfinite(result.scores.get("val_loss", 0)):
            raise _make_divergence_error("the validation loss", progress.step, result.rate)
        metrics: EpochMetrics = {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            "lr": result.rate,
            "train_loss": progress.loss_sum / seen,
            **self._empty_scores,
            **result.scores,
            "seconds": round(progress.epoch_seconds, 6),
            "images_per_second": round(seen / result.training_seconds, 2),
        }
        score = result.scores.get(f"val_{self._monitor}", 0) * self._direction
        self._progress = finish_epoch(progress, score)
        return FinishedEpoch(metrics, self._progress, result.snapshot)

    def _save_epochs(self, epochs: Sequence[FinishedEpoch]) -> None:
        """Save the metrics of all these epochs, and the checkpoints of the last one and of a new best one."""
        last = self._make_checkpoint(epochs[-1].snapshot(), epochs[-1].progress)
        best = None
        if epochs[-1].is_best:
            best = last
        elif winners := [epoch for epoch in epochs if epoch.is_best]:
            best = self._make_checkpoint(winners[-1].snapshot(), winners[-1].progress)
        self._saver.save(last, [epoch.metrics for epoch in epochs], best)
        self._saved_at = time.perf_counter()
        for epoch in epochs:
            self._watcher.epoch_ended(epoch.metrics, epoch.is_best)

    def _save_or_stop_if_due(self, snapshot: Future[Snapshot] | None = None) -> None:
        """This runs between rounds of steps, and between the batches of validation."""
        self._saver.raise_failure()
        if self._signal or time.perf_counter() - self._saved_at >= self._job.train.checkpoint_every:
            snapshot = snapshot or self._start_snapshot()
            self._saver.save(self._make_checkpoint(snapshot.result(), self._progress))
            self._saved_at = time.perf_counter()
        self._stop_if_requested()

    def _request_stop(self, cause: signal.Signals) -> None:
        self._signal = cause

    def _stop_if_requested(self) -> None:
        if self._signal:
            raise Interrupted(self._signal, self._saver.folder.path)

    def _start_snapshot(self) -> Future[Snapshot]:
        """Copy the state and check it, on another thread. Wait for the result before the next step."""
        self._saver.make_room(self._trainer.state.nbytes)
        take, step, rate = self._trainer.snapshot_later(), self._progress.step, self._compute_latest_rate()

        def take_and_check() -> Snapshot:
            snapshot = take()
            if not snapshot.is_finite():
                raise _make_divergence_error("the weights or their history", step, rate)
            return snapshot

        return self._copier.submit(take_and_check)

    def _make_checkpoint(self, snapshot: Snapshot, progress: Progress) -> LazyCheckpoint:
        """A parameter's version is the number of updates that it has had."""
        parameters = self._trainer.state.parameters
        versions = {parameter.name: progress.step if parameter.lr_mult else 0 for parameter in parameters}
        record = self._record.model_copy(
            update={"progress": progress.model_copy(), "parameter_versions": versions}
        )
        return lambda: Checkpoint(record, snapshot.tensors(), self._data.split_record)

    def _make_status(self) -> Status:
        progress, train, steps = self._progress, self._job.train, self._batching.steps
        epochs_left = train.epochs - progress.epoch
        step_seconds = (progress.epoch_seconds - self._caching_seconds) / progress.batch
        left = (epochs_left * steps - progress.batch) * step_seconds + epochs_left * self._validation_seconds
        return Status(
            epoch=progress.epoch + 1,
            epochs=train.epochs,
            batch=progress.batch,
            batches=steps,
            loss=progress.loss_sum / self._samples_seen,
            images_per_second=self._samples_seen / progress.epoch_seconds,
            seconds_left=max(0, min(left, count_seconds_left(progress, train))),
        )

    @property
    def _samples_seen(self) -> int:
        """The number of samples that this epoch has trained on so far."""
        return min(self._progress.batch * self._batching.size, self._batching.samples)

    def _compute_latest_rate(self) -> float:
        """Return the learning rate of this epoch's latest step or, before any step, of its first one."""
        return float(self._compute_rates(max(self._progress.batch - 1, 0), 1)[0])

    def _compute_rates(self, batch: int, count: int) -> NDArray[np.float64]:
        steps = self._batching.steps
        return compute_learning_rates(self._job, steps, self._progress.epoch * steps + batch, count)

    def _add_elapsed_time(self) -> float:
        """Add the time since the previous call to this epoch's time, and return it."""
        before, self._clock = self._clock, time.perf_counter()
        self._progress.epoch_seconds += self._clock - before
        return self._clock - before


def _make_divergence_error(what: str, step: int, rate: float) -> Diverged:
    return Diverged(f"{what} became NaN or infinite at step {step}, with learning rate {rate:.3g}.")
