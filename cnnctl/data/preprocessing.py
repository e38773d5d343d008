"""How an image becomes the network's input: the one rule of training, prediction and export."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

Resize = Literal["stretch", "crop", "pad", "patch"]
Interpolation = Literal["bilinear", "bicubic"]
Depth = Literal["uint8", "uint16", "float32", "float64"]  # the last is for tables
WHITE: dict[str, int] = {"uint8": 255, "uint16": 65535, "float32": 1, "float64": 1}  # from shallow to deep
LUMA = (0.299, 0.587, 0.114)  # grey from red, green and blue, by ITU-R 601


class Native(NamedTuple):
    """What one image, or several, are like before they are conformed."""

    size: tuple[int, int] | None  # None if they differ
    channels: int
    dtype: Depth
    unit_range: bool

    def joined(self, other: Native) -> Native:
        """What holds both without loss."""
        return Native(
            self.size if self.size == other.size else None,
            max(self.channels, other.channels),
            max(self.dtype, other.dtype, key=list(WHITE).index),
            self.unit_range and other.unit_range,
        )


class Decoding(BaseModel):
    """From a file or an array to stored pixels."""

    model_config = ConfigDict(frozen=True)

    size: tuple[int, int]  # height, width
    channels: int  # that the network sees
    resize: Resize = "stretch"
    interpolation: Interpolation = "bilinear"
    dtype: Depth = "uint8"
    grey: bool = False  # whether one channel is stored, and repeated over `channels`
    pages: bool = False  # whether the pages of a TIFF are channels
    unit_range: bool = True  # false for floats that go beyond 0..1, which no integer image can match
    percentiles: tuple[float, float] | None = None  # of each image's channel, which become 0 and 1

    @property
    def is_rows(self) -> bool:
        """Whether samples are rows of features, not images."""
        return self.size == (1, 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one stored sample."""
        return (*self.size, 1 if self.grey else self.channels)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def scale(self) -> float:
        """The factor that brings stored integers to 0..1."""
        return 1 / WHITE[self.dtype]

    def sized(self, size: tuple[int, int]) -> Self:
        return self.model_copy(update={"size": size})


class Policy(Protocol):
    """How to store images that are like this."""

    @property
    def pages(self) -> bool: ...

    def __call__(self, native: Native) -> Decoding: ...


class Preprocessing(Decoding):
    """The network's input is (stored * scale - mean) / std, with a mean and a std for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    columns: tuple[str, ...] = ()  # the channels' names, if they came from a table


@dataclass(frozen=True)
class Expected:
    """What pretrained weights were trained on. The job's own `size` and `normalize` come first."""

    channels: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    size: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
