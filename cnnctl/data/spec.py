"""The `data` section of a job."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from cnnctl.data.augment import Augmentation
from cnnctl.data.limits import MAX_AUGMENTATIONS, MAX_BANDS, MAX_INPUTS, MAX_SIDE
from cnnctl.data.preprocessing import Resize
from cnnctl.layers import INPUT
from cnnctl.layers.base import Name
from cnnctl.spec import Spec, make_field_error, resolve_path
from cnnctl.tasks.base import Means, Stds, require_distinct

KnownName = Literal["mnist", "fashion-mnist", "cifar10", "cifar100"]
KNOWN_NAMES: tuple[KnownName, ...] = get_args(KnownName)
LayoutName = Literal[
    "class_folders",
    "mask_files",
    "coco",
    "labelme",
    "image_list",
    "parquet",
    "table",
    "npz",
    "idx",
    "cifar",
    "yolo",
    "voc_boxes",
]


def locate(given: object) -> KnownName | Path:
    """Return the name of a known data set, or else an absolute path."""
    if not isinstance(given, str | Path):
        raise ValueError(f"expected a path or one of {', '.join(KNOWN_NAMES)}")
    return next((name for name in KNOWN_NAMES if name == given), None) or resolve_path(given)


def _locate_file(given: object) -> object:
    return resolve_path(given) if isinstance(given, str | Path) else given


def _parse_held_out(given: object) -> object:
    if isinstance(given, str) and re.fullmatch(r"0?\.\d+", given):
        given = float(given)  # A quoted number is a number. A folder of that name is written ./0.2.
    if given in (None, "none", 0):
        return "none"
    if isinstance(given, int | float) and not 0 < given < 1:
        raise ValueError("expected a fraction between 0 and 1, a path or none")
    return given if isinstance(given, float) else locate(given)


def check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not a text encoding; examples are cp1252 and utf-16") from None
    return name


def _parse_size(given: object) -> object:
    return [given, given] if isinstance(given, int) else given


Title = str | int  # Without a header, columns are numbered.
Percent = Annotated[float, Field(ge=0, le=100)]
ColumnNames = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(lambda given: [given] if isinstance(given, Title) else given, Title | list[Title]),
    AfterValidator(require_distinct),
]


class Normalize(Spec):
    """Each pixel becomes (pixel - mean) / std, with one value for every channel or one for all."""

    mean: Means = Field(
        min_length=1, description="Subtracted from each channel, after integer pixels are scaled to 0..1."
    )
    std: Stds = Field(min_length=1, description="Each channel is then divided by it.")


class Percentiles(Spec):
    """Each channel of each image is scaled so that these two percentiles of its values become 0 and 1."""

    percentiles: tuple[Percent, Percent] = Field((1.0, 99.8), description="The lower and the higher.")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.percentiles[0] >= self.percentiles[1]:
            raise make_field_error("expected [lower, higher]", "percentiles")
        return self


def _parse_normalization(given: object) -> object:
    if given == "percentiles":
        return Percentiles.model_validate({})
    if isinstance(given, Percentiles) or (isinstance(given, dict) and "percentiles" in given):
        return Percentiles.model_validate(given)
    if isinstance(given, dict | Normalize):
        return Normalize.model_validate(given)
    if given not in ("auto", "none", None):
        raise ValueError("expected auto, none, percentiles or {mean: [...], std: [...]}")
    return str(given or "none")


Location = Annotated[KnownName | Path, BeforeValidator(locate)]
SideLength = Annotated[int, Field(ge=1, le=MAX_SIDE, strict=True)]
Size = Annotated[
    tuple[SideLength, SideLength], BeforeValidator(_parse_size, SideLength | tuple[SideLength, SideLength])
]
HeldOut = Annotated[
    Literal["none"] | KnownName | float | Path,
    BeforeValidator(_parse_held_out, Literal["none", False] | KnownName | float | Path | None),
]
Normalization = Annotated[
    Literal["auto", "none"] | Normalize | Percentiles,
    BeforeValidator(
        _parse_normalization, Literal["auto", "none", "percentiles"] | Normalize | Percentiles | None
    ),
]


class DataSpec(Spec):
    """Where the samples are, how they are split, and how they become the network's input."""

    train: Location = Field(
        description="A folder, archive or file in one of the layouts, or the name of a known data set."
    )
    layout: LayoutName | None = Field(None, description="How train is read. By default it is recognised.")
    masks: str | None = Field(
        None, min_length=1, description="The folder or name suffix of the masks, where there are several."
    )
    run_order: Literal["columns", "rows"] | None = Field(
        None, description="Whether run lengths go down columns or along rows. By default the images decide."
    )
    val: HeldOut = Field(
        0.1, description="Validation data, a fraction of train, or none. A known name means its test split."
    )
    test: Location | None = Field(None, description="Data to score once, when training ends.")
    split_seed: int = Field(0, ge=0, lt=2**32, description="Chooses the samples of a validation fraction.")
    split: Annotated[Path, BeforeValidator(_locate_file)] | None = Field(
        None, description="A run's split.csv, whose split is used in place of drawing a fraction."
    )
    group: str | None = Field(
        None,
        description="Keeps related samples on one side of the split: a CSV column, an .npz array, or a "
        "regular expression on file names.",
    )
    label: ColumnNames | None = Field(
        None, description="The CSV column or columns, or the .npz array, that hold the target."
    )
    features: ColumnNames | None = Field(None, description="A table's input columns. By default all others.")
    categories: ColumnNames | None = Field(
        None, description="A table's columns that are categories whatever they hold, such as postal codes."
    )
    inputs: Annotated[dict[Name, ColumnNames], Field(min_length=1, max_length=MAX_INPUTS)] | None = Field(
        None, description="For several inputs: each one's array, column of images, or columns of a table."
    )
    encoding: Annotated[str, AfterValidator(check_encoding)] = Field(
        "utf-8", description="The text encoding of CSV files, such as cp1252, utf-16 or shift_jis."
    )
    size: Size | None = Field(
        None,
        description="Height and width, or one for both. By default the weights', or else the images' own.",
    )
    resize: Resize = Field(
        "stretch",
        description="How an image is brought to size. crop keeps its centre, pad adds black, and patch "
        "cuts pieces at full resolution, for segmentation.",
    )
    channels: int | None = Field(
        None,
        ge=1,
        le=MAX_BANDS,
        description="Takes the first bands of each image, or keeps alpha as the last channel. By default, "
        "all bands but alpha.",
    )
    pages: Literal["refuse", "channels"] = Field(
        "refuse", description="channels reads the grey pages of a TIFF, DICOM or .npy file as channels."
    )
    unreadable: Literal["refuse", "skip"] = Field(
        "refuse", description="skip lists unreadable files and trains without them."
    )
    normalize: Normalization = Field(
        "auto",
        description="auto takes the weights' own mean and std, or else the training set's. percentiles "
        "scales each image by itself.",
    )
    augment: tuple[Augmentation, ...] = Field(
        (), max_length=MAX_AUGMENTATIONS, description="Random changes to training images, in order."
    )

    @property
    def input_columns(self) -> dict[str, tuple[str, ...]]:
        return self.inputs or {INPUT: self.features or ()}

    @property
    def percentiles(self) -> tuple[float, float] | None:
        return self.normalize.percentiles if isinstance(self.normalize, Percentiles) else None

    @model_validator(mode="before")
    @classmethod
    def _validate_known_sets_on_their_test_split(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("train") in KNOWN_NAMES:
            return {"val": 0.1 if given.get("test") == given["train"] else given["train"], **given}
        return given

    @field_validator("group")
    @classmethod
    def _refuse_blank_group(cls, group: str | None) -> str | None:
        if group is not None and not re.search(r"\S", group):
            raise ValueError("expected a column's name or a regular expression")
        return group

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        if self.split_seed and not isinstance(self.val, float):
            raise make_field_error("split_seed applies only when val is a fraction; remove it", "split_seed")
        if self.split and not isinstance(self.val, float):
            raise make_field_error("split chooses the validation samples; remove it or val", "split")
        if self.features and self.inputs:
            raise make_field_error("with `inputs`, list the columns there; remove features", "features")
        if self.resize == "patch" and (self.size is None or len(self.input_columns) > 1):
            raise make_field_error(
                "patch needs a size for the patches, such as [256, 256], and one input", "resize"
            )
        for key, location in (("val", self.val), ("test", self.test)):
            if isinstance(location, Path) and location == self.train:
                raise make_field_error(f"{key} is the training data itself; name other data", key)
        return self
