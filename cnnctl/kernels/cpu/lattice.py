"""Evenly spaced addresses."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from cnnctl.graph.expr import Expr
from cnnctl.graph.tensor import unravel
from cnnctl.kernels.language import Kernel, Pointer


class Lattice:
    """Addresses that are linear in each of some axes, numbered in row-major order.

    Axes that continue one another are joined, so the last is as long as it can be.
    """

    def __init__(self, start: Pointer, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.start, self.shape, self.strides = start, [1], [strides[-1]]
        for size, stride in zip(shape, strides):
            if size > 1 and (self.shape[-1] == 1 or self.strides[-1] == size * stride):
                self.shape[-1], self.strides[-1] = self.shape[-1] * size, stride
            elif size > 1:
                self.shape, self.strides = [*self.shape, size], [*self.strides, stride]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def at(self, number: Expr) -> Pointer:
        position = unravel(number, self.shape) if len(self.shape) > 1 else [number]
        return self.start + sum(i * stride for i, stride in zip(position, self.strides))

    def lines(self, k: Kernel) -> Iterator[tuple[Expr, Pointer]]:
        """Loops over all axes but the last. Gives each line's first number and address."""
        with k.loop(self.size, self.shape[-1]) as first:
            yield first, self.at(first)


def spaced_rows(start: Pointer, count: int, stride: int) -> Lattice:
    return Lattice(start, (count,), (stride,))
