"""Decides how a source's images are stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cnnctl.data.masks import canvas
from cnnctl.data.preprocessing import Decoding, Expected, Interpolation, Native, Policy, Resize
from cnnctl.data.sources import Source
from cnnctl.data.sources.base import Images, are_rows
from cnnctl.data.spec import DataSpec
from cnnctl.errors import InputError

LARGEST_OWN_SIZE = 512 * 512  # pixels; larger photos need a data.size, or their cache would be vast


@dataclass(frozen=True)
class Fixed:
    """The policy for all but training data."""

    decoding: Decoding

    @property
    def pages(self) -> bool:
        return self.decoding.pages

    def __call__(self, native: Native) -> Decoding:
        return self.decoding


@dataclass(frozen=True)
class Lossless:
    """The policy for training data: keep its depth and channels, unless the weights need others."""

    origin: str
    size: tuple[int, int] | None
    resize: Resize
    interpolation: Interpolation
    pages: bool
    channels: int | None
    percentiles: tuple[float, float] | None

    def __call__(self, native: Native) -> Decoding:
        adapts = self.channels is not None and {self.channels, native.channels} == {1, 3}
        return Decoding(
            size=self.size or self._own_size(native),
            channels=self.channels if self.channels and adapts else native.channels,
            resize=self.resize,
            interpolation=self.interpolation,
            dtype="float32" if self.percentiles else native.dtype,
            grey=adapts and native.channels == 1,
            pages=self.pages,
            unit_range=native.unit_range and not self.percentiles,
            percentiles=self.percentiles,
        )

    def _own_size(self, native: Native) -> tuple[int, int]:
        if native.size and native.size[0] * native.size[1] <= LARGEST_OWN_SIZE:
            return native.size
        cause = f"are large ({native.size[0]} by {native.size[1]})" if native.size else "differ in size"
        raise InputError(
            f"{self.origin}: the images {cause}. Set data.size to the height and width to train at, "
            "such as [128, 128]."
        )


@dataclass(frozen=True)
class OnCanvas:
    """For patches: what another policy says, but with room for whole images."""

    policy: Policy
    sizes: tuple[int, int]  # the largest height and width

    @property
    def pages(self) -> bool:
        return self.policy.pages

    def __call__(self, native: Native) -> Decoding:
        decoding = self.policy(native)
        return decoding.sized(canvas(np.array([self.sizes]), decoding.size))


def training_policies(spec: DataSpec, expected: Expected, source: Source) -> dict[str, Policy]:
    def policy(images: Images) -> Policy:
        if are_rows(images):
            return Lossless(source.origin, (1, 1), "stretch", "bilinear", False, None, None)
        own = None if isinstance(images, list) else (images.shape[1], images.shape[2])
        size, pages = spec.size or own or expected.size, spec.pages == "channels"
        return Lossless(
            source.origin,
            size,
            spec.resize,
            expected.interpolation,
            pages,
            expected.channels,
            spec.percentiles,
        )

    return {name: policy(images) for name, images in source.inputs.items()}


def fixed_policies(rules: Mapping[str, Decoding]) -> dict[str, Policy]:
    """Without what is no matter of decoding, so that they equal the decodings in the cache."""
    return {
        name: Fixed(Decoding(**rule.model_dump(include={*Decoding.model_fields})))
        for name, rule in rules.items()
    }
