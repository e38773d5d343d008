"""A trained model's answers for new samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from types import UnionType
from typing import Any

from cnnctl.api.result_tables import join_cells
from cnnctl.data import Samples, Signature
from cnnctl.data.batches.inference import iterate_full_size_answers
from cnnctl.errors import InputError
from cnnctl.spec import describe_unknown
from cnnctl.tasks import Segmentation, Task
from cnnctl.tasks.base import Answer
from cnnctl.tasks.scoring import Batch
from cnnctl.tasks.thresholds import ProbabilityTask


@dataclass(frozen=True)
class Answers:
    """The answers of a network with several outputs, for one sample."""

    path: str
    outputs: dict[str, Answer]

    def to_json(self) -> dict[str, Any]:
        outputs = {name: answer.to_json() for name, answer in self.outputs.items()}
        for fields in outputs.values():
            del fields["path"]
        return {"path": self.path, "outputs": outputs}

    def cells(self) -> dict[str, str | float]:
        return join_cells({name: answer.cells() for name, answer in self.outputs.items()})


def predicts_masks(signature: Signature) -> bool:
    return any(isinstance(task, Segmentation) for task in signature.outputs.values())


def index_classes(tasks: Mapping[str, Task], kinds: type | UnionType) -> dict[str, tuple[str, int]]:
    """Map each class of these kinds of task to its output and column.

    With several outputs, a class is called OUTPUT.CLASS.
    """
    places: dict[str, tuple[str, int]] = {}
    for output, task in tasks.items():
        if isinstance(task, kinds):
            prefix = f"{output}." if len(tasks) > 1 else ""
            places |= {prefix + name: (output, column) for column, name in enumerate(task.names)}
    return places


def apply_thresholds(signature: Signature, thresholds: Mapping[str, float]) -> Signature:
    """Return a signature whose tasks answer each of these classes only from this probability on."""
    if not thresholds:
        return signature
    if not isinstance(thresholds, Mapping) or not all(isinstance(p, Real) for p in thresholds.values()):
        raise InputError("thresholds must map classes to numbers, as in {'defect': 0.2}.")
    places = index_classes(signature.outputs, ProbabilityTask)
    if not places:
        raise InputError(
            f"--threshold applies to the probability of a class, and this model does {signature.task.type}."
        )
    by_output: dict[str, dict[int, float]] = {output: {} for output in signature.outputs}
    for name, probability in zip(map(str, thresholds), thresholds.values()):
        if name not in places:
            raise InputError(f"--threshold: {describe_unknown('class', name, places)}")
        if not 0 <= probability <= 1:
            raise InputError(f"a threshold of {probability:g} is out of range. Give one from 0 to 1.")
        output, column = places[name]
        by_output[output][column] = probability
    outputs = {
        name: task.with_thresholds(by_output[name]) if isinstance(task, ProbabilityTask) else task
        for name, task in signature.outputs.items()
    }
    return signature.model_copy(update={"outputs": outputs})


def make_predictions(
    batches: Iterable[Batch], samples: Samples, signature: Signature, top: int
) -> Iterator[Answer]:
    """Turn the network's outputs into an answer for each sample."""
    tasks = signature.outputs
    for row, found in zip(samples.rows.tolist(), iterate_full_size_answers(batches, samples, signature)):
        path = samples.name(row)
        answers = {name: tasks[name].make_prediction(path, answer, top) for name, answer in found.items()}
        yield Answers(path, answers) if len(answers) > 1 else next(iter(answers.values()))
