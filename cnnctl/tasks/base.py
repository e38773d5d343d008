"""The base class of tasks, and the values that all tasks share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from cnnctl.errors import InputError
from cnnctl.graph.tensor import Shape
from cnnctl.layers import OUTPUT, Layer, Loss
from cnnctl.layers.activations import Softmax
from cnnctl.layers.base import format_shape
from cnnctl.spec import TypedSpec
from cnnctl.tasks.annotations import Annotation
from cnnctl.tasks.arrays import Array, Indices
from cnnctl.tasks.labels import MAX_CLASSES
from cnnctl.tasks.targets.base import Resizer, TargetKind


def require_distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("two of these have the same name")
    return names


def _wrap_number(given: object) -> object:
    return [given] if isinstance(given, int | float) else given


Means = Annotated[tuple[float, ...], BeforeValidator(_wrap_number, float | list[float])]
Stds = Annotated[
    tuple[PositiveFloat, ...], BeforeValidator(_wrap_number, PositiveFloat | list[PositiveFloat])
]
Names = Annotated[tuple[str, ...], Field(max_length=MAX_CLASSES), AfterValidator(require_distinct)]
DENSE_HEAD = "end the model with {type: dense, units: classes}"


class Outputs(NamedTuple):
    """One output of the network for a batch. Each array has a row for each sample."""

    values: Array  # The shape is (N, height, width, channels).
    targets: Array | None = None  # These are the stored targets.
    losses: Array | None = None
    loss_weights: Array | None = None  # Each row has this weight in the mean loss. None means 1.


@dataclass(frozen=True)
class Scores:
    """The scores of a model on `count` samples."""

    count: int
    metrics: dict[str, float]  # The loss comes first, then the task's metrics.
    per_class: Mapping[str, Any] = field(default_factory=dict)  # Each class or target has a dataclass.
    outputs: Mapping[str, Scores] = field(default_factory=dict)  # It is filled if there are several outputs.

    def to_json(self) -> dict[str, Any]:
        details: dict[str, Any]
        if self.outputs:
            details = {"outputs": {name: scores.to_json() for name, scores in self.outputs.items()}}
        else:
            details = {"per_class": {name: vars(scores) for name, scores in self.per_class.items()}}
        return {**self.metrics, "count": self.count, **details}


class Answer(Protocol):
    """A task's prediction for one sample."""

    @property
    def path(self) -> str: ...

    def to_json(self) -> dict[str, Any]: ...

    def cells(self) -> dict[str, str | float]:
        """Return the prediction as a row of a table, by column title."""


