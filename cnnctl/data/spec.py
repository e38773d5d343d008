"""The `data` section of a job."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveFloat, field_validator, model_validator

from cnnctl.data.augment import Augmentation
from cnnctl.data.limits import MAX_AUGMENTATIONS, MAX_SIDE
from cnnctl.data.preprocessing import Resize
from cnnctl.spec import Spec, absolute, mistake

KnownName = Literal["mnist", "fashion-mnist", "cifar10", "cifar100"]
KNOWN_NAMES: tuple[KnownName, ...] = get_args(KnownName)


def locate(given: object) -> KnownName | Path:
    """A known data set's name, or else an absolute path."""
    if not isinstance(given, str | Path):
        raise ValueError(f"expected a path or one of {', '.join(KNOWN_NAMES)}")
    return next((name for name in KNOWN_NAMES if name == given), None) or absolute(given)


def _held_out(given: object) -> object:
    if isinstance(given, str) and re.fullmatch(r"0?\.\d+", given):
        given = float(given)  # as other quoted numbers are; a folder of that name is ./0.2
    if given in (None, "none", 0):
        return "none"
    if isinstance(given, int | float) and not 0 < given < 1:
        raise ValueError("expected a fraction between 0 and 1, a path or none")
    return given if isinstance(given, float) else locate(given)


def _pair(given: object) -> object:
    return [given, given] if isinstance(given, int) else given


def _listed(given: object) -> object:
    return [given] if isinstance(given, int | float) else given


class Normalize(Spec):
    """Each pixel becomes (pixel - mean) / std, with one value for every channel or one for all."""

    mean: Annotated[tuple[float, ...], BeforeValidator(_listed), Field(min_length=1)]
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_listed), Field(min_length=1)]


def _normalization(given: object) -> object:
    if isinstance(given, dict | Normalize):
        return Normalize.model_validate(given)
    if given not in ("auto", "none", None):
        raise ValueError("expected auto, none or {mean: [...], std: [...]}")
    return str(given or "none")


Location = Annotated[KnownName | Path, BeforeValidator(locate)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE, strict=True)]


class DataSpec(Spec):
    """Where the samples are, how they are split, and how they become the network's input."""

    train: Location = Field(
        description="Class folders, a CSV list, an .npz or IDX file, CIFAR batches, or a known data set."
    )
    val: Annotated[Literal["none"] | KnownName | float | Path, BeforeValidator(_held_out)] = Field(
        0.1, description="Validation data, a fraction of train, or none. A known name means its test split."
    )
    test: Location | None = Field(None, description="Data to score once, when training ends.")
    split_seed: int = Field(0, ge=0, lt=2**32, description="Chooses the samples of a validation fraction.")
    group: str | None = Field(
        None,
        description="A CSV column, or a regular expression on file names: keeps related samples together.",
    )
    label: str | None = Field(None, description="The CSV column that holds the class.")
    size: Annotated[tuple[Side, Side], BeforeValidator(_pair)] | None = Field(
        None, description="Height and width. By default the weights' own, or else the images' own."
    )
    resize: Resize = Field("stretch", description="How an image of another shape is brought to size.")
    pages: Literal["refuse", "channels"] = Field("refuse", description="What to do with multi-page TIFFs.")
    unreadable: Literal["refuse", "skip"] = Field("refuse", description="What to do with unreadable files.")
    normalize: Annotated[Literal["auto", "none"] | Normalize, BeforeValidator(_normalization)] = Field(
        "auto", description="auto takes the weights' own mean and std, or else the training set's."
    )
    augment: tuple[Augmentation, ...] = Field(
        (), max_length=MAX_AUGMENTATIONS, description="Random changes to training images, in order."
    )

    @model_validator(mode="before")
    @classmethod
    def _known_sets_validate_on_their_test_split(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("train") in KNOWN_NAMES:
            return {"val": 0.1 if given.get("test") == given["train"] else given["train"], **given}
        return given

    @field_validator("group")
    @classmethod
    def _is_not_blank(cls, group: str | None) -> str | None:
        if group is not None and not re.search(r"\S", group):
            raise ValueError("expected a column's name or a regular expression")
        return group

    @model_validator(mode="after")
    def _every_setting_applies(self) -> Self:
        if self.split_seed and not isinstance(self.val, float):
            raise mistake("split_seed applies only when val is a fraction; remove it", "split_seed")
        for key, location in (("val", self.val), ("test", self.test)):
            if isinstance(location, Path) and location == self.train:
                raise mistake(f"{key} is the training data itself; name other data", key)
        return self
