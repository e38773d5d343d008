"""Decides how a source's images are stored, and has them stored so."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cnnctl.data.arrays import native_of
from cnnctl.data.digests import row_digests
from cnnctl.data.preprocessing import Decoding, Expected, Interpolation, Native, Policy, Resize
from cnnctl.data.samples import Array, Indices, Progress, Samples
from cnnctl.data.sources import Source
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

    def __call__(self, native: Native) -> Decoding:
        adapts = self.channels is not None and {self.channels, native.channels} == {1, 3}
        return Decoding(
            size=self.size or self._own_size(native),
            channels=self.channels if self.channels and adapts else native.channels,
            resize=self.resize,
            interpolation=self.interpolation,
            dtype=native.dtype,
            grey=adapts and native.channels == 1,
            pages=self.pages,
            unit_range=native.unit_range,
        )

    def _own_size(self, native: Native) -> tuple[int, int]:
        if native.size and native.size[0] * native.size[1] <= LARGEST_OWN_SIZE:
            return native.size
        cause = f"are large ({native.size[0]} by {native.size[1]})" if native.size else "differ in size"
        raise InputError(
            f"{self.origin}: the images {cause}. Set data.size to the height and width to train at, "
            "such as [128, 128]."
        )


def training_policy(spec: DataSpec, expected: Expected, source: Source) -> Policy:
    images = source.images
    size = spec.size or (expected.size if isinstance(images, list) else (images.shape[1], images.shape[2]))
    pages = spec.pages == "channels"
    return Lossless(source.origin, size, spec.resize, expected.interpolation, pages, expected.channels)


def conform(
    source: Source, y: Indices, policy: Policy, progress: Progress | None
) -> tuple[Samples, Decoding]:
    """An array that is already as it should be is used in place."""
    images, rows = source.images, np.arange(len(y), dtype=np.int32)
    if not isinstance(images, list):
        decoding = policy(native_of(images))
        if is_conformed(images, decoding, source.origin):
            return Samples(images, y, rows, digests=row_digests(images)), decoding
    from cnnctl.data.store import store  # which imports Pillow

    x, digests, decoding, failures = store(images, source.origin, policy, progress)
    if not isinstance(images, list):
        for row, cause in failures.items():
            raise InputError(f"{source.origin}: sample {row} {cause}.")
        return Samples(x, y, rows, digests=digests), decoding
    causes = [f"{images[row]}: {cause}" for row, cause in failures.items()]
    return Samples(x, y, np.delete(rows, list(failures)), images, causes, digests), decoding


def is_conformed(x: Array, decoding: Decoding, origin: str) -> bool:
    """Rows of features cannot be resized as images can, so they must fit."""
    if x.shape[1:] != decoding.shape and (1, 1) in (x.shape[1:3], decoding.size):
        raise InputError(
            f"{origin}: samples of shape {x.shape[1:]} cannot be brought to {decoding.shape}. "
            "Rows of features must all have one length, and take no data.size."
        )
    return x.shape[1:] == decoding.shape and x.dtype == decoding.dtype


def skipped(splits: Sequence[Samples], unreadable: str) -> list[str]:
    """Refuse the unreadable files of all splits at once or, on request, give notes about them."""
    causes = [cause for samples in splits for cause in samples.skipped]
    listing = f"{len(causes):,} file(s) cannot be used:\n" + "\n".join(f"  {cause}" for cause in causes)
    if causes and (unreadable != "skip" or not all(splits)):
        raise InputError(f"{listing}\nRepair or remove them, or set data.unreadable to skip.")
    return [f"{listing}\nThey are skipped."] if causes else []
