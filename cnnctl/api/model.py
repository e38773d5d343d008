"""A trained model, which evaluates, predicts and exports. It needs only its checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cnnctl.api.arguments import Overrides, PathLike, as_settings
from cnnctl.api.evaluation import Evaluation, Forward, evaluate
from cnnctl.api.inputs import load_inputs, load_pair_members
from cnnctl.api.inspection import FeatureMap
from cnnctl.api.predictions import apply_thresholds, make_predictions
from cnnctl.data import Data, Samples, Signature, choose_columns, load_data, load_samples
from cnnctl.data.prepare.unlabelled import Given
from cnnctl.data.sources import Columns
from cnnctl.errors import InputError
from cnnctl.export import export, export_int8
from cnnctl.export.comparison import Quantization
from cnnctl.job import Job
from cnnctl.layers import walk_layers
from cnnctl.spec import describe_unknown
from cnnctl.tasks import Classification, Detection, Similarity
from cnnctl.tasks.base import Answer
from cnnctl.tasks.scoring import Batch
from cnnctl.training.input_sizes import change_input_size
from cnnctl.training.resuming import parse_recorded_job, require_known_types, require_plugins
from cnnctl.training.splits import read_split
from cnnctl.training.storage.checkpoint import Arrays, Checkpoint, read_checkpoint
from cnnctl.training.storage.folder import RunFolder, find_checkpoint
from cnnctl.training.trained import TrainedNetwork

if TYPE_CHECKING:  # These modules are imported where they are used, so that `predict` starts quickly.
    from cnnctl.api.drawings import Drawing
    from cnnctl.api.embeddings import Embeddings
    from cnnctl.api.explanations import Explanation
    from cnnctl.training.embedding import Embedder
    from cnnctl.training.grad_cam import GradCam

# These are the keys of a job that can be changed for a trained model.
SETTINGS = ("device", "precision", "threads", "memory.level", "memory.limit", "data.encoding", "data.size")
DETECTION_SETTINGS = ("task.min_score", "task.max_overlap", "task.max_boxes", "task.other_classes")
DEFAULT_TOP = 3
Inputs: TypeAlias = "Given | Iterable[Any] | Mapping[str, Any]"
Thresholds: TypeAlias = "Mapping[str, float] | None"


class Model:
    """A trained network, with its classes and its preprocessing. `load` makes one."""

    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        self.path = path
        self._overrides = overrides
        self._checkpoint = read_checkpoint(path, for_resuming=False)
        require_plugins(self._checkpoint.record, path.parent)
        self.signature = self._checkpoint.record.signature
        if any(override.startswith("data.size=") for override in overrides) and self.job.data.size:
            self.signature = change_input_size(self.job, self.signature, self.job.data.size)
        for key in {override.partition("=")[0] for override in overrides}.intersection(DETECTION_SETTINGS):
            self._change_task(key.removeprefix("task."))
        self.classes = list(self.signature.task.names)
        self.preprocessing = self.signature.preprocessing

    def _change_task(self, key: str) -> None:
        """Copy a setting from the job, which has validated it, to the trained task."""
        if not isinstance(task := self.signature.task, Detection):
            raise InputError(f"task.{key} applies only to detection, and this model does {task.type}.")
        ((name, head),) = self.job.heads.items()
        changed = task.model_copy(update={key: getattr(head.task, key)})
        self.signature = self.signature.model_copy(update={"outputs": {name: changed}})

    def __repr__(self) -> str:
        tasks = ", ".join(task.type for task in self.signature.outputs.values())
        return f"<Model for {tasks}, from {self.path}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process has the weights, and opens a device of its own."""
        remade = {name for name, value in vars(Model).items() if isinstance(value, cached_property)}
        return {name: value for name, value in vars(self).items() if name not in remade}

    @cached_property
    def job(self) -> Job:
        """The job as it was trained, except that any device will do unless the job asked for the CPU."""
        record = self._checkpoint.record
        require_plugins(record, self.path.parent)  # This may be a copy in another process.
        on_host = record.job["device"] in ("cpu", "reference")
        kept = {key: record.job[key] if on_host else "auto" for key in ("device", "precision")}
        try:
            return parse_recorded_job(record, self._overrides, **kept, threads="auto", memory={})
        except InputError:
            require_known_types(record, self.path)  # If this passes, the overrides are at fault.
            raise

    @property
    def run_files(self) -> list[Path]:
        """The run's own files, its data and its first weights. No output may replace one of them."""
        job = self._checkpoint.record.job
        sources = [job["data"].get(split) for split in ("train", "val", "test")]
        given = [Path(str(path)) for path in (*sources, job["model"].get("weights")) if path]
        return [self.path, *RunFolder(self.path.parent).contents, *given]

    def predict(
        self, images: Inputs, top: int | None = None, *, tta: bool = False, thresholds: Thresholds = None
    ) -> list[Any]:
        """Return an answer for each sample. A classifier gives its `top` likeliest classes, by default 3.

        `images` is a file, a folder, a list of files, folders, Pillow images or (H, W[, C]) arrays, or one
        (N, H, W[, C]) array. They are resized and normalised as in training. It may also be a CSV or .npz
        file like the training data, or a mapping from the names of several inputs. A table's rows are lists
        or arrays in the features' order, or dicts or a data frame with their names.

        `tta` averages the network's outputs over the job's flips. `thresholds` maps a class to the
        probability from which on it is answered.
        """
        return list(self.predictions(images, top, tta=tta, thresholds=thresholds))

    def predictions(
        self, images: Inputs, top: int | None = None, *, tta: bool = False, thresholds: Thresholds = None
    ) -> Iterator[Answer]:
        """Yield the answers of `predict` one at a time, so that few of them are in memory."""
        predict = self._prepare_prediction(top, tta, thresholds)
        return (answer for samples in self._load_inputs(images) for answer in predict(samples))

    def explain(
        self, images: Inputs, top: int | None = None, *, tta: bool = False, thresholds: Thresholds = None
    ) -> Iterator[Explanation]:
        """Yield the answers of `predict`, each with a Grad-CAM picture of the first class that it names."""
        from cnnctl.api.explanations import explain_answers

        predict, grad_cam = self._prepare_prediction(top, tta, thresholds), self._grad_cam
        return (
            explanation
            for samples in self._load_inputs(images)
            for explanation in explain_answers(list(predict(samples)), samples, self.signature, grad_cam)
        )

    def draw(self, images: Inputs, *, tta: bool = False, thresholds: Thresholds = None) -> Iterator[Drawing]:
        """Yield a detector's answers, each with a picture of its boxes on the image."""
        from cnnctl.api.drawings import assign_colours, draw_answers

        colours, predict = assign_colours(self.signature), self._prepare_prediction(None, tta, thresholds)
        return (
            drawing
            for samples in self._load_inputs(images)
            for drawing in draw_answers(predict(samples), samples, self.signature, colours)
        )

    def embed(self, images: Inputs) -> Embeddings:
        """Return the features before the head, for samples in any form that `predict` takes.

        A similarity model also takes single images, and gives the features that it would compare.
        """
        from cnnctl.api.embeddings import Embeddings

        read = load_pair_members if isinstance(self.signature.task, Similarity) else load_inputs
        paths, features = list[str](), []
        for samples in read(images, self.signature, self._columns, self.job.data):
            paths += map(samples.name, samples.rows.tolist())
            features.append(self._embedder.embed(samples))
        return Embeddings(paths, np.concatenate(features), self.run_files)

    def evaluate(self, data: PathLike | None = None, *, tta: bool = False) -> Evaluation:
        """Score labelled `data`, in any form that a job takes, or else the run's validation data."""
        forward = self._choose_forward(tta)
        samples = self._load_validation() if data is None else self._load_labelled(data)
        inputs = self.run_files if data is None else [*self.run_files, Path(data)]
        scorer = self.job.make_scorer(self.signature.outputs)
        result = evaluate(forward, samples, self.signature, scorer, inputs)
        if data is None:  # Training has already checked its own validation data.
            return result
        return replace(result, trained=int(self._checkpoint.weights.trained_on.flag(samples).sum()))

    def inspect(self, image: Inputs, layers: str | Sequence[str] = ()) -> list[FeatureMap]:
        """Return the outputs of these layers, or of all layers, for one image."""
        layers = [layers] if isinstance(layers, str) else layers
        types = {str(layer.name): layer.type for layer in walk_layers(self.job.model.resolved_layers)}
        if missing := [name for name in layers if name not in types]:
            raise InputError(describe_unknown("layer", missing[0], types))
        blocks = self._load_inputs(image)
        samples = next(blocks)
        if len(samples) > 1 or next(blocks, None):
            raise InputError("inspect takes one image, not several. Name one file.")
        maps = self._network.compute_feature_maps(samples, layers or types)
        return [FeatureMap(name, types[name], values) for name, values in maps.items()]

    def export(self, path: PathLike, *, fixed_size: bool = False) -> list[str]:
        """Write the model in the format that the file's extension names, and return notes about it.

        An existing file is replaced only if it is empty, or if it is an earlier export. An ONNX model
        takes images of any size that the network allows, unless `fixed_size` is set.
        """
        return export(self._make_exported_checkpoint(), Path(path), self.run_files, fixed_size)

    def export_int8(self, path: PathLike, *, fixed_size: bool = False) -> Quantization:
        """Write an ONNX model in INT8, and return its scores and speed beside those of the float32 model.

        It is calibrated on training samples, so the run's data must be unchanged.
        """
        load = partial(self._load_run_data, "INT8 needs that data for its calibration.")
        return export_int8(
            self._make_exported_checkpoint(), Path(path), load, self.job, self.run_files, fixed_size
        )

    def _make_exported_checkpoint(self) -> Checkpoint:
        record = self._checkpoint.record.model_copy(update={"signature": self.signature})
        return replace(self._checkpoint, record=record)

    def _prepare_prediction(
        self, top: int | None, tta: bool, thresholds: Thresholds
    ) -> Callable[[Samples], Iterator[Answer]]:
        """Check the options of `predict`, and return the function that answers a block of samples."""
        if top is not None and top < 1:
            raise InputError(f"top is {top}; it must be at least 1")
        if top and not any(isinstance(task, Classification) for task in self.signature.outputs.values()):
            raise InputError(
                f"top applies only to classification, and this model does {self.signature.task.type}."
            )
        signature, forward = apply_thresholds(self.signature, thresholds or {}), self._choose_forward(tta)
        return lambda samples: make_predictions(forward(samples), samples, signature, top or DEFAULT_TOP)

    def _choose_forward(self, tta: bool) -> Forward:
        if tta:
            from cnnctl.training.step.flips import require_flips

            require_flips(self.job, self.signature)
        return partial(self._forward, tta=tta)

    def _forward(self, samples: Samples, tta: bool) -> Iterator[Batch]:
        return (self._flipped_network if tta else self._network).forward(samples)

    @property
    def _parts(self) -> tuple[Job, Signature, Arrays, str]:
        """The arguments from which each way of running the network is built."""
        return self.job, self.signature, self._checkpoint.weights.tensors, self._checkpoint.record.platform

    @cached_property
    def _network(self) -> TrainedNetwork:
        return TrainedNetwork(*self._parts)

    @cached_property
    def _flipped_network(self) -> TrainedNetwork:
        from cnnctl.training.step.flips import FlippedInference

        return TrainedNetwork(*self._parts, FlippedInference)

    @cached_property
    def _embedder(self) -> Embedder:
        from cnnctl.training.embedding import Embedder

        return Embedder(*self._parts)

    @cached_property
    def _grad_cam(self) -> GradCam:
        from cnnctl.api.explanations import choose_explained_output
        from cnnctl.training.grad_cam import GradCam

        return GradCam(*self._parts, output=choose_explained_output(self.signature))

    @cached_property
    def _columns(self) -> Columns:
        return replace(choose_columns(self.job.data, self.job.targets, self.signature), group=None)

    def _load_inputs(self, images: Inputs) -> Iterator[Samples]:
        return load_inputs(images, self.signature, self._columns, self.job.data)

    def _load_labelled(self, data: PathLike, whole: bool = False) -> Samples:
        if not isinstance(data, str | os.PathLike):
            raise InputError("evaluate takes a path. Save arrays with numpy.savez('data.npz', x=x, y=y).")
        source = data if isinstance(data, str) else Path(data)  # Text may be a name such as cifar10.
        return load_samples(source, self.signature, self._columns, self.job.data.unreadable, whole=whole)

    def _load_validation(self) -> Samples:
        spec, remedy = self.job.data, "Name the data to score: cnnctl evaluate RUN DATA."
        if spec.val == "none":
            raise InputError(f"{self.path} was trained without validation data. {remedy}")
        split = self._checkpoint.split
        if not isinstance(spec.val, float) and (split is None or split.other_sides is None):
            return self._load_labelled(spec.val, whole=True)
        samples = self._load_run_data(remedy).val
        if samples is None:
            raise InputError(f"{self.path} was trained without validation data. {remedy}")
        return samples

    def _load_run_data(self, remedy: str) -> Data:
        """Refuse data that has changed, because its split could hold samples that trained the model."""
        spec, record, split = self.job.data, self._checkpoint.record, read_split(self._checkpoint, self.path)
        data = load_data(spec, record.signature, outputs=self.job.targets, earlier=split)
        if data.fingerprint != record.data_fingerprint:
            raise InputError(f"{spec.train} has changed since training, so its split is lost. {remedy}")
        if self.signature.inputs == record.signature.inputs:
            return data
        # The fingerprint holds only at the trained size, so the same samples are now read at the other one.
        return load_data(spec, self.signature, outputs=self.job.targets, earlier=data.split_record)


def load(run: PathLike, overrides: Overrides = ()) -> Model:
    """Open a checkpoint, or the best checkpoint of a run.

    `overrides` may set the device, the precision, the threads and the memory. With `data.size`, a fully
    convolutional network runs at another size than the one that it was trained at. A detector also takes
    `task.min_score`, `task.max_overlap`, `task.max_boxes` and `task.other_classes`.
    """
    overrides = as_settings(overrides)
    for override in overrides:
        if override.partition("=")[0] not in (*SETTINGS, *DETECTION_SETTINGS):
            raise InputError(
                f"{override!r} cannot apply to a trained model; only {', '.join(SETTINGS)} can, and a "
                f"detector's {', '.join(DETECTION_SETTINGS)}"
            )
    return Model(find_checkpoint(Path(run)), overrides)
