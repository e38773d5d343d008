"""Passes the progress of a sweep's many runs on to the user's watcher, without repeating itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from cnnctl.training.summary import JobSummary
from cnnctl.training.watcher import EpochMetrics, Status, Watcher


class SweepWatcher(Watcher):
    """The user's watcher hears each note once, the start of the first trial alone, and no epochs."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._has_started = watcher, False
        self._notes: set[str] = set()
        self._end_epoch: Callable[[EpochMetrics, bool], None] | None = None

    @contextlib.contextmanager
    def pass_epochs_to(self, end_epoch: Callable[[EpochMetrics, bool], None]) -> Iterator[None]:
        self._end_epoch = end_epoch
        try:
            yield
        finally:
            self._end_epoch = None

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._watcher.note(text)

    def started(self, summary: JobSummary, folder: Path) -> None:
        if not self._has_started:
            self._has_started = True
            self._watcher.started(summary, folder)

    def epoch_ended(self, metrics: EpochMetrics, best: bool) -> None:
        if self._end_epoch:
            self._end_epoch(metrics, best)

    def downloaded(self, name: str, done: int, total: int) -> None:
        self._watcher.downloaded(name, done, total)

    def decoded(self, done: int, total: int) -> None:
        self._watcher.decoded(done, total)

    def searched(self, done: int, total: int) -> None:
        self._watcher.searched(done, total)

    def cached(self, done: int, total: int) -> None:
        self._watcher.cached(done, total)

    def stepped(self, status: Status) -> None:
        self._watcher.stepped(status)
