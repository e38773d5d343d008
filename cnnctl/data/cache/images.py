"""Decodes a source's images once, and keeps them in the array cache."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import closing

import numpy as np
from pydantic import BaseModel

from cnnctl.data.cache.array_cache import ArrayCache, CacheEntry
from cnnctl.data.decoder import Unreadable, read_picture
from cnnctl.data.decoder.images import has_data_in_alpha, has_doubtful_alpha
from cnnctl.data.decoder.workers import decode_all
from cnnctl.data.preprocessing import Decoding, Native, Policy
from cnnctl.data.samples import Array, Progress
from cnnctl.data.sources.base import Images
from cnnctl.errors import InputError

ALPHA_SAMPLES = 15  # This many files decide whether an alpha band holds data.


class Label(BaseModel):
    """Says how an entry of the cache was made."""

    native: Native  # This describes all the images together.
    decoding: Decoding
    failures: dict[int, str]  # This maps each unreadable row to the cause.

    def suits(self, policy: Policy) -> bool:
        """Whether the policy would make the same entry."""
        read_alike = (self.decoding.pages, self.decoding.decoder) == (policy.pages, policy.decoder)
        return read_alike and self.decoding == policy(self.native)


def store_images(
    images: Images, origin: str, policy: Policy, progress: Progress | None
) -> tuple[CacheEntry, Label]:
    """Find or build the entry of these images. Policies that choose the same decoding share one entry."""
    with ArrayCache.open(origin, images) as cache:
        entry = cache.find(lambda label: Label.model_validate_json(label).suits(policy))
        if entry is None:
            entry = _build_entry(cache, images, policy, _read_first_native(images, policy, origin), progress)
    return entry, Label.model_validate_json(entry.label)


def is_alpha_a_band(paths: list[str], origin: str) -> bool:
    """Whether these images hold data in a band that is tagged as alpha.

    By default tifffile, imagecodecs and GDAL tag any fourth band as alpha, so the tag alone says little. We
    look at evenly spaced files. Most must have such a band, and in one it must be unlike transparency.
    """
    places = np.unique(np.linspace(0, len(paths) - 1, ALPHA_SAMPLES).astype(int))
    sample = [paths[place] for place in places]
    doubtful = [path for path in sample if has_doubtful_alpha(path)]
    if 2 * len(doubtful) <= len(sample):
        return False

    def decide() -> Iterator[Array]:
        yield np.array([[any(map(has_data_in_alpha, doubtful))]])

    with ArrayCache.open(f"{origin} (alpha)", doubtful) as cache:
        return bool(cache.load_or_build("holds data", (1, 1), "bool", decide())[0, 0])


def _build_entry(
    cache: ArrayCache, images: Images, policy: Policy, native: Native, progress: Progress | None
) -> CacheEntry:
    """Write all images, and start again if one of them needs another decoding.

    That is rare and mostly happens early, whereas reading every header first slows small images by a third.
    """
    decoding, failures, done = policy(native), dict[int, str](), 0
    nbytes = len(images) * decoding.nbytes if decoding.stored_size else 0
    with cache.write_entry(nbytes) as writer, closing(decode_all(images, decoding)) as chunks:
        for chunk in chunks:
            native = functools.reduce(Native.join, chunk.natives, native)
            if policy(native) != decoding:
                break
            writer.add(chunk.pixels, chunk.digests, chunk.identities, chunk.sizes)
            failures |= chunk.failures
            done += len(chunk.digests)
            if progress:
                progress(done, len(images))
        else:
            return writer.finish(Label(native=native, decoding=decoding, failures=failures).model_dump_json())
    return _build_entry(cache, images, policy, native, progress)


def _read_first_native(images: Images, policy: Policy, origin: str) -> Native:
    """Describe the first readable image, which gives the first guess at the decoding."""
    causes = []
    for image in images:
        try:
            return read_picture(image, policy.pages, (1, 1), policy.decoder).native
        except Unreadable as cause:
            causes.append(f"  {image}: {cause}")
    raise InputError("\n".join([f"{origin}: none of its {len(images):,} file(s) can be used:", *causes[:20]]))
