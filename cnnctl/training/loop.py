"""The training loop. It hands the device a fraction of a second's steps at a time, and looks up between."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from cnnctl.errors import RunError
from cnnctl.training.checkpoint import Checkpoint, Progress, Record
from cnnctl.training.course import after_epoch, ending, epoch_order, learning_rates, seconds_allowed
from cnnctl.training.folder import RunFolder
from cnnctl.training.saver import Saver
from cnnctl.training.signals import Interrupted, on_stop_signal
from cnnctl.training.tasks import Outputs, Scores, task_for
from cnnctl.training.timing import steps_per_round
from cnnctl.training.trainer import Trainer
from cnnctl.training.watcher import EpochMetrics, Status, Watcher


class Loop:
    """Continues from `record`, whose state the trainer must hold."""

    def __init__(self, trainer: Trainer, record: Record, folder: RunFolder, watcher: Watcher) -> None:
        self._progress = record.progress.model_copy()
        self._trainer, self._task, self._record = trainer, task_for(record.classes), record
        self._folder, self._watcher, self._saver = folder, watcher, Saver(folder)
        blueprint = trainer.blueprint
        self._job, self._data, self._batching = blueprint.job, blueprint.data, blueprint.batching
        self._signal: signal.Signals | None = None
        self._saved_at = self._clock = time.perf_counter()
        self._step_seconds = math.inf
        self._validation_seconds = 0.0

    def run(self) -> Progress:
        with on_stop_signal(self._request_stop), self._saver:
            while not ending(self._progress, self._job.train):
                self._train_epoch()
                self._end_epoch()
        return self._progress

    def _train_epoch(self) -> None:
        """The time limit cuts an epoch short, but leaves it at least a step."""
        progress = self._progress
        order = epoch_order(self._data.train.rows, self._job.seed, progress.epoch)
        while progress.batch < self._batching.steps:
            if progress.batch and seconds_allowed(progress, self._job.train) <= 0:
                break
            self._look_up()
            self._take_steps(order)
            self._watcher.stepped(self._status())

    def _take_steps(self, order: NDArray[np.int32]) -> None:
        progress, size, train = self._progress, self._batching.size, self._job.train
        within = min(train.checkpoint_every, seconds_allowed(progress, train))
        affordable = steps_per_round(self._trainer, self._step_seconds, within)
        count = min(affordable, self._batching.steps - progress.batch)
        rates = self._rates(progress.batch, count)
        started = time.perf_counter()
        self._trainer.run(order[progress.batch * size : (progress.batch + count) * size], rates)
        if step := self._trainer.diverged:
            raise self._divergence("the loss", step, rates[step - progress.step - 1])
        self._step_seconds = (time.perf_counter() - started) / count
        progress.batch += count
        progress.step += count
        progress.loss_sum = self._trainer.loss_sum
        self._count_time()

    def _look_up(self) -> None:
        """Between steps, and between validation's batches."""
        self._saver.raise_failure()
        if self._signal or time.perf_counter() - self._saved_at >= self._job.train.checkpoint_every:
            self._save(self._rate)
        if self._signal:
            raise Interrupted(self._signal, self._folder.path)

    def _end_epoch(self) -> None:
        training_seconds, rate = self._progress.epoch_seconds, self._rate
        scores = self._task.score(self._validation()) if self._data.val else None
        if scores and not math.isfinite(scores.metrics["loss"]):
            raise self._divergence("the validation loss", self._progress.step, rate)
        self._validation_seconds = self._count_time()
        metrics = self._metrics(scores, training_seconds)
        self._progress = after_epoch(self._progress, scores, self._job.train, self._task)
        self._trainer.loss_sum = 0
        best = self._progress.best_epoch == self._progress.epoch
        self._save(rate, metrics, best)
        self._watcher.epoch_ended(metrics, best)

    def _validation(self) -> Iterator[Outputs]:
        assert self._data.val is not None
        for outputs in self._trainer.predictor.outputs(self._data.val):
            self._look_up()
            yield outputs

    def _save(self, rate: float, metrics: EpochMetrics | None = None, best: bool = False) -> None:
        snapshot = self._trainer.snapshot()
        if not snapshot.is_finite():
            raise self._divergence("the weights or their history", self._progress.step, rate)
        record = self._record.model_copy(update={"progress": self._progress.model_copy()})
        self._saver.save(lambda: Checkpoint(record, snapshot.tensors()), metrics, best)
        self._saved_at = time.perf_counter()

    def _metrics(self, scores: Scores | None, training_seconds: float) -> EpochMetrics:
        progress = self._progress
        return {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            "lr": self._rate,
            "train_loss": progress.loss_sum / self._samples_seen,
            **{f"val_{name}": scores.metrics[name] if scores else None for name in self._task.metrics},
            "seconds": round(progress.epoch_seconds, 6),
            "images_per_second": round(self._samples_seen / training_seconds, 2),
        }

    def _status(self) -> Status:
        progress, train, steps = self._progress, self._job.train, self._batching.steps
        epochs_left = train.epochs - progress.epoch
        step_seconds = progress.epoch_seconds / progress.batch
        left = (epochs_left * steps - progress.batch) * step_seconds + epochs_left * self._validation_seconds
        return Status(
            *(progress.epoch + 1, train.epochs, progress.batch, steps),
            loss=progress.loss_sum / self._samples_seen,
            images_per_second=self._samples_seen / progress.epoch_seconds,
            seconds_left=max(0, min(left, seconds_allowed(progress, train))),
        )

    @property
    def _samples_seen(self) -> int:
        return min(self._progress.batch * self._batching.size, self._batching.samples)

    @property
    def _rate(self) -> float:
        """Of the epoch's latest step, or of its first."""
        return float(self._rates(max(self._progress.batch - 1, 0), 1)[0])

    def _rates(self, batch: int, count: int) -> NDArray[np.float64]:
        steps = self._batching.steps
        return learning_rates(self._job, steps, self._progress.epoch * steps + batch, count)

    def _count_time(self) -> float:
        before, self._clock = self._clock, time.perf_counter()
        self._progress.epoch_seconds += self._clock - before
        return self._clock - before

    def _request_stop(self, cause: signal.Signals) -> None:
        self._signal = cause

    def _divergence(self, what: str, step: int, rate: float) -> RunError:
        return RunError(
            f"{what} became NaN or infinite at step {step}, with learning rate {rate:.3g}. No checkpoint was "
            "replaced. Start again with a lower optimizer.lr, a schedule.warmup or a train.clip_norm."
        )
