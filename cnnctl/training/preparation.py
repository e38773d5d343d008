"""Reads a job's data and first weights, and builds its step. Every mistake in them shows here."""

from __future__ import annotations

from typing import NamedTuple

from cnnctl.backends.base import Backend
from cnnctl.data import Data, Signature, download, load_data
from cnnctl.data.split import SplitRecord, TrainedOn
from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.job.train import TrainSpec
from cnnctl.layers.norms import BatchNorm
from cnnctl.layers.wiring import index_by_name
from cnnctl.training.pretrained import get_expected_input, match_weights, read_pretrained
from cnnctl.training.splits import read_trained_on
from cnnctl.training.step.device import select_backend
from cnnctl.training.step.planner import StepPlanner
from cnnctl.training.step.program import Step
from cnnctl.training.storage.checkpoint import Arrays, Weights
from cnnctl.training.watcher import Watcher
from cnnctl.training.whitening import compute_whitening_filters
from cnnctl.units import format_bytes


class PreparedJob(NamedTuple):
    step: Step
    planner: StepPlanner
    weights: Arrays  # These first weights come from a file or the data. All others are drawn at random.


def prepare(
    job: Job,
    watcher: Watcher,
    backend: Backend | None = None,
    rank: int = 0,
    signature: Signature | None = None,
    split: SplitRecord | None = None,
) -> PreparedJob:
    """Do everything that comes before compiling, for the worker numbered `rank`.

    A run that has already begun passes its `signature` and its `split`. The signature holds all that the
    first weights said about the input, so those weights are not read again.
    """
    backend = backend or select_backend(job)
    pretrained = None if signature else read_pretrained(job, watcher)
    data = load_job_data(job, pretrained, watcher, signature, split)
    step, weights = build_step(job, data, pretrained, backend, watcher, rank, is_new=signature is None)
    return PreparedJob(step, StepPlanner(step, backend), weights)


def load_job_data(
    job: Job,
    pretrained: Weights | None,
    watcher: Watcher,
    signature: Signature | None = None,
    split: SplitRecord | TrainedOn | None = None,
) -> Data:
    """Load the data as the first weights expect it. Unless a `split` is given, draw one that suits them."""
    download(job.data, watcher.downloaded)
    if split is None and pretrained:
        split = read_trained_on(pretrained, job.model.weights)
    data = load_data(
        job.data, signature or get_expected_input(pretrained), watcher.decoded, job.targets, split
    )
    for note in data.notes:
        watcher.note(note)
    return data


def build_step(
    job: Job,
    data: Data,
    pretrained: Weights | None,
    backend: Backend,
    watcher: Watcher,
    rank: int = 0,
    is_new: bool = True,
) -> tuple[Step, Arrays]:
    """Trace the step. For a new run, also return the first weights that are not drawn at random."""
    if remark := job.schedule.check_warmup(job.train.epochs):
        watcher.note(remark)
    _require_validation(job.train, data)

    step = Step(job, data, backend, rank)
    if cache := step.feature_cache:
        watcher.note(
            f"The frozen layers up to {list(cache.outputs)[-1]!r} run once for each sample, and not in every "
            f"epoch. Their outputs take {format_bytes(cache.nbytes)}."
        )
    if not is_new:
        return step, {}
    _refuse_norms_of_one_value(job, step)
    whitening = compute_whitening_filters(job, data, step.network)
    if pretrained is None:
        return step, whitening
    matched = match_weights(pretrained, step.network, data.signature, job)
    watcher.note(matched.note)
    return step, {**whitening, **matched.tensors}


def _require_validation(train: TrainSpec, data: Data) -> None:
    if data.val is None and (train.monitor != "auto" or train.patience is not None):
        key = "monitor" if train.monitor != "auto" else "patience"
        raise InputError(f"train.{key} needs validation data, and data.val is none. Drop one of the two.")


def _refuse_norms_of_one_value(job: Job, step: Step) -> None:
    """A batch norm that sees one value gives its bias whatever the input, so nothing before it can learn."""
    rows = step.batching.stride if job.parallel.batch_norm == "all" else step.batching.rows
    if rows > 1:
        return
    layers = index_by_name(job.model.resolved_layers)
    for summary in step.network.summary:
        layer = layers.get(summary.name)
        if not isinstance(layer, BatchNorm) or summary.output.shape[1:3] != (1, 1):
            continue
        owner = layers[layer.share] if layer.share else layer
        if isinstance(owner, BatchNorm) and owner.is_trainable:
            raise InputError(
                f"{layer.origin}{summary.name!r} would take its statistics from one value, because its input "
                "is 1x1 and the device sees one sample at a time. Raise train.batch_size or "
                "train.micro_batch, freeze the layer, or use layer_norm."
            )
