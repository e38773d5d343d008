"""What a run tells whoever is watching."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cnnctl.training.step.blueprint import Blueprint

EpochMetrics = dict[str, float | None]  # a line of metrics.jsonl


@dataclass(frozen=True)
class Status:
    epoch: int  # from 1
    epochs: int
    batch: int  # steps taken in this epoch
    batches: int
    loss: float  # the mean over this epoch so far
    images_per_second: float
    seconds_left: float


class Watcher:
    """Ignores everything. A subclass overrides what it wants to hear of."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def downloaded(self, name: str, done: int, total: int) -> None:
        """A file is being fetched. The counts are bytes, and `total` is 0 if unknown."""

    def decoded(self, done: int, total: int) -> None:
        """Image files are being read."""

    def searched(self, done: int, total: int) -> None:
        """Convolution algorithms are being timed. The budget may end that before `total`."""

    def started(self, blueprint: Blueprint, folder: Path) -> None:
        """The step is about to be compiled and run."""

    def stepped(self, status: Status) -> None:
        """Comes a few times a second."""

    def epoch_ended(self, metrics: EpochMetrics, best: bool) -> None:
        """The epoch has been validated."""
