"""Masks that are stored as image files."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cnnctl.data.preprocessing import DECODER
from cnnctl.errors import InputError
from cnnctl.tasks.annotations import Annotation, Labels
from cnnctl.tasks.arrays import Array
from cnnctl.tasks.masks import BadMask, Mask, Masks, Reading


@dataclass(frozen=True, eq=False)
class MaskFiles(Masks):
    origin: str
    names: list[str]  # their paths
    decoder: int = DECODER

    def use_decoder(self, decoder: int) -> Masks:
        return replace(self, decoder=decoder)

    def read(self, row: int) -> Mask:
        from cnnctl.data.decoder import Unreadable, read_mask  # This imports Pillow.

        try:
            return read_mask(self.names[row], self.decoder)
        except Unreadable as cause:
            raise BadMask(str(cause), "Repair each, or remove it and its image.") from None

    def read_all(self, reading: Reading) -> Array:
        from cnnctl.data.cache.array_cache import ArrayCache

        shape = (len(self.names), *reading.shape)
        with ArrayCache.open(self.origin, self.names) as cache:
            return cache.load_or_build(reading.identity, shape, reading.dtype, self.iterate_blocks(reading))


@dataclass(frozen=True, eq=False)
class MaskFolder(Annotation):
    origin: str
    paths: list[str]

    def guess_task(self) -> str:
        return "segmentation"

    def read_masks(self) -> Masks:
        return MaskFiles(f"{self.origin} (masks)", self.paths)

    def read_classes(self) -> Labels:
        raise InputError(f"{self.origin}: holds images and masks, not class folders. Set task: segmentation.")
