"""Cuts a convolution's channels into ranges, so that every thread has work until the end.

A chunk is one partition of the pixels for one range of channels. The ranges and the width of the panels are
the only choices that depend on the number of threads. They change the order of no sum.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from cnnctl.kernels.sizes import balance_block_size, ceil_div

COPY_CHANNELS = 12  # Copying a channel to a scratch tile takes as long as multiplying it with so many others.
STRAGGLING = 0.1  # The last thread is expected to finish late by this share of a chunk.
NARROW_PANEL_SLOWDOWNS = {1: 1.15, 2: 1.03}  # The key is the width in vectors.
OVERSIZE_EXPONENT = 0.25  # A chunk whose tiles overflow the cache is slower by this power of the excess.


class ChunkChannels(NamedTuple):
    """A chunk takes so many source and result channels, in panels that are `vectors` wide."""

    sources: int
    results: int
    vectors: int


@dataclass(frozen=True)
class Chunking:
    """Chooses the chunks of a pass that has so many partitions of its pixels."""

    partitions: int
    threads: int
    lanes: int

    def count_rounds(self, ranges: int) -> float:
        """Estimate how many chunks' time passes until all threads have finished."""
        return ceil_div(self.partitions * ranges, self.threads) + STRAGGLING

    @functools.cache  # noqa: B019 - a network has few distinct shapes
    def choose_channels(
        self, whole: ChunkChannels, min_vectors: int, splits_sources: bool = False, limit: float = math.inf
    ) -> ChunkChannels:
        """Cut the `whole` pass into the chunks that finish soonest. `limit` channels fit in the cache."""

        def estimate_time(chunk: ChunkChannels) -> float:
            sources, results, vectors = chunk
            ranges = whole.sources // sources * ceil_div(whole.results, results)
            slowdown = NARROW_PANEL_SLOWDOWNS[vectors] if vectors < whole.vectors else 1
            slowdown *= math.pow(max(1, sources / limit, results / limit), OVERSIZE_EXPONENT)
            work = sources * results + COPY_CHANNELS * (sources + results)
            return self.count_rounds(ranges) * work * slowdown

        counts = range(1, 2 * (self.threads + int(max(whole.sources, whole.results) / limit)))
        divisors = [n for n in counts[1:] if splits_sources and whole.sources % (n * self.lanes) == 0]
        widths = [whole.vectors, *(v for v in NARROW_PANEL_SLOWDOWNS if min_vectors <= v < whole.vectors)]
        cuts = dict.fromkeys(
            (balance_block_size(whole.results, ceil_div(whole.results, n), vectors * self.lanes), vectors)
            for vectors in widths
            for n in counts
        )
        options = (ChunkChannels(whole.sources // n, *cut) for n in (1, *divisors) for cut in cuts)
        return min(options, key=estimate_time)

    def choose_groups(self, groups: int, sources: int, results: int) -> int:
        """Choose how many groups of these sizes a chunk takes. Unless it takes all, it has whole vectors."""
        unit = self.lanes // math.gcd(self.lanes, sources, results)
        counts = [count for count in range(unit, groups, unit) if groups % count == 0]

        def estimate_time(count: int) -> float:
            # A chunk with few channels uses only a part of each row that it fetches from memory.
            return self.count_rounds(groups // count) * (count * results + COPY_CHANNELS)

        return min([groups, *reversed(counts)], key=estimate_time)
