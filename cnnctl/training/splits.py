"""Reads what an earlier run knows of its data: its split, and the samples that trained its weights."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from cnnctl.data.split import Side, SplitRecord, TrainedOn
from cnnctl.data.split.record import shorten_name
from cnnctl.data.split.split_file import read_split_file
from cnnctl.training.storage.checkpoint import Checkpoint, Damaged, Weights
from cnnctl.training.storage.folder import RunFolder


def read_split(checkpoint: Checkpoint, path: Path) -> SplitRecord:
    """Return the split of the checkpoint at `path`. If it holds none, the split.csv of its run may."""
    if checkpoint.split:
        return checkpoint.split
    rows = _read_split_file(path)
    return SplitRecord(np.array([side for _, side in rows], np.uint8) if rows else None)


def read_trained_on(weights: Weights, source: Path | str | None) -> TrainedOn:
    """Return what the weights from `source` were trained on, as far as their file or their run tells."""
    if weights.trained_on or weights.meaning is None or not isinstance(source, Path):
        return weights.trained_on
    rows = _read_split_file(RunFolder(source).best if source.is_dir() else source)
    return TrainedOn(names=frozenset(shorten_name(name) for name, side in rows if side == Side.train))


def read_validation_names(folder: RunFolder) -> frozenset[str]:
    """Name the samples of data.train that validated a run, as far as its split.csv tells."""
    return frozenset(shorten_name(name) for name, side in _read_split_file(folder.best) if side == Side.val)


def _read_split_file(checkpoint: Path) -> list[tuple[str, Side]]:
    """Return the name and side of each sample, or nothing if the checkpoint is not in its run's folder."""
    folder = RunFolder(checkpoint.parent)
    if checkpoint not in (folder.best, folder.last, folder.previous) or not folder.split.is_file():
        return []
    try:
        return read_split_file(folder.split)
    except ValueError:
        raise Damaged(f"{folder.split} is damaged. Restore it from a copy, or delete it.") from None
