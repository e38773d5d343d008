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

LazyCheckpoint = Callable[[], Checkpoint]  # The saver calls it on its own thread.
LARGE_STATE_BYTES = 2**28


@dataclass
class PendingSave:
    last: LazyCheckpoint
    best: LazyCheckpoint | None = None
    lines: list[str] = field(default_factory=list)


class Saver:
    """If checkpoints come faster than the disk takes them, a newer one replaces one that is still waiting."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._thread = ThreadPoolExecutor(1, "saver")
        self._writes: deque[Future[None]] = deque()
        self._lock = threading.Lock()
        self._pending: PendingSave | None = None
        self._failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        self.raise_failure()

    def save(
        self,
        last: LazyCheckpoint,
        metrics: Sequence[Mapping[str, object]] = (),
        best: LazyCheckpoint | None = None,
    ) -> None:
        lines = [json.dumps(line) + "\n" for line in metrics]
        with self._lock:
            if self._pending is None:
                self._pending = PendingSave(last)
                self._schedule_write()
            self._pending.last, self._pending.best = last, best or self._pending.best
            self._pending.lines += lines

    def make_room(self, state_bytes: int) -> None:
        """Call this before copying the state. If that is large, wait until all earlier copies are written."""
        while self._writes and state_bytes > LARGE_STATE_BYTES:
            self._writes.popleft().result()

    def raise_failure(self) -> None:
        """Raise the error of any write that has failed. This does not wait."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def _schedule_write(self) -> None:
        self._writes.append(self._thread.submit(self._write))

    def _write(self) -> None:
        with self._lock:
            pending, self._pending = self._pending, None
        # After a failed write, a later checkpoint would refer to metrics or a best one that are missing.
        if pending and not self._failed:
            self._failed = True
            _write_in_order(self.folder, pending)
            self._failed = False


class DeferredSaver(Saver):
    """Keeps a run in memory until `write` is called. Few of a sweep's trials are ever worth writing."""

    def write(self) -> None:
        self._write()

    def _schedule_write(self) -> None:
        """Nothing is written in the background."""


def _write_in_order(folder: RunFolder, pending: PendingSave) -> None:
    """Write last.safetensors last, so that the metrics and the best checkpoint it refers to are there."""
    if pending.lines:
        append_to_file(folder.metrics, "".join(pending.lines).encode())
    content = pending.last().encode_pieces()
    if pending.best:
        write_file(folder.best, content if pending.best is pending.last else pending.best().encode_pieces())
    write_file(folder.last, content, keep_old_as=folder.previous)
