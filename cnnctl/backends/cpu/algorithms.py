"""The CPU's convolution algorithms: which apply, their knobs by rule, and which to try first."""

from __future__ import annotations

import math
import operator
from dataclasses import asdict, replace

from cnnctl.backends.base import Algorithm, Unsupported
from cnnctl.graph.ops import Conv
from cnnctl.kernels.cpu.depthwise import Depthwise, DepthwiseFilter
from cnnctl.kernels.cpu.direct import Direct, DirectFilter
from cnnctl.kernels.cpu.im2col import Im2col, Im2colFilter
from cnnctl.kernels.cpu.product import tile_widths
from cnnctl.kernels.cpu.slabs import FEW_CHANNELS
from cnnctl.kernels.cpu.slides import slides
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.cpu.template import ConvTemplate, Knobs
from cnnctl.kernels.cpu.toom_cook import largest_tile, products
from cnnctl.kernels.cpu.winograd import Winograd, WinogradFilter
from cnnctl.kernels.sizes import ceil_div, even_size

WINOGRAD_TILES = {f"winograd_{m}x{m}": m for m in range(2, 7)}
TEMPLATES: dict[str, tuple[type[ConvTemplate], type[ConvTemplate]]] = {
    "direct": (Direct, DirectFilter),
    "1x1": (Direct, DirectFilter),
    "im2col": (Im2col, Im2colFilter),
    "depthwise": (Depthwise, DepthwiseFilter),
    **dict.fromkeys(WINOGRAD_TILES, (Winograd, WinogradFilter)),
}
LARGEST_BOX = 5 << 20  # bytes of transformed sources
CACHE_BYTES = 256 << 10  # what a box may fill of a core's own cache


def objection(conv: Conv, name: str) -> str | None:
    """Why an algorithm cannot run a convolution."""
    g = conv.geometry
    if name not in TEMPLATES:
        return f"the CPU's algorithms are {', '.join(TEMPLATES)}"
    if name == "1x1" and g.kernel != (1, 1):
        return "the kernel is not 1x1"
    if name == "depthwise" and not (
        g.groups == g.in_channels == g.out_channels and math.prod(g.kernel) <= 81
    ):
        return "needs one filter per channel, of 81 taps at most"
    if name == "im2col" and g.groups > 1:
        return "needs one group"
    if name not in ("direct", "1x1", "depthwise") and g.kernel == (1, 1):
        return "needs a kernel larger than 1x1"
    if name in ("im2col", "depthwise") and conv.kind == "backward_data":
        return "the stride is too large" if max(g.stride) > (1 if name == "im2col" else 4) else None
    if name in WINOGRAD_TILES:
        if max(map(operator.mul, g.stride, g.dilation)) > 2 or (g.groups > 1 and g.filter_shape[2] < 4):
            return "needs a stride or a dilation of 2 at most, and groups of 4 channels or more"
        if WINOGRAD_TILES[name] > min(map(largest_tile, slides(conv))):
            return "the kernel is too large for this tile"
    return None


def template(conv: Conv, algorithm: Algorithm, target: Target, threads: int) -> ConvTemplate:
    if problem := objection(conv, algorithm.name):
        raise Unsupported(problem)
    if unknown := dict(algorithm.knobs).keys() - asdict(Knobs(0)).keys():
        raise Unsupported(f"it has no knob {', '.join(sorted(unknown))}")
    knobs = Knobs(**dict(algorithm.knobs)) if algorithm.knobs else Rules(conv, target).knobs(algorithm.name)
    return TEMPLATES[algorithm.name][conv.kind == "backward_filter"](conv, target, threads, knobs)


