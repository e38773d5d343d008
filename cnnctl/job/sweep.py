"""The job's `sweep:` section."""

from __future__ import annotations

import json
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from cnnctl.spec import Spec, make_field_error

MAX_KEYS = 100
MAX_CHOICES = 1000


class Range(Spec):
    """A trial draws a number between two bounds. It is a whole number if the key takes no others."""

    low: float = Field(description="The lowest value.")
    high: float = Field(description="The highest value.")
    log: bool = Field(False, description="Searches on a logarithmic scale, as suits a learning rate.")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise make_field_error(f"this must be above low, which is {self.low:g}.", "high")
        if self.log and self.low <= 0:
            raise make_field_error("with log: true, this must be above 0.", "low")
        return self


def format_choice(value: Any) -> str:
    """Return a setting as JSON, which tells any two choices apart."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _parse_values(given: Any) -> Any:
    if isinstance(given, dict) and given and not given.keys() & Range.model_fields.keys():
        raise ValueError(
            "a range has `low` and `high`. To vary a key inside a section, write one dotted key, such as "
            "optimizer.lr."
        )
    if isinstance(given, dict | Range):
        return Range.model_validate(given)
    if not isinstance(given, list | tuple) or not given:
        raise ValueError("give a list of choices such as [32, 64], or a range such as {low: 0, high: 0.5}.")
    if len(given) > MAX_CHOICES:
        raise ValueError(f"this is over the limit of {MAX_CHOICES:,} choices. Give a range.")
    if len({*map(format_choice, given)}) < len(given):
        raise ValueError("this lists a choice twice.")
    return given


Values = Annotated[Range | tuple[Any, ...], BeforeValidator(_parse_values)]


class SweepSpec(Spec):
    """This section says what `cnnctl sweep` searches. All other commands ignore it."""

    trials: int = Field(
        20, gt=0, le=1000, description="How many settings to try. None is tried more than once."
    )
    folds: int | None = Field(
        None,
        ge=2,
        le=100,
        description="Scores each trial by its mean over this many folds of `data.train`. With no `space`, "
        "the sweep is a plain cross-validation.",
    )
    prune: bool = Field(
        True, description="Stops a trial early if it is behind the median of the trials that are complete."
    )
    space: dict[str, Values] = Field(
        {},
        max_length=MAX_KEYS,
        description="Dotted keys of the job, each with a list of choices or a range.",
    )

    @field_validator("space", mode="before")
    @classmethod
    def _drop_empty_keys(cls, given: Any) -> Any:
        """Let `sweep.space.KEY=null` take a key out of the search."""
        if not isinstance(given, dict):
            return given
        return {key: values for key, values in given.items() if values is not None}
