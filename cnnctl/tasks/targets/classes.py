"""Targets that are one class for each sample."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cnnctl.graph.expr import Expr, where
from cnnctl.graph.tensor import Tensor
from cnnctl.tasks.arrays import Array
from cnnctl.tasks.metrics import count_outcomes
from cnnctl.tasks.targets.base import AugmentedBatch, Size, Tally, TargetKind
from cnnctl.tasks.targets.vectors import mix_vectors


class ClassTally(Tally):
    """Counts how often each class is the target, the answer, and both, among samples or among pixels."""

    def __init__(self, classes: int, passes: int) -> None:
        self.counts = np.zeros((3, passes, classes), np.int64)

    def add(self, values: Array, y: Array) -> None:
        _, passes, classes = self.counts.shape
        answers = values[..., :classes].argmax(axis=-1).astype(y.dtype)
        self.counts += count_outcomes(answers.reshape(passes, -1), y.reshape(passes, -1), classes)


class ClassTarget(TargetKind):
    """A target is the index of a class, stored as an int32."""

    def make_blank(self, width: int, size: Size) -> Array:
        return np.zeros((), np.int32)

    def augment(self, stored: Tensor, batch: AugmentedBatch, width: int) -> Tensor:
        """Return (N,) classes. If samples are mixed, return (N, width) probabilities instead."""
        classes = batch.graph.compute((batch.rows,), lambda n: stored.at(batch.samples.at(n)))
        if not batch.mixes:
            return classes

        def one_hot(n: Expr, k: Expr) -> Expr:
            return where(classes.at(n).equals(k), 1.0, 0.0).to(batch.graph.precision.real)

        return mix_vectors(one_hot, batch, width)

    def start_tally(self, width: int, passes: int) -> ClassTally:
        return ClassTally(width, passes)

    def find_class(self, y: Array, index: int) -> Array:
        return np.asarray(y == index)

    def write_caption(self, augmented: Array, names: Sequence[str]) -> str:
        """Name the sample's class, or the two classes that have the largest shares in a mixed sample."""
        if augmented.dtype.kind != "f":
            return names[int(augmented)]
        largest = np.argsort(-augmented)[:2]
        return ", ".join(f"{names[i]} {augmented[i]:.0%}" for i in largest if augmented[i])