class Rules:
    """Choices from the shape alone."""

    def __init__(self, conv: Conv, target: Target) -> None:
        self.conv, self.target, self.slides = conv, target, slides(conv)
        g, self.lanes, self.itemsize = conv.geometry, target.lanes(conv.dtype), conv.dtype.itemsize
        backward = conv.kind == "backward_data"
        self.sources, self.results = (
            (g.out_channels, g.in_channels) if backward else (g.in_channels, g.out_channels)
        )
        self.sides = tuple(map(ceil_div, g.size, g.stride)) if backward else g.out_size
        self.widths = tile_widths(target, self.results // g.groups, conv.dtype)

    def algorithms(self) -> list[Algorithm]:
        possible = sorted((name for name in TEMPLATES if not objection(self.conv, name)), key=self.cycles)
        if "1x1" in possible:
            possible.remove("direct")  # the same kernel
        impossible = [Algorithm(name) for name in TEMPLATES if objection(self.conv, name)]
        return [_algorithm(name, self.knobs(name)) for name in possible] + impossible

    def variants(self, algorithm: Algorithm) -> list[Algorithm]:
        name, base = algorithm.name, Knobs(**dict(algorithm.knobs))
        options = [replace(base, cells=base.cells * 2), replace(base, cells=max(1, base.cells // 2))]
        if name != "depthwise":
            options += [replace(base, vectors=vectors) for vectors in self.widths if vectors != base.vectors]
        return [_algorithm(name, knobs) for knobs in options]

    def cells(self, tile: tuple[int, int]) -> int:
        return self.conv.geometry.batch * math.prod(map(ceil_div, self.sides, tile))

    def tile(self, name: str) -> tuple[int, int]:
        """A Winograd tile is one cell along an axis that it would not help."""
        if name not in WINOGRAD_TILES:
            return 1, 1
        size = WINOGRAD_TILES[name]
        rows, columns = (
            min(size * s.dilation, side) if s.kernel > s.stride else 1
            for s, side in zip(self.slides, self.sides)
        )
        return rows, columns

    def cycles(self, name: str) -> float:
        """A rough estimate, at two multiply-adds of vectors per cycle."""
        g, tile = self.conv.geometry, self.tile(name)
        # In vectors, for all groups together.
        sources, results = (
            g.groups * ceil_div(n // g.groups, self.lanes) for n in (self.sources, self.results)
        )
        terms = self.sources // g.groups * results
        if name not in WINOGRAD_TILES:
            return (
                self.cells(tile)
                * math.prod(g.kernel)
                * terms
                / 2
                * {"depthwise": 0, "im2col": 1.3}.get(name, 1.05)
            )
        planes = products(self.slides, tile)
        uncached = max(1, planes * terms * self.lanes * self.itemsize / (4 << 20))  # the transformed filters
        return (
            planes
            * (self.cells(tile) * (terms / 2 + 5 * sources + 5 * results) + 5 * terms)
            * math.pow(uncached, 0.08)
        )

    def knobs(self, name: str) -> Knobs:
        g, vectors = self.conv.geometry, 1 if name == "depthwise" else self.widths[0]
        if name in WINOGRAD_TILES:
            return self._winograd_knobs(self.tile(name), vectors)
        taps, panel = math.prod(g.kernel), vectors * self.lanes * self.itemsize
        rows, columns = self.slides
        sources = self.sources * (taps if name == "im2col" else rows.step * columns.step)
        fitting = CACHE_BYTES // ((sources + self.results * rows.phases * columns.phases) * self.itemsize)
        if name == "depthwise":
            return Knobs(max(fitting, 49))
        if self.conv.kind == "backward_filter":
            return Knobs(256 if self.sources <= FEW_CHANNELS else 128, vectors)
        depth = even_size(self.sources // g.groups, max(32, (32 << 10) // (taps * panel)), self.lanes)
        cells = max(100, min(fitting // 2, 512))
        repack = self.cells((1, 1)) <= cells and not self.conv.operands[1].attr.root.constant
        return Knobs(cells, vectors, self.sources if name == "im2col" else depth, int(repack))

    def _winograd_knobs(self, tile: tuple[int, int], vectors: int) -> Knobs:
        count, planes = self.cells(tile), products(self.slides, tile)
        weights = planes * self.sources * self.results * self.itemsize
        if self.conv.kind == "backward_filter":
            return Knobs(64, vectors, 32, 0, *tile)
        if weights > 4 << 20 and count <= 256:
            return Knobs(
                min(count, 128, max(32, LARGEST_BOX // (planes * self.sources * self.itemsize))),
                vectors,
                even_size(self.sources, 128, self.lanes),
                1,
                *tile,
            )
        fitting = CACHE_BYTES // (planes * (self.sources + self.results) * self.itemsize)
        return Knobs(max(fitting, 32), vectors, even_size(self.sources, 512, self.lanes), 0, *tile)


def _algorithm(name: str, knobs: Knobs) -> Algorithm:
    usual = asdict(Knobs(0))
    return Algorithm(name, tuple((k, v) for k, v in asdict(knobs).items() if v != usual[k]))
