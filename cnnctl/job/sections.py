"""What a job says, apart from its data and its training loop."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ByteSize, Field, ValidationInfo, field_validator, model_validator

from cnnctl.data.spec import DataSpec
from cnnctl.job.outputs import MAX_OUTPUTS, OutputSpec, fitting, with_task_and_loss
from cnnctl.job.parallel import ParallelSpec
from cnnctl.job.train import TrainSpec
from cnnctl.job.tune import TuneSpec
from cnnctl.job.zoo import zoo_entry, zoo_names
from cnnctl.layers import OUTPUT, Layer, Learned, Loss, check_wiring, flatten, resolve
from cnnctl.layers.base import Multiplier, Name
from cnnctl.layers.wiring import output_layers, transformed
from cnnctl.optim import Optimizer, Schedule
from cnnctl.spec import Spec, absolute, mistake, unknown
from cnnctl.tasks import Scorer, Task

Patterns = Annotated[dict[Annotated[str, Field(max_length=200)], Multiplier], Field(max_length=100)]


class MemorySpec(Spec):
    """How feature maps are placed, and the most device memory that the step may take."""

    level: Literal["auto", 1, 2, 3] = "auto"
    limit: Annotated[ByteSize, Field(gt=0)] | None = Field(None, description="Bytes, or a size such as 2GiB.")

    @model_validator(mode="before")
    @classmethod
    def _bare_level(cls, given: Any) -> Any:
        return {"level": given} if isinstance(given, str | int) else given


class ModelSpec(Spec):
    """The network, as `layers` or as a `zoo` name, and the weights that it starts from."""

    zoo: str | None = None
    layers: Annotated[tuple[Layer, ...], Field(min_length=1)] | None = None
    weights: str | Path | None = Field(None, description="A weights file, a run, or hf:OWNER/NAME.")
    partial: bool = Field(False, description="Accept weights that lack or mismatch tensors outside the head.")
    lr_mult: Patterns = Field({}, description="Learning-rate multipliers by name pattern; 0 freezes.")
    decay_mult: Patterns = Field({}, description="Weight-decay multipliers by name pattern.")

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, given: Any) -> Any:
        return {"zoo": given} if isinstance(given, str) else given

    @field_validator("zoo")
    @classmethod
    def _exists(cls, name: str | None) -> str | None:
        if name is not None and name not in zoo_names():
            raise ValueError(unknown("zoo network", name, zoo_names()))
        return name

    @field_validator("layers")
    @classmethod
    def _resolved(cls, layers: tuple[Layer, ...] | None) -> tuple[Layer, ...] | None:
        return layers and resolve(layers)

    @field_validator("weights", mode="plain", json_schema_input_type=str | None)
    @classmethod
    def _located(cls, given: Any) -> str | Path | None:
        """A hub name stays text; anything else is a path."""
        if given is None:
            return None
        if not isinstance(given, str | Path):
            raise ValueError("expected a path, or a name such as hf:timm/resnet18.a1_in1k")
        return str(given) if str(given).startswith("hf:") else absolute(given)

    @model_validator(mode="after")
    def _every_setting_applies(self) -> Self:
        if (self.zoo is None) == (self.layers is None):
            raise mistake("give either `layers` or `zoo`, such as zoo: resnet18")
        if self.partial and not self.weights:
            raise mistake("partial applies only with `weights`", "partial")
        owners = [
            layer for layer in flatten(self._written()) if isinstance(layer, Learned) and not layer.share
        ]
        names = [f"{layer.name}.{role}" for layer in owners for role in layer.roles]
        for key in ("lr_mult", "decay_mult"):
            for pattern in getattr(self, key):
                if not any(_matches(name, pattern) for name in names):
                    problem = unknown("name", pattern, [str(layer.name) for layer in owners])
                    raise mistake(f"no parameter matches: {problem}", key, pattern)
        return self

    @property
    def resolved_layers(self) -> tuple[Layer, ...]:
        """The layers, all named, with the multipliers that the patterns give them."""
        return transformed(self._written(), self._with_multipliers)

    def _written(self) -> tuple[Layer, ...]:
        return self.layers or resolve(zoo_entry(str(self.zoo)).layers)

    def _with_multipliers(self, layer: Layer) -> Layer:
        if not isinstance(layer, Learned) or layer.share or not (self.lr_mult or self.decay_mult):
            return layer
        rates, decays = {}, {}
        for role in layer.roles:
            rate, decay = layer.multipliers(role)
            rates[role] = _by_pattern(self.lr_mult, f"{layer.name}.{role}", rate)
            decays[role] = _by_pattern(self.decay_mult, f"{layer.name}.{role}", decay)
        return layer.model_copy(update={"lr_mult": rates, "decay_mult": decays})


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _by_pattern(patterns: dict[str, float], name: str, default: float) -> float:
    """The longest pattern wins, so the order of a mapping's keys never matters."""
    matching = [(len(pattern), pattern) for pattern in patterns if _matches(name, pattern)]
    return patterns[max(matching)[1]] if matching else default


