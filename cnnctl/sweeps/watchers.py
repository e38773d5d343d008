"""Passes the progress of a sweep's many runs on to the user's watcher, without repeating itself."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from cnnctl.training.summary import JobSummary
from cnnctl.training.watcher import EpochMetrics, ForwardingWatcher, Watcher


class SweepWatcher(ForwardingWatcher):
    """The user's watcher hears each note once, the start of the first trial alone, and no epochs."""

    def __init__(self, inner: Watcher) -> None:
        super().__init__(inner)
        self._has_started = False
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
            super().note(text)

    def started(self, summary: JobSummary, folder: Path) -> None:
        if not self._has_started:
            self._has_started = True
            super().started(summary, folder)

    def epoch_ended(self, metrics: EpochMetrics, best: bool) -> None:
        if self._end_epoch:
            self._end_epoch(metrics, best)
