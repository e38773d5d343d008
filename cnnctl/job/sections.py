"""The `Job` class, and the rules that involve more than one of its sections."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from cnnctl.data.spec import DataSpec
from cnnctl.job.memory import MemorySpec
from cnnctl.job.model import ModelSpec, add_decoder
from cnnctl.job.outputs import MAX_OUTPUTS, OutputSpec, check_loss_fits_task, fill_task_and_loss, get_type
from cnnctl.job.parallel import ParallelSpec
from cnnctl.job.plugins import PluginFiles
from cnnctl.job.strides import check_detector_strides
from cnnctl.job.sweep import SweepSpec
from cnnctl.job.train import TrainSpec
from cnnctl.job.tune import TuneSpec
from cnnctl.layers import OUTPUT, Loss, check_wiring
from cnnctl.layers.base import Name
from cnnctl.layers.wiring import find_output_layers
from cnnctl.optim import Optimizer, Schedule
from cnnctl.spec import Spec, describe_unknown, make_field_error
from cnnctl.tasks import Scorer, Task


class Job(Spec):
    """A job holds every setting of a run."""

    name: str = Field(
        "job",
        max_length=200,
        description="The name of the run folder. The default is the job file's name without its suffix.",
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description="Seeds the initial weights, the order of the samples, augmentation and dropout.",
    )
    device: str = Field(
        "auto", description="The device to run on: `auto`, `cpu`, `cuda[:N]` or `opencl[:N]`."
    )
    precision: Literal["auto", "float32", "bfloat16", "float16", "float64"] = Field(
        "auto",
        description="The number type of the feature maps. `auto` is bfloat16 for images on a GPU that "
        "supports it, and float32 otherwise.",
    )
    threads: Literal["auto"] | Annotated[int, Field(gt=0, le=4096)] = Field(
        "auto",
        description="The number of CPU threads. `auto` uses every core that the process is allowed, and "
        "respects a container's CPU quota.",
    )
    memory: MemorySpec = Field(MemorySpec.model_validate({}), description="How much memory the run uses.")
    tune: TuneSpec = Field(TuneSpec.model_validate({}), description="Which convolution algorithms may run.")
    parallel: ParallelSpec = Field(
        ParallelSpec.model_validate({}), description="How several processes, GPUs or machines share the run."
    )
    plugins: PluginFiles = Field(
        (),
        description="Python files that define types of your own. Each runs only if the command allows it "
        "with `--plugin FILE`.",
    )
    data: DataSpec = Field(
        description="Where the samples are, and how they are split, resized and augmented."
    )
    model: ModelSpec = Field(description="The network and its initial weights.")
    task: Task | None = Field(
        None,
        description="What the network's output means. The default is the task that the loss is meant for.",
    )
    loss: Loss | None = Field(
        None, description="What training minimises. The default is the usual loss for the task."
    )
    outputs: Annotated[dict[Name, OutputSpec], Field(min_length=1, max_length=MAX_OUTPUTS)] | None = Field(
        None,
        description="For a network with several outputs, this gives each one's task, loss and targets. The "
        "keys are the names of the output layers.",
    )
    optimizer: Optimizer = Field(Optimizer.parse("adamw"), description="How the weights are updated.")
    schedule: Schedule = Field(
        Schedule.parse("constant"), description="How the learning rate changes during the run."
    )
    train: TrainSpec = Field(
        TrainSpec.model_validate({}), description="How long to train, and with what batch size."
    )
    # It is no setting of a run, so it is left out wherever a job is written or recorded.
    sweep: SweepSpec | None = Field(None, exclude=True, description="What `cnnctl sweep` searches.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not name.strip(". ") or re.search(r"[/\\\x00-\x1f\x7f-\x9f]", name):
            raise ValueError("this names the run's folder, so it cannot be blank or contain slashes.")
        return name

    @field_validator("device")
    @classmethod
    def _check_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|reference|(cuda|opencl)(:[0-9]{1,4})?", name):
            examples = ["auto", "cpu", "cuda", "cuda:0", "opencl", "opencl:0"]
            raise ValueError(describe_unknown("device", name, examples))
        return name

    @field_validator("optimizer", "schedule", mode="before")
    @classmethod
    def _add_default_type(cls, given: Any, info: ValidationInfo) -> Any:
        """Let `optimizer: {lr: 0.01}` change a setting of the default optimizer, without naming it."""
        default = cls.model_fields[str(info.field_name)].default
        return {"type": default.type, **given} if isinstance(given, dict) else given

    _check_loss = field_validator("loss")(check_loss_fits_task)

    @model_validator(mode="before")
    @classmethod
    def _fill_task_and_loss(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("outputs") is not None:
            return given
        filled = fill_task_and_loss(given)
        if "model" in filled:
            filled["model"] = add_decoder(filled["model"], get_type(filled["task"]))
        return filled

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        if not self.outputs:
            return self
        single_output_settings = {"task": self.task, "loss": self.loss, "data.label": self.data.label}
        if misplaced := [key for key, value in single_output_settings.items() if value]:
            path = misplaced[0].split(".")
            raise make_field_error(f"with `outputs`, give each output its own {path[-1]} there.", *path)
        unlabelled = [name for name, output in self.outputs.items() if not output.label]
        if unlabelled and len(self.outputs) > 1:
            problem = "name the column or array of its targets, as in label: species."
            raise make_field_error(problem, "outputs", unlabelled[0])
        return self

    @model_validator(mode="after")
    def _check_settings_fit_tasks(self) -> Self:
        for head in self.heads.values():
            if problem := head.task.kind.find_resize_problem(self.data.resize):
                raise make_field_error(problem, "data", "resize")
        metrics = self.make_scorer().metrics
        if self.train.monitor != "auto" and self.train.monitor not in metrics:
            raise make_field_error(
                describe_unknown("metric", self.train.monitor, metrics), "train", "monitor"
            )
        return self

    @property
    def monitor(self) -> str:
        """The validation metric that picks the best epoch."""
        return self.make_scorer().monitor if self.train.monitor == "auto" else self.train.monitor

    @cached_property
    def heads(self) -> dict[str, OutputSpec]:
        """Every output by name, whether the job lists `outputs` or has just one.

        Each task has the defaults filled in that depend on its loss and its last layer.
        """
        single = {"task": self.task, "loss": self.loss, "label": self.data.label}
        heads = dict(self.outputs or {OUTPUT: OutputSpec.model_validate(single)})
        layers = self.model.resolved_layers
        check_wiring(layers, list(self.data.input_columns), heads)
        check_detector_strides(layers)
        for name, last_layer in find_output_layers(layers, heads).items():
            try:
                task = heads[name].task.resolve_defaults(heads[name].loss, last_layer)
            except ValueError as problem:
                raise make_field_error(str(problem), "model", "layers") from None
            heads[name] = heads[name].model_copy(update={"task": task})
        return heads

    @property
    def targets(self) -> dict[str, tuple[Task, tuple[str, ...]]]:
        """Each output's task, and the columns that hold its targets."""
        return {name: (head.task, head.label or ()) for name, head in self.heads.items()}

    def make_scorer(self, tasks: Mapping[str, Task] | None = None) -> Scorer:
        """Make the scorer of all outputs. Pass the `tasks` of the loaded data, which know their classes."""
        tasks = tasks or {name: head.task for name, head in self.heads.items()}
        return Scorer(tasks, {name: head.weight for name, head in self.heads.items()})
