"""A model's results on labelled samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnctl.api.arguments import PathLike
from cnnctl.api.predictions import index_classes
from cnnctl.api.result_tables import Cells, join_cells, make_evaluate_output, write_table
from cnnctl.data import Samples, Signature
from cnnctl.data.batches.inference import SampleArrays, compute_answers, group_by_output, group_by_sample
from cnnctl.data.ragged import is_ragged
from cnnctl.data.samples import Array
from cnnctl.errors import InputError
from cnnctl.spec import describe_unknown
from cnnctl.tasks import Classification, MultiLabel, Scorer, Scores, Task
from cnnctl.tasks.scoring import Batch

MAX_KEPT_BYTES = 2**26  # Answers that need more memory are computed again when they are asked for.
Forward = Callable[[Samples], Iterable[Batch]]  # It runs the network on samples.


@dataclass(frozen=True)
class Threshold:
    """The result of flagging each sample whose probability of a class is at least `threshold`."""

    threshold: float
    recall: float
    false_alarms: int
    negatives: int  # This is the number of samples of other classes.


class LazyAnswers(Mapping[str, SampleArrays]):
    """Each output's answers, where they are too large to keep. Reading them runs the network again."""

    def __init__(self, forward: Forward, samples: Samples, signature: Signature) -> None:
        self._forward = forward
        self._samples = samples
        self._signature = signature
        self._all: Mapping[str, SampleArrays] = {}

    def __getitem__(self, output: str) -> SampleArrays:
        if not self._all:
            self._all = group_by_output(list(self._compute()), self._samples, self._signature)
        return self._all[output]

    def __iter__(self) -> Iterator[str]:
        return iter(self._signature.outputs)

    def __len__(self) -> int:
        return len(self._signature.outputs)

    def stream(self) -> Iterator[dict[str, Array]]:
        """Yield one sample's answers at a time, with memory for one batch."""
        return group_by_sample(self._compute(), self._samples, self._signature)

    def _compute(self) -> Iterator[dict[str, Array]]:
        return (compute_answers(batch, self._signature) for batch in self._forward(self._samples))


@dataclass(frozen=True)
class Evaluation:
    """`tasks`, `targets` and `answers` have an entry for each output of the network."""

    scores: Scores
    tasks: Mapping[str, Task]
    samples: Sequence[str]  # These are paths, or positions in an array.
    targets: Mapping[str, Array]
    answers: Mapping[str, SampleArrays]  # These are probabilities, values or masks.
    skipped: Sequence[str] = ()  # This has "path: cause" for each unreadable file that was skipped.
    inputs: Sequence[Path] = ()  # `write_csv` must not replace these files.
    trained: int = 0  # So many of the given samples were also in the model's training data.

    def __repr__(self) -> str:
        return f"Evaluation(count={len(self.samples)}, metrics={self.scores.metrics})"

    @property
    def classes(self) -> Sequence[str]:
        """The class names of the first output."""
        return next(iter(self.tasks.values())).names

    @property
    def labels(self) -> Array:
        """The targets of the first output."""
        return next(iter(self.targets.values()))

    @property
    def probabilities(self) -> Array:
        """The answers of the first output, shaped (samples, classes)."""
        return np.asarray(next(iter(self.answers.values())))

    def threshold(self, name: str, recall: float) -> Threshold:
        """Find the highest threshold that flags at least this share of a class."""
        check_threshold(self.tasks, name, recall)
        scores, positive = self._read_class(name)
        if not positive.any():
            raise InputError(f"this data has no sample of {name!r}, so it has no recall. Use data with some.")
        needed = max(1, math.ceil(round(recall * int(positive.sum()), 9)))
        threshold = float(np.sort(scores[positive])[-needed])
        flagged = scores >= threshold
        false_alarms, negatives = int(flagged[~positive].sum()), int((~positive).sum())
        return Threshold(threshold, float(flagged[positive].mean()), false_alarms, negatives)

    def write_csv(self, path: PathLike) -> None:
        """Write a row for each sample, with its targets and the model's answers.

        An existing file is replaced only if it is empty, or if an evaluation wrote it.
        """
        with make_evaluate_output(Path(path), self.inputs).open() as file:
            write_table(file, zip(self.samples, self._make_rows()))

    def _make_rows(self) -> Iterator[Cells]:
        for row, answers in enumerate(self._stream_answers()):
            cells = {
                name: task.tabulate_sample(answers[name], self.targets[name][row])
                for name, task in self.tasks.items()
            }
            yield join_cells(cells)

    def _stream_answers(self) -> Iterator[dict[str, Array]]:
        if isinstance(self.answers, LazyAnswers):
            return self.answers.stream()
        return (dict(zip(self.answers, own)) for own in zip(*self.answers.values()))

    def _read_class(self, name: str) -> tuple[Array, Array]:
        """Return each sample's probability of a class, and whether the sample has that class."""
        output, column = _index_classes(self.tasks)[name]
        scores = np.fromiter((answers[output][column] for answers in self._stream_answers()), np.float64)
        return scores, self.tasks[output].kind.find_class(self.targets[output], column)


def evaluate(
    forward: Forward, samples: Samples, signature: Signature, scorer: Scorer, inputs: Sequence[Path]
) -> Evaluation:
    """Score the samples in one pass, and keep their answers if those are small."""
    kept: list[dict[str, Array]] = []
    nbytes = 0

    def keep_answers(batch: Batch) -> Batch:
        nonlocal nbytes
        if nbytes <= MAX_KEPT_BYTES:
            kept.append(compute_answers(batch, signature))
            nbytes += sum(map(_count_bytes, kept[-1].values()))
        return batch

    scores = scorer.score(map(keep_answers, forward(samples)), len(samples))
    answers: Mapping[str, SampleArrays] = LazyAnswers(forward, samples, signature)
    if nbytes <= MAX_KEPT_BYTES:
        answers = group_by_output(kept, samples, signature)
    names = [samples.name(row) for row in samples.rows.tolist()]
    # If all rows are scored, the targets are not copied, so memory-mapped masks stay on disk.
    targets = {name: y if len(y) == len(samples) else y[samples.rows] for name, y in samples.targets.items()}
    return Evaluation(scores, signature.outputs, names, targets, answers, samples.skipped, inputs)


def _count_bytes(answers: Array) -> int:
    return sum(each.nbytes for each in answers) if is_ragged(answers) else answers.nbytes


def check_threshold(tasks: Mapping[str, Task], name: str, recall: float) -> None:
    """Refuse an unknown class, or a recall that is not a share."""
    classes = _index_classes(tasks)
    if not classes:
        task = next(iter(tasks.values())).type
        raise InputError(f"--recall applies to classification and multi_label, and this model does {task}.")
    if name not in classes:
        raise InputError(describe_unknown("class", name, classes))
    if not 0 < recall <= 1:
        raise InputError(f"a recall of {recall:g} is out of range. Give a share such as 0.99.")


def _index_classes(tasks: Mapping[str, Task]) -> dict[str, tuple[str, int]]:
    return index_classes(tasks, Classification | MultiLabel)