class Job(Spec):
    """Everything that decides a run."""

    name: str = Field("job", max_length=200, description="Names the run folder. By default the file's stem.")
    seed: int = Field(0, ge=0, lt=2**32)
    device: str = Field("auto", description="auto, cpu, cuda[:N] or opencl[:N].")
    precision: Literal["auto", "float32", "bfloat16", "float16", "float64"] = "auto"
    threads: Literal["auto"] | Annotated[int, Field(gt=0, le=4096)] = "auto"
    memory: MemorySpec = MemorySpec.model_validate({})
    tune: TuneSpec = TuneSpec.model_validate({})
    parallel: ParallelSpec = ParallelSpec.model_validate({})
    data: DataSpec
    model: ModelSpec
    task: Task | None = Field(None, description="What the output means. By default, what the loss is for.")
    loss: Loss | None = Field(None, description="By default the task's usual one.")
    outputs: Annotated[dict[Name, OutputSpec], Field(min_length=1, max_length=MAX_OUTPUTS)] | None = Field(
        None, description="For several outputs: each one's task, loss and targets, by its layer's name."
    )
    optimizer: Optimizer = Optimizer.parse("adamw")
    schedule: Schedule = Schedule.parse("constant")
    train: TrainSpec = TrainSpec.model_validate({})

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        if not name.strip(". ") or re.search(r"[/\\\x00-\x1f\x7f-\x9f]", name):
            raise ValueError("it names the run's folder, so it cannot be blank or hold slashes")
        return name

    @field_validator("device")
    @classmethod
    def _names_a_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|reference|(cuda|opencl)(:[0-9]{1,4})?", name):
            raise ValueError(unknown("device", name, ["auto", "cpu", "cuda", "cuda:0", "opencl", "opencl:0"]))
        return name

    @field_validator("optimizer", "schedule", mode="before")
    @classmethod
    def _default_type(cls, given: Any, info: ValidationInfo) -> Any:
        default = cls.model_fields[str(info.field_name)].default
        return {"type": default.type, **given} if isinstance(given, dict) else given

    _fitting = field_validator("loss")(fitting)

    @model_validator(mode="before")
    @classmethod
    def _task_and_loss(cls, given: Any) -> Any:
        return (
            with_task_and_loss(given) if isinstance(given, dict) and given.get("outputs") is None else given
        )

    @model_validator(mode="after")
    def _outputs_fit(self) -> Self:
        for where, value in (
            (["task"], self.task),
            (["loss"], self.loss),
            (["data", "label"], self.data.label),
        ):
            if self.outputs and value:
                raise mistake(f"with `outputs`, give each output its own {where[-1]} there", *where)
        for name in (
            name for name, own in (self.outputs or {}).items() if not own.label and len(self.heads) > 1
        ):
            raise mistake("name the column or array of its targets, as in label: species", "outputs", name)
        per_pixel = [head.task.per_pixel for head in self.heads.values()]
        if self.data.resize == "patch" and not all(per_pixel):
            raise mistake("patch applies only to segmentation", "data", "resize")
        if self.data.resize == "crop" and any(per_pixel):
            raise mistake(
                "crop would leave part of each mask out; use stretch, pad or patch", "data", "resize"
            )
        if self.train.monitor not in ("auto", *(metrics := self.scorer().metrics)):
            raise mistake(unknown("metric", self.train.monitor, metrics), "train", "monitor")
        return self

    @cached_property
    def heads(self) -> dict[str, OutputSpec]:
        """Each output, however the job wrote it, with the defaults that follow from the model."""
        alone = {"task": self.task, "loss": self.loss, "label": self.data.label}
        heads = dict(self.outputs or {OUTPUT: OutputSpec.model_validate(alone)})
        layers = self.model.resolved_layers
        check_wiring(layers, [*self.data.input_columns], heads)
        for name, last in output_layers(layers, heads).items():
            try:
                heads[name] = heads[name].model_copy(
                    update={"task": heads[name].task.settled(heads[name].loss, last)}
                )
            except ValueError as problem:
                raise mistake(str(problem), "model", "layers") from None
        return heads

    @property
    def targets(self) -> dict[str, tuple[Task, tuple[str, ...]]]:
        """What to read for each output, and from which columns."""
        return {name: (head.task, head.label or ()) for name, head in self.heads.items()}

    def scorer(self, tasks: Mapping[str, Task] | None = None) -> Scorer:
        """With the tasks as the data has completed them."""
        tasks = tasks or {name: head.task for name, head in self.heads.items()}
        return Scorer(tasks, {name: head.weight for name, head in self.heads.items()})
