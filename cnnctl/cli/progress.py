"""Shows a command's progress: as a live bar on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from cnnctl.cli.text import escape_controls, say
from cnnctl.cli.views import describe_job, format_headline
from cnnctl.tasks.scoring import format_metric
from cnnctl.training.summary import JobSummary
from cnnctl.training.watcher import EpochMetrics, Status, Watcher
from cnnctl.units import format_duration

LINE_SECONDS = 10  # A log gets a line of progress this often.
EPOCHS_ALL_SHOWN = 30
EPOCH_SECONDS = 0.5  # After those first epochs, at least this long passes between the lines of two epochs.


class PlainProgress(Watcher):
    """Prints progress as lines, which suits a log file."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._said_at = time.monotonic()
        self._status: Status | None = None
        self._scores, self._monitor, self._epochs = "", "", 0

    def note(self, text: str) -> None:
        say(text, self._stream)
        self._said_at = time.monotonic()

    def downloaded(self, name: str, done: int, total: int) -> None:
        self.advance("downloading", done >> 20, max(done, total) >> 20, f"MiB of {name}")

    def decoded(self, done: int, total: int) -> None:
        self.advance("reading images", done, total, "")

    def searched(self, done: int, total: int) -> None:
        self.advance("timing algorithms", done, total, "")

    def started(self, summary: JobSummary, folder: Path) -> None:
        self._epochs, self._monitor = summary.epochs, summary.monitor
        self.note(f"{describe_job(summary)}\nWriting to {folder}")

    def cached(self, done: int, total: int) -> None:
        self.advance("running the frozen layers", done, total, "")

    def stepped(self, status: Status) -> None:
        self._status = status
        details = f"loss {status.loss:.4f}{self._scores}  {status.images_per_second:,.0f} images/s"
        title = f"epoch {status.epoch}/{status.epochs}"
        self.advance(
            title, status.batch, status.batches, f"{details}  {format_duration(status.seconds_left)} left"
        )

    def epoch_ended(self, metrics: EpochMetrics, best: bool) -> None:
        epoch = metrics["epoch"] or 0
        if EPOCHS_ALL_SHOWN < epoch < self._epochs and time.monotonic() - self._said_at < EPOCH_SECONDS:
            return
        parts = [f"epoch {epoch}", f"loss {metrics['train_loss']:.4f}"]
        if metrics["val_loss"] is not None:
            self._scores = f"  val {format_metric(self._monitor, metrics[f'val_{self._monitor}'])}"
            parts += [f"val loss {metrics['val_loss']:.4f}", format_headline(metrics, self._monitor, "val_")]
        parts += [f"{metrics['images_per_second']:,.0f} images/s", format_duration(metrics["seconds"] or 0)]
        if self._status and self._status.epoch < self._status.epochs:
            parts.append(f"({format_duration(self._status.seconds_left)} left)")
        if best and metrics["val_loss"] is not None:
            parts.append("best")
        self.note("  ".join(parts))

    def advance(self, title: str, done: int, total: int, details: str) -> None:
        if time.monotonic() - self._said_at >= LINE_SECONDS:
            self.note(f"{title}  {done}/{total}  {details}")

    def clear(self) -> None:
        """Remove any temporary display from the terminal."""


class ProgressBar(PlainProgress):
    """The bar is redrawn only when it changes, so that no thread takes time from the training step."""

    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        super().__init__(stream)
        details = TextColumn("{task.fields[details]}", markup=False)  # They hold the user's own names.
        columns = ("{task.description}", BarColumn(None), details)
        self._bar = Progress(*columns, console=Console(file=stream), auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", details="")

    def note(self, text: str) -> None:
        self.clear()
        super().note(text)

    def advance(self, title: str, done: int, total: int, details: str) -> None:
        self._bar.update(
            self._task, description=title, completed=done, total=total, details=escape_controls(details)
        )
        self._bar.start()
        self._bar.refresh()

    def clear(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextlib.contextmanager
def watch_progress(stream: TextIO | None = None) -> Iterator[Watcher]:
    """Yield a watcher that prints to `stream`. The default is stderr, which leaves stdout to the result."""
    stream = stream or sys.stderr
    watcher = ProgressBar(stream) if stream.isatty() else PlainProgress(stream)
    try:
        yield watcher
    finally:
        watcher.clear()
