"""The first ops of a step: from stored samples to the network's input."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cnnctl.data.augment import Augmentation, Dice, Images
from cnnctl.data.augment.base import interpolated
from cnnctl.data.preprocessing import Preprocessing
from cnnctl.graph.batch import Batch
from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, as_index, const, where
from cnnctl.graph.tensor import Tensor


def assemble(
    graph: Graph,
    batch: Batch,
    images: Tensor,
    labels: Tensor | None,
    sample_of_row: Callable[[Expr], Expr],
    batch_size: int,
    preprocessing: Preprocessing,
    augment: Sequence[Augmentation] = (),
    classes: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Gather a batch from stored `images` and `labels`, augment it, normalise it, and only then cast it.

    `sample_of_row` is asked about valid rows only. The target is (N,) int32 classes or, after mixup or
    cutmix, (N, classes) shares that sum to one.
    """
    real = graph.precision.real
    with graph.within("input"):
        sample = graph.compute((batch_size,), lambda n: sample_of_row(batch.source_row(n)).to(DType.int32))

        def load(n: Expr, y: Expr, x: Expr, c: Value) -> Expr:
            return images.at(sample.at(n), y, x, c).to(real) * preprocessing.scale

        def mean(c: Value) -> Expr:
            return _of_channel(preprocessing.mean, c, real)

        target = labels and graph.compute((batch_size,), lambda n: labels.at(sample.at(n)))
        shape = (batch_size, *preprocessing.size, images.shape[3])
        view = Images(graph, shape, interpolated(load, preprocessing.size), mean, target, classes)
        for place, augmentation in enumerate(augment):
            view = augmentation.apply(view, Dice(graph, batch, batch_size, f"augment.{place}"))

        def normalised(n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
            return (view.pixel(n, y, x, c) - mean(c)) * _of_channel(
                [1 / s for s in preprocessing.std], c, real
            )

        x = graph.compute((*shape[:3], preprocessing.channels), normalised, graph.precision.storage)
    return x, view.target


def _of_channel(values: Sequence[float], channel: Value, dtype: DType, first: int = 0) -> Expr:
    """Looks a constant up by bisection, so that the formula stays shallow."""
    if len(set(values)) == 1:
        return const(values[0], dtype)
    half = len(values) // 2
    low = _of_channel(values[:half], channel, dtype, first)
    return where(
        as_index(channel) < first + half, low, _of_channel(values[half:], channel, dtype, first + half)
    )
