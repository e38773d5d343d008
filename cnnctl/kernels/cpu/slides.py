"""How a convolution pass moves along one spatial axis."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from cnnctl.graph.expr import Expr, as_index
from cnnctl.graph.ops import Conv, Pair
from cnnctl.graph.tensor import Shape
from cnnctl.kernels.language import Kernel
from cnnctl.kernels.sizes import ceil_div


@dataclass(frozen=True)
class Slide:
    """A pass, seen as cells that each read a window of the source and yield some results.

    Going forward a cell is one result, and the next starts a stride further. Going backward (the data
    gradient) a cell is a stride's worth of results, called its phases, and the next starts one pixel further.
    The filter gradient slides as the forward pass does.

    A dilation may be written as a `weave` instead. The map is then so many interleaved ones, which are
    convolved apart from each other, as images are, and with no dilation.
    """

    kernel: int
    stride: int
    padding: int
    dilation: int
    backward: bool
    weave: int = 1

    @property
    def phases(self) -> int:
        return self.stride if self.backward else 1

    @property
    def pitch(self) -> int:
        """Source pixels per staged one: those that no tap meets are left out."""
        return self.stride if self.kernel == 1 and not self.backward else self.weave

    @property
    def step(self) -> int:
        """Staged pixels from one cell to the next."""
        return 1 if self.backward or self.kernel == 1 else self.stride

    @property
    def first(self) -> int:
        """The source pixel where cell 0's window starts."""
        reach = (self.kernel - 1) * self.dilation * self.weave
        return -((reach - self.padding) // self.stride) if self.backward else -self.padding

    def span(self, cells: int) -> int:
        """Staged pixels that so many cells read."""
        return (cells - 1) * self.step + 1 + max(offset for _, _, offset in self.taps())

    def meeting(self, phase: Expr, tap: Expr) -> tuple[Expr, Expr]:
        """Whether a tap contributes to a phase, and the pixel of the window that it then reads."""
        if not self.backward:
            return phase.equals(0), tap * self.dilation
        reach = (self.padding - self.first * self.stride) // self.weave
        shifted = phase + (reach + self.stride) - tap * self.dilation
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


Slides = tuple[Slide, Slide]


def slides(conv: Conv, woven: bool = False) -> Slides:
    """If `woven`, so is each dilation that comes with no stride."""

    def slide(kernel: int, stride: int, padding: int, dilation: int) -> Slide:
        weave = dilation if woven and stride == 1 < kernel else 1
        return Slide(kernel, stride, padding, dilation // weave, conv.kind == "backward_data", weave)

    g = conv.geometry
    rows, columns = map(slide, g.kernel, g.stride, g.padding, g.dilation)
    return rows, columns


def cell_grid(conv: Conv, slides: Slides, tile: Pair = (1, 1)) -> Shape:
    """The images, rows and columns of tiles of so many cells."""
    g, (rows, columns) = conv.geometry, slides
    sides = zip(g.size if rows.backward else g.out_size, slides, tile)
    images = g.batch * rows.weave * columns.weave
    return images, *(ceil_div(side, slide.weave * slide.phases * cells) for side, slide, cells in sides)
