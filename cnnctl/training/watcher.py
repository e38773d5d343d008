"""The callbacks through which a run reports its progress."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from cnnctl.training.summary import JobSummary

EpochMetrics = dict[str, float | None]  # This is one line of metrics.jsonl.


@dataclass(frozen=True)
class Status:
    epoch: int  # Epochs count from 1.
    epochs: int
    batch: int  # So many steps have been taken in this epoch.
    batches: int
    loss: float  # This is the mean over this epoch so far.
    images_per_second: float
    seconds_left: float


class Watcher:
    """Each method does nothing. A subclass overrides those that it needs."""

    def note(self, text: str) -> None:
        """Called with a message for the user."""

    def downloaded(self, name: str, done: int, total: int) -> None:
        """Called while a file is downloaded. The counts are bytes, and `total` is 0 if it is unknown."""

    def decoded(self, done: int, total: int) -> None:
        """Called while image files are read."""

    def searched(self, done: int, total: int) -> None:
        """Called while convolution algorithms are timed. The budget may run out before `total` is reached."""

    def started(self, summary: JobSummary, folder: Path) -> None:
        """Called just before the step is compiled and run."""

    def cached(self, done: int, total: int) -> None:
        """Called while the frozen layers run on all samples, before the first step. It counts batches."""

    def stepped(self, status: Status) -> None:
        """Called a few times a second during training."""

    def epoch_ended(self, metrics: EpochMetrics, best: bool) -> None:
        """Called when an epoch has been validated."""


class ForwardingWatcher(Watcher):
    """Passes every call on to another watcher. A subclass overrides those that it wants to see or change."""

    def __init__(self, inner: Watcher) -> None:
        self._inner = inner

    def note(self, text: str) -> None:
        self._inner.note(text)

    def downloaded(self, name: str, done: int, total: int) -> None:
        self._inner.downloaded(name, done, total)

    def decoded(self, done: int, total: int) -> None:
        self._inner.decoded(done, total)

    def searched(self, done: int, total: int) -> None:
        self._inner.searched(done, total)

    def started(self, summary: JobSummary, folder: Path) -> None:
        self._inner.started(summary, folder)

    def cached(self, done: int, total: int) -> None:
        self._inner.cached(done, total)

    def stepped(self, status: Status) -> None:
        self._inner.stepped(status)

    def epoch_ended(self, metrics: EpochMetrics, best: bool) -> None:
        self._inner.epoch_ended(metrics, best)
