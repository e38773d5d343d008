"""The job's `train:` section."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cnnctl.spec import Spec

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", value)
    if match is None:
        raise ValueError("write a duration as seconds, or with a unit: 90s, 30m, 2h or 1.5d")
    return float(match[1]) * SECONDS_PER_UNIT[match[2]]


Seconds = Annotated[float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=float | str)]
Rows = Annotated[int, Field(gt=0, le=2**24)]


class TrainSpec(Spec):
    """How long to train, in what batches, and which epoch counts as the best."""

    epochs: int = Field(10, gt=0, le=10**7)
    batch_size: Rows | Literal["full"] = Field(128, description="Samples per update; full means all.")
    micro_batch: Rows | None = Field(
        None, description="Samples per pass. Gradients add up over a batch's passes, which saves memory."
    )
    ema: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Decay per step of the averaged weights that are validated and exported.",
    )
    clip_norm: float | None = Field(None, gt=0, description="Largest Euclidean norm of the whole gradient.")
    monitor: str = Field("auto", description="The validation metric that picks the best epoch; by task.")
    patience: int | None = Field(None, gt=0, description="Stop after so many epochs without improvement.")
    time_limit: Seconds | None = Field(None, description="Stop after this much training: 90s, 30m, 2h.")
    checkpoint_every: Seconds = Field(300, description="The longest time between two checkpoints.")

    @model_validator(mode="after")
    def _slices_fit(self) -> Self:
        if self.micro_batch and self.batch_size != "full" and self.micro_batch > self.batch_size:
            raise ValueError(f"micro_batch {self.micro_batch} exceeds batch_size {self.batch_size}; lower it")
        return self
