"""The job's `tune:` section."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from cnnctl.job.train import Seconds
from cnnctl.spec import Spec


class TuneSpec(Spec):
    """Which convolution algorithms may run, tuned or not, and how long `cnnctl tune` searches."""

    workspace: Annotated[ByteSize, Field(ge=0)] | None = Field(
        None,
        description="The most memory that one pass may take beside its tensors, such as 64MiB. On the CPU "
        "it includes every thread's scratch memory.",
    )
    deterministic: bool = Field(True, description="Allow only algorithms that give the same bits every time.")
    math_type: Literal["fma", "tensor_core", "tensor_core_converted"] = Field(
        "tensor_core", description="The least exact arithmetic allowed; the last may round float32 inputs."
    )
    budget: Seconds = Field(
        35,
        description="No further knobs are tried after this long. Every algorithm is timed at its default "
        "knobs, whatever the budget.",
    )
