"""An operand's way from global memory, through registers, to the shared memory of a tile."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from cnnctl.graph.expr import Expr, const
from cnnctl.kernels.gpu.products import Element, Layout
from cnnctl.kernels.language import Kernel, Pointer, Variable


class Panel(ABC):
    """`extent` rows (or, on the right, columns) by `depth` terms, which threads copy `lanes` at a time."""

    def __init__(
        self, k: Kernel, source: Pointer, extent: int, depth: int, layout: Layout, lanes: int
    ) -> None:
        self.k, self.source, self.along_depth = k, source, layout.along_depth
        self.extent, self.depth = extent, depth
        self.run = depth if layout.along_depth else extent
        self.lanes = math.gcd(lanes, layout.run, self.run)

    @abstractmethod
    def put(self, i: Expr, term: Expr, value: Expr) -> None:
        """Stores what `load` gave."""

    def load(self, pointer: Pointer) -> Expr:
        return self.k.load(pointer, self.lanes)

    def zeros(self) -> Variable:
        """To hold what `load` gives."""
        return self.k.variable(const(0, self.source.array.dtype.widened), self.lanes)

    def fetch(self, element: Callable[[Expr, Expr], Element]) -> list[Variable]:
        fetched = []
        for i, term, copies in self._shares():
            offset, exists = element(i, term)
            fetched.append(self.zeros())
            with self.k.when(copies & exists):
                self.k.set(fetched[-1], self.load(self.source + offset))
        return fetched

    def fill(self, fetched: list[Variable]) -> None:
        for (i, term, copies), variable in zip(self._shares(), fetched):
            with self.k.when(copies):
                self.put(i, term, self.k.get(variable))

    def _shares(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """The vectors that this thread copies, and whether it does: neighbours copy neighbouring memory."""
        count, across = self.extent * self.depth // self.lanes, self.run // self.lanes
        for first in range(0, count, self.k.threads):
            place = self.k.thread + first
            line, along = place // across, place % across * self.lanes
            yield (line, along, place < count) if self.along_depth else (along, line, place < count)
