"""The base class of tasks whose predictions can follow a probability threshold for each class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

import numpy as np
from pydantic import PrivateAttr

from cnnctl.tasks.arrays import Array
from cnnctl.tasks.base import Task


class ProbabilityTask(Task):
    """Gives each class a probability. The thresholds are an option of `predict`, and no part of a job."""

    _thresholds: dict[int, float] = PrivateAttr(default_factory=dict)  # The keys are indices of classes.

    def with_thresholds(self, thresholds: Mapping[int, float]) -> Self:
        """Return a copy that answers each of these classes only if its probability is at least this high."""
        copy = self.model_copy()
        copy._thresholds = dict(thresholds)
        return copy

    def list_thresholds(self, default: float) -> Array:
        """Return the threshold of each class, for a task that decides on each class by itself."""
        thresholds = np.full(len(self.names), default)
        thresholds[list(self._thresholds)] = list(self._thresholds.values())
        return thresholds

    def compute_priority(self, index: int, probability: Array) -> Array:
        """Return the number by which a class is ranked, for a task whose classes exclude each other.

        A class that reaches its threshold comes before all classes without one, and a class that misses it
        comes after them. Within each of these three groups, the likeliest class comes first.
        """
        if index not in self._thresholds:
            return probability
        return np.where(probability >= self._thresholds[index], probability + 2, probability - 2)

    def compute_priorities(self, probabilities: Array) -> Array:
        """Apply `compute_priority` to all classes, which lie along the last axis."""
        priorities = probabilities.copy()
        for index in self._thresholds:
            priorities[..., index] = self.compute_priority(index, probabilities[..., index])
        return priorities