class Task(TypedSpec):
    """A task says what an output of the network means.

    Settings that the job leaves open are filled in from the training data, and saved in the checkpoint.
    """

    kind: ClassVar[TargetKind]  # It stores, augments, tallies and draws the targets.
    metrics: ClassVar[dict[str, int]]  # A metric maps to 1 if higher is better, and to -1 if lower is.
    monitor: ClassVar[str]  # This metric picks the best epoch.
    default_loss: ClassVar[str]
    mixes: ClassVar[bool] = True  # This says whether a blend of two targets is a valid target.
    exported_as: ClassVar[str] = "logits"  # The output has this name in an exported model.
    mistakes_legend: ClassVar[str] = ""  # This explains the worst answers in a report.

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The names of the output's channels, such as the classes."""

    def resolve_defaults(self, loss: Loss, last: Layer) -> Self:
        """Fill in the defaults that depend on the loss and the last layer. Raise ValueError if they clash."""
        if isinstance(last, Softmax):
            raise ValueError(
                f"{loss.type} takes raw scores and applies softmax itself; remove the last layer"
            )
        return self

    def check(self, output: Shape, image: tuple[int, int], name: str = OUTPUT) -> None:
        """Refuse an output whose (height, width, channels) do not suit this task and this image size."""
        if problem := self.find_shape_problem(output, image):
            which = "" if name == OUTPUT else f"output {name!r}: "
            raise InputError(f"{self.origin}{which}{self.type} needs {problem}")

    def find_shape_problem(self, output: Shape, image: tuple[int, int]) -> str | None:
        """Say what the task needs instead of this output shape, or return None if the shape is right."""
        if output == (1, 1, len(self.names)):
            return None
        wanted = f"{len(self.names)} output(s), for {', '.join(map(repr, self.names[:5]))}"
        return f"{wanted}, but the model gives {format_shape(output)}; {DENSE_HEAD}"

    # Targets. In these methods, `y` holds stored targets, with a row for each sample.

    @abstractmethod
    def fit_names(self, annotation: Annotation) -> Self:
        """Return the task with its names taken from the training data, unless the job gave them."""

    @abstractmethod
    def read_targets(self, annotation: Annotation) -> Any:
        """Read the targets of any split, in the form that `kind.store` takes."""

    def make_blank_target(self, image: tuple[int, int]) -> Array:
        """Return zeros with the shape and type of one stored target."""
        return self.kind.make_blank(len(self.names), image)

    def fit_scaling(self, y: Array, rows: Indices) -> Self:
        """Return the task with the scaling of its targets fitted to these training rows."""
        return self

    def list_training_notes(self, y: Array, rows: Indices) -> list[str]:
        """Tell the user about anything in these training rows that the loss will not see."""
        return []

    def encode_targets(self, y: Array) -> Array:
        """Convert stored targets to the values that the loss takes."""
        return y

    def get_scaling(self) -> tuple[Sequence[float], Sequence[float]] | None:
        """Return the factors and offsets that undo `encode_targets`, or None if it changes nothing."""
        return None

    def choose_strata(self, y: Array) -> Indices:
        """Give each sample a stratum. A drawn split keeps the proportions of the strata on both sides."""
        return np.zeros(len(y), np.int32)

    def count_classes(self, y: Array, rows: Indices) -> Array | None:
        """Count how often each class occurs in these rows. Return None if the task has no classes."""
        return None

    def format_targets(self, y: Array, rows: Indices) -> list[str]:
        """Return the targets of these rows as text. The text is empty if a target has no short form."""
        return [""] * len(rows)

    def format_target(self, target: Array) -> str:
        """Return one sample's target as text."""
        return self.format_targets(target[None], np.zeros(1, np.int32))[0]

    # Predictions. In these methods, `values` is the network's output for a batch.

    @abstractmethod
    def compute_answers(self, values: Array) -> Array:
        """Convert the network's output to what a user wants, such as probabilities or masks."""

    def compute_full_size_answers(self, values: Array, sizes: Indices, resizer: Resizer) -> Iterable[Array]:
        """Compute the answers for the images as they were before resizing, when they had these sizes."""
        return self.compute_answers(values)

    @abstractmethod
    def make_prediction(self, path: str, answer: Array, top: int) -> Answer:
        """Wrap one sample's answer in the object that `predict` returns."""

    def tabulate_sample(self, answer: Array, y: Array) -> dict[str, str | float]:
        """Return one labelled sample's row in the table that `evaluate` writes."""
        return {"label": self.format_target(y), **self.make_prediction("", answer, 1).cells()}

    # Scores

    def prepare_for_tally(self, values: Array) -> Array:
        """Convert the network's output for a batch to what the tally takes."""
        return values

    def summarise(self, tally: Any) -> Any:
        """Do the work that `measure` and `score_classes` share, once the tally has been given every batch."""
        return tally

    @abstractmethod
    def measure(self, summary: Any, /) -> dict[str, Array]:
        """Return each of `metrics`, with a value for each pass over the data."""

    def score_classes(self, summary: Any, /) -> Mapping[str, Any]:
        """Return the scores of each class or target in the first pass."""
        return {}

    def compare_with_guessing(self, metrics: Mapping[str, float], counts: Array | None) -> str | None:
        """Return a warning if a constant answer would score as well. `counts` is from `count_classes`."""
        return None

    @abstractmethod
    def measure_errors(self, answers: Array, y: Array) -> Array:
        """Say how wrong each answer is. A report shows the largest errors that are above zero."""

    @abstractmethod
    def format_mistake(self, answer: Array, target: Array) -> str:
        """Describe one wrong answer, for its caption in a report."""
