"""How a convolution pass moves along one spatial axis."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.ops import Conv
from cnnctl.kernels.language import Kernel


@dataclass(frozen=True)
class Slide:
    """A pass, seen as cells that each read a window of the source and yield some results.

    Going forward a cell is one result, and the next starts a stride further. Going backward (the data
    gradient) a cell is a stride's worth of results, called its phases, and the next starts one pixel further.
    The filter gradient slides as the forward pass does.
    """

    kernel: int
    stride: int
    padding: int
    dilation: int
    backward: bool

    @property
    def phases(self) -> int:
        return self.stride if self.backward else 1

    @property
    def pitch(self) -> int:
        """Source pixels per staged one: those that no tap meets are left out."""
        return self.stride if self.kernel == 1 and not self.backward else 1

    @property
    def step(self) -> int:
        """Staged pixels from one cell to the next."""
        return 1 if self.backward else self.stride // self.pitch

    @property
    def first(self) -> int:
        """The source pixel where cell 0's window starts."""
        reach = (self.kernel - 1) * self.dilation
        return -((reach - self.padding) // self.stride) if self.backward else -self.padding

    def span(self, cells: int) -> int:
        """Staged pixels that so many cells read."""
        return (cells - 1) * self.step + 1 + max(offset for _, _, offset in self.taps())

    def meeting(self, phase: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """Whether a tap contributes to a phase, and the pixel of the window that it then reads."""
        if not self.backward:
            return phase.equals(0), tap * self.dilation
        shifted = phase + (self.padding + (1 - self.first) * self.stride) - tap * self.dilation
        return (shifted % self.stride).equals(0), shifted // self.stride - 1

    def meetings(self, k: Kernel, phase: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loops over the taps that contribute to a phase. Gives each with its pixel."""
        with k.loop(self.kernel) as tap:
            meets, pixel = self.meeting(phase, tap)
            with k.when(meets):
                yield tap, pixel

    @functools.cache  # noqa: B019 - there are few distinct slides
    def taps(self) -> list[tuple[int, int, int]]:
        """Every phase, tap and window pixel that meet."""
        pairs = [(phase, tap) for phase in range(self.phases) for tap in range(self.kernel)]
        meetings = [self.meeting(as_index(phase), as_index(tap)) for phase, tap in pairs]
        return [(*pair, pixel.attr) for pair, (meet, pixel) in zip(pairs, meetings) if meet.attr]


def slides(conv: Conv) -> tuple[Slide, Slide]:
    g = conv.geometry
    axes = zip(g.kernel, g.stride, g.padding, g.dilation)
    rows, columns = (Slide(*axis, backward=conv.kind == "backward_data") for axis in axes)
    return rows, columns
