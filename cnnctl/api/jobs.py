"""Trains a job, checks it, or times its step."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cnnctl.api.arguments import JobLike, Overrides, PathLike, as_job
from cnnctl.cache import get_cache_folder
from cnnctl.compiler.planner import LEVELS
from cnnctl.data import Data, DataChecks, audit
from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.layers import LayerSummary
from cnnctl.report.batch import draw_batch
from cnnctl.report.events import Events
from cnnctl.report.page import render
from cnnctl.training.parallel.placement import make_one_worker_job
from cnnctl.training.parallel.running import run_on_workers
from cnnctl.training.preparation import prepare
from cnnctl.training.run import Run
from cnnctl.training.step.executor import LocalExecutor
from cnnctl.training.step.planner import StepPlanner
from cnnctl.training.step.timing import measure_layer_seconds, measure_step_seconds
from cnnctl.training.step.trainer import Trainer
from cnnctl.training.storage.files import write_output
from cnnctl.training.storage.outputs import OutputFile
from cnnctl.training.summary import JobSummary, summarise_job
from cnnctl.training.tuning import choose_algorithms
from cnnctl.training.watcher import Watcher


@dataclass(frozen=True)
class Check:
    """What `check` has found out about a job and its data."""

    job: Job
    data: Data
    summary: JobSummary
    audit: DataChecks
    planner: StepPlanner

    def __repr__(self) -> str:
        return f"Check(parameters={self.parameters}, flops={self.flops}, memory={self.memory})"

    @property
    def layers(self) -> list[LayerSummary]:
        return self.summary.layers

    @property
    def parameters(self) -> int:
        return self.summary.parameters

    @property
    def flops(self) -> int:
        """The operations of the convolutions and dense layers in one sample's forward pass."""
        return sum(layer.flops for layer in self.layers)

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of device memory that training needs at each memory level."""
        return {str(level): self.planner.count_bytes_at(level) for level in LEVELS}

    @property
    def has_images(self) -> bool:
        return not self.data.preprocessing.is_rows

    def write_picture(self, path: PathLike | None = None) -> Path:
        """Draw a training batch as the network sees it, into a new PNG file or else into the cache."""
        if not self.has_images:
            raise InputError("the samples are rows of features, so there is no picture of them to write.")
        if path:
            check_picture_path(Path(path))
        path = Path(path) if path else get_cache_folder("batches") / f"{self.job.name}.png"
        write_output(path, draw_batch(self.job, self.data))
        return path

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"counts": self.audit.counts, "unreadable": self.audit.unreadable}
        for key, sets in (("duplicates", self.audit.duplicates), ("conflicts", self.audit.conflicts)):
            data[key] = [[copy._asdict() for copy in copies] for copies in sets]
        data["near_copies"] = [near._asdict() for near in self.audit.near_copies]
        return {"parameters": self.parameters, "flops": self.flops, "memory": self.memory, "data": data}


@dataclass(frozen=True)
class Benchmark:
    """The times that `bench` has measured."""

    summary: JobSummary = field(repr=False)
    step_ms: float
    layers: dict[str, float]  # These are each layer's milliseconds, forward and backward together.

    @property
    def images_per_second(self) -> float:
        return self.summary.batching.size * 1000 / self.step_ms

    def to_json(self) -> dict[str, Any]:
        layers = [{"layer": name, "time_ms": ms} for name, ms in self.layers.items()]
        return {"step_ms": self.step_ms, "images_per_second": self.images_per_second, "layers": layers}


def train(
    job: JobLike,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    watcher: Watcher | None = None,
) -> Run:
    """Train a job, given as a file or a dict, with `overrides` such as {"train.epochs": 3}.

    The run goes to `out`, or else to a new folder under runs/. With `resume` it continues from the
    checkpoint there, if there is one. Raises InputError for a mistake in the job or the data, RunError if
    training fails, and Interrupted, once a checkpoint is saved, after Ctrl-C, SIGTERM or SIGUSR1.
    """
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    with contextlib.ExitStack() as stack:
        watcher = watcher or Watcher()
        if tensorboard:
            watcher = stack.enter_context(contextlib.closing(Events(watcher)))
        return run_on_workers(
            as_job(job, overrides), None if out is None else Path(out), resume, watcher, render
        )


def check(job: JobLike, overrides: Overrides = (), *, watcher: Watcher | None = None) -> Check:
    """Validate a job and its data, without compiling or allocating anything."""
    watcher = watcher or Watcher()
    job = as_job(job, overrides)
    step, planner, _ = prepare(job, watcher)
    plans = planner.plan()
    if job.memory.limit and plans.device_bytes > job.memory.limit:
        planner.require_room(plans)
    if shortage := planner.describe_shortage(plans):
        watcher.note(shortage)  # This is not an error, because the job may be meant for a larger machine.
    return Check(job, step.data, summarise_job(step, plans), audit(step.data), planner)


def check_picture_path(path: Path) -> None:
    """Refuse a path that `Check.write_picture` cannot write, or where it would replace a file."""
    if path.exists() or path.suffix.lower() != ".png":
        raise InputError(f"{path}: the picture needs a new file, with a name that ends in .png.")
    OutputFile(path, "check", is_own=lambda _: False).check()


def bench(job: JobLike, overrides: Overrides = (), *, watcher: Watcher | None = None) -> Benchmark:
    """Time the step that `train` would run."""
    watcher = watcher or Watcher()
    job = make_one_worker_job(as_job(job, overrides), watcher)
    step, planner, weights = prepare(job, watcher)
    plans = choose_algorithms(planner, {}, job.tune.budget, watcher)
    executor = LocalExecutor(step, plans)
    trainer = Trainer(step, executor)
    trainer.start(weights)
    step_ms = measure_step_seconds(trainer) * 1000
    layer_ms = {name: seconds * 1000 for name, seconds in measure_layer_seconds(trainer, executor).items()}
    return Benchmark(summarise_job(step, plans), step_ms, layer_ms)
