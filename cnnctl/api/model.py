"""A trained model: evaluate it, predict with it, export it. Its checkpoint is all that it needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from cnnctl.api.evaluation import Evaluation
from cnnctl.api.inspection import FeatureMap
from cnnctl.api.jobs import PathLike
from cnnctl.data import Samples, load_data, load_images, load_samples
from cnnctl.data.unlabelled import Given
from cnnctl.errors import InputError
from cnnctl.export import export
from cnnctl.job import Job
from cnnctl.layers import flatten
from cnnctl.spec import unknown
from cnnctl.training.checkpoint import read_checkpoint
from cnnctl.training.folder import RunFolder, checkpoint_of
from cnnctl.training.pretrained import expected_by
from cnnctl.training.resuming import recorded_job
from cnnctl.training.tables import write_csv
from cnnctl.training.tasks import Prediction, task_for
from cnnctl.training.trained import Trained

SETTINGS = ("device", "precision", "threads", "memory.level", "memory.limit")  # that `load` takes


class Model:
    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        self.path, self._overrides = path, overrides
        self._checkpoint = read_checkpoint(path)
        self.classes = self._checkpoint.record.classes
        self.preprocessing = self._checkpoint.record.preprocessing
        self._task = task_for(self.classes)

    @cached_property
    def job(self) -> Job:
        """As trained, but for the machine: any device will do, unless the job asked for the CPU."""
        record = self._checkpoint.record
        on_host = record.job["device"] in ("cpu", "reference")
        kept = {key: record.job[key] if on_host else "auto" for key in ("device", "precision")}
        return recorded_job(record, self._overrides, **kept, threads="auto", memory={})

    def predict(self, images: Given | Iterable[Given], top: int = 3) -> list[Prediction]:
        """The `top` likeliest classes of each image.

        `images` is a file, a folder, a list of files, folders, Pillow images or (H, W[, C]) arrays, or one
        (N, H, W[, C]) array. They are resized and normalised as in training.
        """
        if top < 1:
            raise InputError(f"top is {top}; it must be at least 1")
        samples = load_images(images, self.preprocessing)
        values = (row for batch in self._trained.outputs(samples) for row in batch.values)
        return [
            self._task.prediction(path, row, top)
            for path, row in zip(map(samples.name, samples.rows), values)
        ]

    def evaluate(self, data: PathLike | None = None) -> Evaluation:
        """Score labelled `data`, in any form that a job takes, or else the run's validation data."""
        samples = self._validation() if data is None else self._labelled(data)
        batches = list(self._trained.outputs(samples))
        probabilities = self._task.probabilities(np.concatenate([batch.values for batch in batches]))
        names = [samples.name(row) for row in samples.rows]
        scores, labels = self._task.score(batches), samples.y[samples.rows]
        return Evaluation(scores, self.classes, names, labels, probabilities, samples.skipped)

    def inspect(self, image: Given, layers: Sequence[str] = ()) -> list[FeatureMap]:
        """The output of each of these layers, or of all, for one image."""
        types = {str(layer.name): layer.type for layer in flatten(self.job.model.resolved_layers)}
        for name in (name for name in layers if name not in types):
            raise InputError(unknown("layer", name, types))
        samples = load_images(image, self.preprocessing)
        if len(samples) > 1:
            raise InputError(f"inspect takes one image, not {len(samples):,}. Name one file.")
        found = self._trained.feature_maps(samples, layers or types)
        return [FeatureMap(name, types[name], values) for name, values in found.items()]

    def export(self, path: PathLike) -> None:
        """Write the weights in the format that the file's extension names."""
        path = Path(path)
        kept = [self.path, *RunFolder(self.path.parent).checkpoints]
        if path.exists() and any(path.samefile(other) for other in kept):
            raise InputError(f"{path} is a checkpoint, which an export would destroy. Choose another name.")
        export(self._checkpoint, path)

    @cached_property
    def _trained(self) -> Trained:
        return Trained(self.job, self._checkpoint.record, self._checkpoint.weights.tensors)

    def _labelled(self, data: PathLike) -> Samples:
        spec, source = (
            self.job.data,
            data if isinstance(data, str) else Path(data),
        )  # text may be a known name
        return load_samples(
            source, self.classes, self.preprocessing, label=spec.label, unreadable=spec.unreadable
        )

    def _validation(self) -> Samples:
        """A split of changed data would hold samples that the model was trained on."""
        spec, remedy = self.job.data, "Name the data to score: cnnctl evaluate RUN DATA."
        if spec.val == "none":
            raise InputError(f"{self.path} was trained without validation data. {remedy}")
        if not isinstance(spec.val, float):
            return self._labelled(spec.val)
        data = load_data(spec, expected_by(self._checkpoint.weights))
        if data.val is None or data.fingerprint != self._checkpoint.record.data_fingerprint:
            raise InputError(f"{spec.train} has changed since training, so its split is lost. {remedy}")
        return data.val


def load(run: PathLike, overrides: Sequence[str] = ()) -> Model:
    """Open a checkpoint, or a run folder's best. `overrides` may set device, precision, threads, memory."""
    for override in overrides:
        if override.partition("=")[0] not in SETTINGS:
            raise InputError(f"{override!r} cannot apply to a trained model; only {', '.join(SETTINGS)} can")
    return Model(checkpoint_of(Path(run)), overrides)


def write_predictions(predictions: Sequence[Prediction], path: Path) -> None:
    """As CSV: path, class, probability, class_2, probability_2 and so on."""
    ranks = ["", *(f"_{rank}" for rank in range(2, len(predictions[0].classes) + 1))]
    header = ["path", *(column + rank for rank in ranks for column in ("class", "probability"))]
    rows = (
        [p.path, *(cell for pair in zip(p.classes, p.probabilities) for cell in pair)] for p in predictions
    )
    write_csv(path, header, rows)
