"""The training loop. It hands the device a fraction of a second's steps at a time, and looks up between."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cnnctl.errors import RunError
from cnnctl.tasks.scoring import Batch
from cnnctl.training.checkpoint import Checkpoint, Progress, Record
from cnnctl.training.course import after_epoch, ending, epoch_orders, learning_rates, seconds_allowed
from cnnctl.training.folder import RunFolder
from cnnctl.training.saver import Deferred, Saver
from cnnctl.training.signals import Interrupted, on_stop_signal
from cnnctl.training.sprint import Laps, Sprint, epochs_per_call
from cnnctl.training.timing import steps_per_round
from cnnctl.training.trainer import Snapshot, Trainer
from cnnctl.training.watcher import EpochMetrics, Status, Watcher


class Loop:
    """Continues from `record`, whose state the trainer must hold."""

    def __init__(self, trainer: Trainer, record: Record, folder: RunFolder, watcher: Watcher) -> None:
        self._progress = record.progress.model_copy()
        self._trainer, self._record = trainer, record
        self._folder, self._watcher, self._saver = folder, watcher, Saver(folder)
        blueprint = trainer.blueprint
        self._job, self._data, self._batching = blueprint.job, blueprint.data, blueprint.batching
        self._scorer = self._job.scorer(record.signature.outputs)
        self._monitor = self._scorer.monitor if self._job.train.monitor == "auto" else self._job.train.monitor
        self._direction = self._scorer.metrics[self._monitor]
        # Scripts may count on val_accuracy, whatever the task.
        self._unscored = dict.fromkeys(f"val_{name}" for name in (*self._scorer.metrics, "accuracy"))
        self._signal: signal.Signals | None = None
        self._saved_at = self._clock = time.perf_counter()
        self._step_seconds = math.inf
        self._validation_seconds = 0.0

    def run(self) -> Progress:
        with on_stop_signal(self._request_stop), self._saver:
            epochs = epochs_per_call(self._trainer.blueprint)
            sprint = Sprint(self._trainer, epochs) if epochs else None
            while not ending(self._progress, self._job.train):
                if sprint and not self._progress.batch:
                    self._look_up()
                    self._end_laps(sprint.run(self._progress.epoch))
                else:
                    self._train_epoch()
                    self._end_epoch()
        return self._progress

    def _train_epoch(self) -> None:
        """The time limit cuts an epoch short, but leaves it at least a step."""
        progress = self._progress
        (order,) = epoch_orders(self._job, self._data, progress.epoch, 1)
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
        (scores,) = self._measured(self._validation(), passes=1)
        if not math.isfinite(scores.get("val_loss", 0)):
            raise self._divergence("the validation loss", self._progress.step, rate)
        self._validation_seconds = self._count_time()
        metrics, best = self._finish_epoch(scores, rate, training_seconds)
        self._trainer.loss_sum = 0
        self._save(rate, [metrics], best)
        self._watcher.epoch_ended(metrics, best)

    def _end_laps(self, laps: Laps) -> None:
        """As `_end_epoch` for each, up to the run's end. They share their time evenly."""
        steps, count = self._batching.steps, len(laps.rates)
        with np.errstate(all="ignore"):
            scores = self._measured([laps.outputs], count)
        seconds, self._progress.epoch_seconds = self._count_time() / count, 0
        ended: list[tuple[EpochMetrics, bool]] = []
        best, failure = None, None
        for lap, (own, rate, loss, finite) in enumerate(
            zip(scores, *(a.tolist() for a in (laps.rates, laps.loss_sums, laps.finite)))
        ):
            if not (finite and math.isfinite(own.get("val_loss", 0))):
                failure = self._divergence("the loss or the weights", self._progress.step + steps, rate)
                break
            stepped = {
                "batch": steps,
                "step": self._progress.step + steps,
                "loss_sum": loss,
                "epoch_seconds": seconds,
            }
            self._progress = self._progress.model_copy(update=stepped)
            ended.append(self._finish_epoch(own, rate, seconds))
            best = (lap, self._progress) if ended[-1][1] else best
            if ending(self._progress, self._job.train):
                break
        if ended:
            last = self._checkpoint(laps.snapshot(len(ended) - 1), self._progress)
            self._saver.save(
                last,
                [metrics for metrics, _ in ended],
                best and self._checkpoint(laps.snapshot(best[0]), best[1]),
            )
            self._saved_at = time.perf_counter()
        for metrics, is_best in ended:
            self._watcher.epoch_ended(metrics, is_best)
        if failure:
            raise failure

    def _validation(self) -> Iterator[Batch]:
        assert self._data.val is not None
        for outputs in self._trainer.predictor.outputs(self._data.val):
            self._look_up()
            yield outputs

    def _measured(self, batches: Iterable[Batch], passes: int) -> list[dict[str, float]]:
        """The validation metrics of each pass over the data, under their keys in metrics.jsonl."""
        if self._data.val is None:
            return [{}] * passes
        columns = self._scorer.measure(self._scorer.evidence(batches, passes))
        keys = [f"val_{name}" for name in columns]
        return [dict(zip(keys, row)) for row in zip(*(column.tolist() for column in columns.values()))]

    def _finish_epoch(
        self, scores: Mapping[str, float], rate: float, training_seconds: float
    ) -> tuple[EpochMetrics, bool]:
        """Its line of metrics, and whether it is the best so far."""
        progress, seen = self._progress, self._samples_seen
        metrics: EpochMetrics = {
            "epoch": progress.epoch + 1,
            "step": progress.step,
            "lr": rate,
            "train_loss": progress.loss_sum / seen,
            **self._unscored,
            **scores,
            "seconds": round(progress.epoch_seconds, 6),
            "images_per_second": round(seen / training_seconds, 2),
        }
        self._progress = after_epoch(progress, scores.get(f"val_{self._monitor}", 0.0) * self._direction)
        return metrics, self._progress.best_epoch == self._progress.epoch

    def _save(self, rate: float, lines: Sequence[EpochMetrics] = (), best: bool = False) -> None:
        snapshot = self._trainer.snapshot()
        if not snapshot.is_finite():
            raise self._divergence("the weights or their history", self._progress.step, rate)
        checkpoint = self._checkpoint(snapshot, self._progress)
        self._saver.save(checkpoint, lines, checkpoint if best else None)
        self._saved_at = time.perf_counter()

    def _checkpoint(self, snapshot: Snapshot, progress: Progress) -> Deferred:
        """A parameter's version counts its updates."""
        parameters = self._trainer.blueprint.step.network.parameters
        versions = {parameter.name: progress.step if parameter.lr_mult else 0 for parameter in parameters}
        record = self._record.model_copy(
            update={"progress": progress.model_copy(), "parameter_versions": versions}
        )
        return lambda: Checkpoint(record, snapshot.tensors())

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
