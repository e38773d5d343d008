"""The job's `memory:` section."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field, model_validator

from cnnctl.spec import Spec


class MemorySpec(Spec):
    """How feature maps are placed, and how much device memory a run may take. A bare value is the level."""

    level: Literal["auto", 1, 2, 3] = Field(
        "auto",
        description="1: each map has its own bytes. 2: maps share a pool. 3: some are also made twice. "
        "auto: 2, or 3 where 2 does not fit.",
    )
    limit: Annotated[ByteSize, Field(gt=0)] | None = Field(
        None, description="For training and validation, the data set aside: bytes, or a size such as 2GiB."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_level(cls, given: Any) -> Any:
        return {"level": given} if isinstance(given, str | int) else given
