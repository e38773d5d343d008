"""Gives each short-lived tensor an offset in one pool, by its lifetime."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from cnnctl.backends.base import ALIGNMENT, Launch
from cnnctl.graph.tensor import Tensor


@dataclass(frozen=True)
class Lifetime:
    """From the launch that first touches a tensor to the last, both included."""

    tensor: Tensor
    first: int
    last: int

    @property
    def nbytes(self) -> int:
        return -(-self.tensor.nbytes // ALIGNMENT) * ALIGNMENT


def lifetimes(launches: Sequence[Launch], keep: Collection[Tensor]) -> list[Lifetime]:
    first: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    for place, launch in enumerate(launches):
        for tensor in launch.tensors:
            first.setdefault(tensor.root, place)
            last[tensor.root] = place
    last.update((tensor.root, len(launches)) for tensor in keep)
    return [Lifetime(t, start, last[t]) for t, start in first.items() if not t.persistent]


def pack(lives: Sequence[Lifetime]) -> dict[Tensor, int]:
    """Largest first, each into the tightest gap among the tensors that it coexists with."""
    order = sorted(lives, key=lambda life: -life.nbytes)
    first, last, size = np.array([(x.first, x.last, x.nbytes) for x in order], np.int64).reshape(-1, 3).T
    start = np.zeros_like(size)
    for i in range(len(order)):
        (others,) = np.nonzero((first[:i] <= last[i]) & (last[:i] >= first[i]))
        others = others[np.argsort(start[others])]
        floors = np.maximum.accumulate(np.append(0, start[others] + size[others]))
        gaps = np.append(start[others], np.iinfo(np.int64).max) - floors
        (fitting,) = np.nonzero(gaps >= size[i])
        start[i] = floors[fitting[np.argmin(gaps[fitting])]]
    return {life.tensor: int(offset) for life, offset in zip(order, start)}
