"""Writes checkpoints and metrics on a thread of its own, so that the step never waits for the disk."""

from __future__ import annotations

import json
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from cnnctl.training.storage.checkpoint import Checkpoint
from cnnctl.training.storage.files import append_to_file, write_file
from cnnctl.training.storage.folder import RunFolder

Deferred = Callable[[], Checkpoint]  # called on the saver's thread


@dataclass
class Unsaved:
    last: Deferred
    best: Deferred | None = None
    lines: list[str] = field(default_factory=list)


class Saver:
    """Where epochs are shorter than a write, a newer checkpoint takes the place of one that still waits."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "saver")
        self._writes: deque[Future[None]] = deque()
        self._lock = threading.Lock()
        self._unsaved: Unsaved | None = None
        self._failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self.raise_failure()

    def save(self, last: Deferred, metrics: Sequence[Mapping[str, object]], best: Deferred | None) -> None:
        lines = [json.dumps(line) + "\n" for line in metrics]
        with self._lock:
            if self._unsaved is None:
                self._unsaved = Unsaved(last)
                self._writes.append(self._thread.submit(self._write))
            self._unsaved.last, self._unsaved.best = last, best or self._unsaved.best
            self._unsaved.lines += lines

    def wait(self) -> None:
        """Until all is on the disk."""
        while self._writes:
            self._writes.popleft().result()

    def raise_failure(self) -> None:
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def _write(self) -> None:
        with self._lock:
            unsaved, self._unsaved = self._unsaved, None
        # After a failed write, a later checkpoint would count on metrics and a best that are missing.
        if unsaved and not self._failed:
            self._failed = True
            _write_in_order(self._folder, unsaved)
            self._failed = False


def _write_in_order(folder: RunFolder, unsaved: Unsaved) -> None:
    """The last checkpoint goes last, so that whatever it counts as done is on the disk before it."""
    if unsaved.lines:
        append_to_file(folder.metrics, "".join(unsaved.lines).encode())
    content = unsaved.last().pieces()
    if unsaved.best:
        write_file(folder.best, content if unsaved.best is unsaved.last else unsaved.best().pieces())
    write_file(folder.last, content, keep_old_as=folder.previous)
