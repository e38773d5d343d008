"""How an image becomes the network's input. Training, prediction and export all follow this one rule."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict

from cnnctl.data.tables.encoders import Encoder, Encoders

Resize = Literal["stretch", "crop", "pad", "patch"]
Interpolation = Literal["bilinear", "bicubic"]
Depth = Literal["uint8", "uint16", "float32", "float64"]  # float64 is for tables.
# What becomes of alpha. "white" blends the image with white. "channel" keeps it, and takes an image without
# alpha to be opaque. "band" keeps it as data, which every image must have.
Alpha = Literal["white", "channel", "band"]

WHITE: dict[str, int] = {"uint8": 255, "uint16": 65535, "float32": 1, "float64": 1}  # from shallow to deep
LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in grey, by ITU-R 601

# The versions of the decoder. A model keeps the one that it was trained with.
PILLOW_DECODER = 1  # cnnctl 0.2.0 read all files with Pillow, which keeps 8 bits of colour and three bands.
DECODER = 2  # keeps every bit and band


class Native(NamedTuple):
    """What one image, or a set of images, is like before it is converted."""

    size: tuple[int, int] | None  # None if the sizes differ
    channels: int  # without alpha
    dtype: Depth
    unit_range: bool  # false for floats beyond 0..1
    with_alpha: int = 0  # the channels including alpha, or 0 if there is no alpha

    def join(self, other: Native) -> Native:
        """Return the description that holds both without loss."""
        return Native(
            self.size if self.size == other.size else None,
            max(self.channels, other.channels),
            max(self.dtype, other.dtype, key=list(WHITE).index),
            self.unit_range and other.unit_range,
            max(self.with_alpha, other.with_alpha),
        )


class Decoding(BaseModel):
    """How a file or an array becomes stored pixels. A checkpoint that lacks a field gets its default."""

    model_config = ConfigDict(frozen=True)

    size: tuple[int, int]  # the height and width that the network sees
    channels: int  # that the network sees
    resize: Resize = "stretch"
    interpolation: Interpolation = "bilinear"
    dtype: Depth = "uint8"
    grey: bool = False  # whether one channel is stored, and repeated over `channels`
    pages: bool = False  # whether the pages of a TIFF are channels
    unit_range: bool = True  # false for floats beyond 0..1, which no unsigned integer image can match
    percentiles: tuple[float, float] | None = None  # of each channel of each image, which become 0 and 1
    alpha: Alpha = "white"
    first_bands: bool = False  # whether an image with too many bands gives its first ones, or is refused
    decoder: int = PILLOW_DECODER

    @property
    def is_rows(self) -> bool:
        """Whether samples are rows of features, not images."""
        return self.size == (1, 1)

    @property
    def is_from_0_2(self) -> bool:
        """Whether a run of cnnctl 0.2.0 chose this. Its samples and fingerprint must stay as they were.

        No later release starts a run with that decoder, even from the weights of such a run.
        """
        return self.decoder == PILLOW_DECODER

    @property
    def stored_size(self) -> tuple[int, int] | None:
        """The size of a stored image, or None if each keeps its own so that patches can be cut from it."""
        return None if self.resize == "patch" else self.size

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one stored sample, or of one patch."""
        return (*self.size, 1 if self.grey else self.channels)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def scale(self) -> float:
        """The factor that brings stored integers to 0..1."""
        return 1 / WHITE[self.dtype]


class Policy(Protocol):
    """Chooses the decoding for a set of images. `pages` and `decoder` are known before any file is read."""

    @property
    def pages(self) -> bool: ...

    @property
    def decoder(self) -> int: ...

    def __call__(self, native: Native) -> Decoding: ...


class Preprocessing(Decoding):
    """The network's input is (stored * scale - mean) / std, with a mean and a std for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    columns: tuple[str, ...] = ()  # of a table. Without encoders, each column is one channel.
    encoders: tuple[Encoder, ...] = ()  # one for each column, if the table has words, dates or gaps


@dataclass(frozen=True)
class Expected:
    """The input that pretrained weights were trained on. The job's own `size` and `normalize` come first."""

    channels: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    size: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
    dtype: Depth = "uint8"
    encoders: Encoders = field(default_factory=dict)  # of the tables that the weights were trained on
