"""Writes TensorBoard events as each epoch ends."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from cnnctl.installation import needs_extra
from cnnctl.training.storage.folder import RunFolder
from cnnctl.training.summary import JobSummary
from cnnctl.training.watcher import EpochMetrics, ForwardingWatcher, Watcher


class Events(ForwardingWatcher):
    """A watcher that logs each epoch's metrics, and passes every call on to `inner`."""

    def __init__(self, inner: Watcher) -> None:
        with needs_extra("tensorboard", "--tensorboard"):
            from tensorboardX import SummaryWriter
        super().__init__(inner)
        self._open = SummaryWriter
        self._writer: Any = None

    def started(self, summary: JobSummary, folder: Path) -> None:
        """A resumed run rewrites its events from metrics.jsonl, so that no epoch appears twice."""
        for stale in (folder / "tensorboard").glob("events.out.tfevents.*"):
            stale.unlink()
        self._writer = self._open(str(folder / "tensorboard"), flush_secs=5)
        for metrics in RunFolder(folder).read_history():
            self._add(metrics)
        super().started(summary, folder)

    def epoch_ended(self, metrics: EpochMetrics, best: bool) -> None:
        self._add(metrics)
        super().epoch_ended(metrics, best)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _add(self, metrics: EpochMetrics) -> None:
        for name, value in metrics.items():
            if name != "epoch" and value is not None:
                self._writer.add_scalar(name, value, metrics["epoch"])
