"""A trained model's answers for new samples, and the files that hold them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cnnctl.data import Samples, Signature
from cnnctl.data.masks import enlarged
from cnnctl.data.pieces import by_sample
from cnnctl.errors import InputError
from cnnctl.report.pictures import class_colours, indexed_png
from cnnctl.tasks.base import Answer
from cnnctl.tasks.segmentation import Segments
from cnnctl.training.storage.files import write_output
from cnnctl.training.storage.folder import empty_folder
from cnnctl.training.storage.tables import write_csv
from cnnctl.training.trained import Trained


@dataclass(frozen=True)
class Answers:
    """Of a network with several outputs."""

    path: str
    outputs: dict[str, Answer]

    def to_json(self) -> dict[str, Any]:
        own = {
            name: {k: v for k, v in each.to_json().items() if k != "path"}
            for name, each in self.outputs.items()
        }
        return {"path": self.path, "outputs": own}

    def cells(self) -> dict[str, str | float]:
        return joined({name: each.cells() for name, each in self.outputs.items()})


def joined(cells: Mapping[str, Mapping[str, str | float]]) -> dict[str, str | float]:
    """Each output's columns, which start with its name if there are several."""
    return {
        f"{name}.{key}" if len(cells) > 1 else key: v for name, own in cells.items() for key, v in own.items()
    }


def predicted(trained: Trained, samples: Samples, signature: Signature, top: int) -> Iterator[Answer]:
    """Where an image was resized, its scores are enlarged before the best is taken, for smooth edges."""
    tasks, rule = signature.outputs, signature.preprocessing
    resized = {name for name, task in tasks.items() if task.per_pixel and rule.resize != "patch"}
    answers = (
        {
            name: own.values if name in resized else tasks[name].answers(own.values)
            for name, own in batch.items()
        }
        for batch in trained.outputs(samples)
    )
    for row, found in zip(samples.rows.tolist(), by_sample(answers, samples, rule)):
        for name in resized:
            height, width = np.asarray(samples.sizes)[row].tolist()
            found[name] = enlarged(found[name][..., : len(tasks[name].names)], (height, width), rule)
        each = {
            name: tasks[name].prediction(samples.name(row), answer, top) for name, answer in found.items()
        }
        yield Answers(samples.name(row), each) if len(each) > 1 else next(iter(each.values()))


def write_predictions(predictions: Sequence[Answer], path: Path) -> None:
    """As CSV, with a row for each."""
    write_csv(path, ["path", *predictions[0].cells()], ([p.path, *p.cells().values()] for p in predictions))


def with_masks_written(
    predictions: Iterable[Answer], signature: Signature, out: Path | None, name: str
) -> Iterable[Answer]:
    """Each mask leaves memory for a PNG file of class indices, in `out` or else in masks/`name`."""
    if not any(task.per_pixel for task in signature.outputs.values()):
        if out:
            raise InputError(
                f"--masks applies only to segmentation, and this model does {signature.task.type}."
            )
        return predictions
    folder, palette = empty_folder(out, Path("masks", name), "--masks"), class_colours().tobytes()

    def written(answer: Answer, stem: str) -> Answer:
        if isinstance(answer, Answers):
            return replace(answer, outputs={n: written(a, f"{stem}-{n}") for n, a in answer.outputs.items()})
        if not isinstance(answer, Segments):
            return answer
        names = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.png" for n in itertools.count(1))
        path = next(name for name in names if not name.exists())
        write_output(path, indexed_png(answer.mask, palette))
        return replace(answer, mask=np.empty((0, 0), np.uint8), file=str(path))

    return (
        written(answer, re.sub(r"\.\w+$", "", Path(answer.path).name).replace(":", "-"))
        for answer in predictions
    )
