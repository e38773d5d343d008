"""The first ops of a step: from stored samples to the network's inputs and targets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from cnnctl.data.augment import Augmentation, Dice, Images
from cnnctl.data.augment.base import interpolated
from cnnctl.data.preprocessing import Preprocessing
from cnnctl.data.samples import Array
from cnnctl.data.signature import Signature
from cnnctl.graph.batch import Batch
from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType, is_float
from cnnctl.graph.expr import Expr, Value, as_index, const, where
from cnnctl.graph.maths import clamp, maximum
from cnnctl.graph.tensor import Tensor
from cnnctl.tasks.masks import IGNORED

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Fields(Generic[T]):
    """Something for each of a network's inputs, and for each of its targets."""

    inputs: Mapping[str, T]
    targets: Mapping[str, T]

    def __iter__(self) -> Iterator[T]:
        return iter([*self.inputs.values(), *self.targets.values()])

    def map(self, change: Callable[[T], U]) -> Fields[U]:
        inputs, targets = (
            {name: change(x) for name, x in each.items()} for each in (self.inputs, self.targets)
        )
        return Fields(inputs, targets)


def for_device(stored: Fields[Array], signature: Signature, real: DType) -> Fields[Array]:
    """Rows of numbers are standardised here, in float64, as a large mean would cost them their digits."""

    def prepared(x: Array, rule: Preprocessing) -> Array:
        if not rule.is_rows:
            return x
        return np.asarray((x * np.float64(rule.scale) - rule.mean) / rule.std, real.name)

    targets = {name: signature.outputs[name].encoded(y) for name, y in stored.targets.items()}
    return Fields(
        {name: prepared(x, signature.inputs[name]) for name, x in stored.inputs.items()},
        {name: y.astype(real.name) if y.dtype.kind == "f" else y for name, y in targets.items()},
    )


def assemble(
    graph: Graph,
    batch: Batch,
    stored: Fields[Tensor],
    sample_of_row: Callable[[Expr], Expr],
    rows: int,
    signature: Signature,
    augment: Sequence[Augmentation] = (),
    sizes: Tensor | None = None,
) -> Fields[Tensor]:
    """Gather a batch from what `for_device` gives, augment it, normalise it, and only then cast it.

    `sample_of_row` is asked about valid rows only. Given the `sizes` of the stored images, a random patch is
    cut from each. All inputs of a sample, and its masks, get the same random changes.
    """
    with graph.within("input"):
        sample = graph.compute((rows,), lambda n: sample_of_row(batch.source_row(n)).to(DType.int32))
        place = _patches(Dice(graph, batch, rows, "patch"), sample, sizes, signature.preprocessing.size)
        views = {
            name: _view(graph, x, place, rows, signature.inputs[name]) for name, x in stored.inputs.items()
        }
        for number, augmentation in enumerate(augment):
            dice = Dice(graph, batch, rows, f"augment.{number}")
            suited = (
                name for name, rule in signature.inputs.items() if augmentation.on_rows or not rule.is_rows
            )
            views |= {name: augmentation.apply(views[name], dice) for name in suited}
        main = views[signature.main]
        return Fields(
            {name: _normalised(view, signature.inputs[name]) for name, view in views.items()},
            {
                name: _mask(main, y, place)
                if len(y.shape) == 3
                else _target(main, y, sample, signature.widths[name])
                for name, y in stored.targets.items()
            },
        )


Place = Callable[[Expr, Expr, Expr], tuple[Expr, Expr, Expr]]  # from row, y and x to sample, y and x


def _patches(dice: Dice, sample: Tensor, sizes: Tensor | None, patch: tuple[int, int]) -> Place:
    if sizes is None:
        return lambda n, y, x: (sample.at(n), y, x)

    def start(axis: int) -> Tensor:
        return dice.per_row(
            lambda n: dice.below(str(axis), n, maximum(sizes.at(sample.at(n), axis) - patch[axis], 0) + 1)
        )

    top, left = start(0), start(1)
    return lambda n, y, x: (sample.at(n), y + top.at(n), x + left.at(n))


def _view(graph: Graph, images: Tensor, place: Place, rows: int, rule: Preprocessing) -> Images:
    real = graph.precision.real

    def load(n: Expr, y: Expr, x: Expr, c: Value) -> Expr:
        return images.at(*place(n, y, x), c).to(real) * (1 if rule.is_rows else rule.scale)

    shape = (rows, *rule.size, images.shape[3])
    return Images(graph, shape, interpolated(load, rule.size), lambda c: _of_channel(rule.mean, c, real))


def _normalised(view: Images, rule: Preprocessing) -> Tensor:
    precision = view.graph.precision

    def value(n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        if rule.is_rows:
            return view.pixel(n, y, x, c)
        return (view.pixel(n, y, x, c) - view.mean(c)) * _of_channel(
            [1 / s for s in rule.std], c, precision.real
        )

    return view.graph.compute((*view.shape[:3], rule.channels), value, precision.storage)


def _mask(view: Images, masks: Tensor, place: Place) -> Tensor:
    """The class at the nearest pixel to where the image was read, or -1."""

    def nearest(at: Expr, length: int) -> Expr:
        return (
            (clamp(at, 0, length - 1) + 0.5).to(DType.int32)
            if is_float(at.dtype)
            else clamp(at, 0, length - 1)
        )

    def value(n: Expr, y: Expr, x: Expr) -> Expr:
        y, x, inside = view.source(n, y, x)
        stored = masks.at(*place(n, nearest(y, view.size[0]), nearest(x, view.size[1])))
        return where(inside & (stored < IGNORED), stored, -1)

    return view.graph.compute(view.shape[:3], value)


def _target(view: Images, stored: Tensor, sample: Tensor, width: int) -> Tensor:
    """(N,) classes or (N, width) numbers. Mixing turns classes into shares that sum to one."""
    graph, real, rows = view.graph, view.graph.precision.real, view.shape[0]
    if len(stored.shape) == 2:
        target = graph.compute((rows, width), lambda n, k: stored.at(sample.at(n), k).to(real))
    else:
        target = graph.compute((rows,), lambda n: stored.at(sample.at(n)))
    for partner, share in view.mixes:
        target = _mixed(graph, target, width, partner, share)
    return target


def _mixed(
    graph: Graph, target: Tensor, width: int, partner: Callable[[Expr], Expr], share: Callable[[Expr], Expr]
) -> Tensor:
    def held(n: Expr, k: Expr) -> Expr:
        if len(target.shape) == 2:
            return target.at(n, k)
        return where(target.at(n).equals(k), 1.0, 0.0).to(graph.precision.real)

    return graph.compute(
        (target.shape[0], width), lambda n, k: held(n, k) + (held(partner(n), k) - held(n, k)) * share(n)
    )


def _of_channel(values: Sequence[float], channel: Value, dtype: DType, first: int = 0) -> Expr:
    """Looks a constant up by bisection, so that the formula stays shallow."""
    if len(set(values)) == 1:
        return const(values[0], dtype)
    half = len(values) // 2
    low = _of_channel(values[:half], channel, dtype, first)
    return where(
        as_index(channel) < first + half, low, _of_channel(values[half:], channel, dtype, first + half)
    )
