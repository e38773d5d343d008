"""The job's `train:` section."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from cnnctl.spec import Spec

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
DURATION = r"^(\d+(?:\.\d+)?) ?([smhd])$"


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(DURATION, value)
    if match is None:
        raise ValueError("write a duration as seconds, or with a unit: 90s, 30m, 2h or 1.5d")
    return float(match[1]) * SECONDS_PER_UNIT[match[2]]


WithUnit = Annotated[str, Field(pattern=DURATION)]
Seconds = Annotated[PositiveFloat, BeforeValidator(_seconds, PositiveFloat | WithUnit)]
Rows = Annotated[int, Field(gt=0, le=2**24)]


class TrainSpec(Spec):
    """How long to train, in what batches, and which epoch counts as the best."""

    epochs: int = Field(10, gt=0, le=10**7, description="Passes over the data, each in a new order.")
    batch_size: Rows | Literal["full"] = Field(
        128, description="Samples per update, over all workers. An epoch's last batch may be short."
    )
    micro_batch: Rows | None = Field(
        None,
        description="Samples per pass, to save memory. Gradients add up over a batch's passes, and a batch "
        "norm sees one pass at a time. By default the whole batch.",
    )
    ema: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The decay of an average of the weights and running statistics, which is then what is "
        "validated and exported. After t steps it is min(ema, (1 + t) / (10 + t)).",
    )
    clip_norm: float | None = Field(
        None, gt=0, description="Scales the whole gradient down to this Euclidean norm."
    )
    monitor: str = Field(
        "auto",
        description="The validation metric that picks the best epoch: `loss`, or one of the task's. Ties go "
        "to the later epoch. Without validation data the last epoch is the best.",
    )
    patience: int | None = Field(
        None, gt=0, description="Ends the run after so many epochs in which `monitor` has not improved."
    )
    time_limit: Seconds | None = Field(
        None,
        description="Ends the run after this much training and validation, summed over resumptions. The "
        "epoch in progress is cut short and validated.",
    )
    checkpoint_every: Seconds = Field(300, description="The longest time between two checkpoints.")

    @model_validator(mode="after")
    def _slices_fit(self) -> Self:
        if self.micro_batch and self.batch_size != "full" and self.micro_batch > self.batch_size:
            raise ValueError(f"micro_batch {self.micro_batch} exceeds batch_size {self.batch_size}; lower it")
        return self
