"""The task of predicting numbers for each sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from cnnctl.errors import InputError
from cnnctl.layers import Activation, Layer, Loss
from cnnctl.tasks.annotations import Annotation
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.base import Means, Names, Stds, Task
from cnnctl.tasks.metrics import mean_ratio
from cnnctl.tasks.scoring import format_number
from cnnctl.tasks.targets.vectors import VectorTally, VectorTarget


@dataclass(frozen=True)
class TargetScores:
    rmse: float
    mae: float
    r2: float | None  # It is None if the target is constant.


@dataclass(frozen=True)
class Estimate:
    """The predicted numbers of one sample, in the units of the training data."""

    path: str
    values: dict[str, float]

    def to_json(self) -> dict[str, Any]:
        return {"path": self.path, "values": self.values}

    def cells(self) -> dict[str, str | float]:
        return {**self.values}


class Regression(Task):
    """Each sample has one or more numbers.

    The network learns (target - mean) / std. Scores and predictions are in the targets' own units.
    """

    kind: ClassVar = VectorTarget("float64")
    metrics: ClassVar = {"rmse": -1, "mae": -1, "r2": 1}
    monitor: ClassVar = "rmse"
    default_loss: ClassVar = "mse"
    exported_as: ClassVar = "values"
    mistakes_legend: ClassVar = "Each caption gives the true value, and then the model's."
    type: Literal["regression"] = "regression"
    targets: Names = Field((), description="The names of the outputs. By default they are the column titles.")
    mean: Means = Field(
        (),
        description="The mean of each target. By default it is measured on the training rows, or is 0 if the "
        "model ends with an activation.",
    )
    std: Stds = Field(
        (),
        description="The standard deviation of each target. By default it is measured on the training rows, "
        "or is 1 if the model ends with an activation.",
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.targets

    def resolve_defaults(self, loss: Loss, last: Layer) -> Self:
        """A last activation limits the output's range. Standardised targets would lie outside that range."""
        if isinstance(last, Activation) or last.type == "softmax":
            return self.model_copy(update={"mean": self.mean or (0.0,), "std": self.std or (1.0,)})
        return self

    def fit_names(self, annotation: Annotation) -> Self:
        targets = self.targets or annotation.read_numbers().names
        if not {len(self.mean), len(self.std)} <= {0, 1, len(targets)}:
            raise InputError(
                f"{self.origin}give one mean and std, or one for each of {len(targets)} targets."
            )
        return self.model_copy(update={"targets": targets})

    def read_targets(self, annotation: Annotation) -> Array:
        """Match the columns by name if the source has the same names, and otherwise by their order."""
        numbers = annotation.read_numbers()
        if (count := len(numbers.names)) != len(self.targets):
            raise InputError(
                f"{annotation.origin}: has {count} target(s) for each sample, not {len(self.targets)}."
            )
        return np.ascontiguousarray(numbers.reorder(self.targets).values, np.float64)

    def fit_scaling(self, y: Array, rows: Indices) -> Self:
        mean, std = measure_columns(y[rows])
        chosen = {"mean": self.mean or mean, "std": self.std or std}
        full = {key: tuple(np.broadcast_to(values, len(mean)).tolist()) for key, values in chosen.items()}
        return self.model_copy(update=full)

    def encode_targets(self, y: Array) -> Array:
        return np.asarray((y - self.mean) / self.std)

    def get_scaling(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.std, self.mean

    def format_targets(self, y: Array, rows: Indices) -> list[str]:
        template = "; ".join(["{:.12g}"] * y.shape[1])
        return [*map(template.format, *y[rows].T.tolist())]

    def compute_answers(self, values: Array) -> Array:
        return np.asarray(values.reshape(len(values), -1) * np.array(self.std) + self.mean)

    def make_prediction(self, path: str, answer: Array, top: int) -> Estimate:
        return Estimate(path, dict(zip(self.targets, answer.tolist())))

    def tabulate_sample(self, answer: Array, y: Array) -> dict[str, str | float]:
        predicted = {f"predicted({name})": value for name, value in zip(self.targets, answer.tolist())}
        return {**dict(zip(self.targets, y.tolist())), **predicted}

    def summarise(self, tally: VectorTally) -> list[Array]:
        """Return each target's mean squared error, mean absolute error and r2, and whether it varies."""
        mean, std = (np.broadcast_to(values, len(self.targets)) for values in (self.mean, self.std))
        blocks = []
        for columns, values, actual in tally.read_blocks():
            errors = values * std[columns] + mean[columns] - actual
            squared, variance = (errors**2).mean(axis=1), (actual - actual[:, :1]).var(axis=1)
            varies = variance > 0
            r2 = np.where(varies, 1 - squared / np.where(varies, variance, 1), 0)
            blocks.append((squared, abs(errors).mean(axis=1), r2, varies))
        return [np.concatenate(parts, axis=1) for parts in zip(*blocks)]

    def measure(self, summary: list[Array]) -> dict[str, Array]:
        squared, absolute, r2, varies = summary
        return {
            "rmse": np.sqrt(squared.mean(axis=1)),
            "mae": absolute.mean(axis=1),
            "r2": mean_ratio(r2, varies),
        }

    def compare_with_guessing(self, metrics: Mapping[str, float], counts: Array | None) -> str | None:
        if metrics["r2"] >= 0:  # It is exactly 0 where the targets are constant.
            return None
        return f"no better than always answering the mean: its validation r2 is {metrics['r2']:.3g}"

    def score_classes(self, summary: list[Array]) -> dict[str, TargetScores]:
        columns = (array[0].tolist() for array in summary)
        return {
            name: TargetScores(squared**0.5, absolute, r2 if varies else None)
            for name, squared, absolute, r2, varies in zip(self.targets, *columns)
        }

    def measure_errors(self, answers: Array, y: Array) -> Array:
        """Add up the errors of all targets, each in its own standard deviations."""
        return np.asarray((abs(answers - y) / self.std).sum(axis=1))

    def format_mistake(self, answer: Array, target: Array) -> str:
        return "; ".join(map(format_number, answer))


def measure_columns(values: Array) -> tuple[Array, Array]:
    """Return each column's mean and standard deviation. A constant column gets a deviation of one."""
    shifted = values - values[0].astype(np.float64)  # This makes a constant column exactly zero.
    std = shifted.std(axis=0)
    return values[0] + shifted.mean(axis=0), np.where(std > 0, std, 1)
