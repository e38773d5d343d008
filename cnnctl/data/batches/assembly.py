"""The first ops of a step, which turn stored samples into the network's inputs and targets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from cnnctl.data.augment import Augmentation, Images, RandomNumbers
from cnnctl.data.augment.base import interpolate
from cnnctl.data.preprocessing import Preprocessing
from cnnctl.data.samples import Array
from cnnctl.data.signature import Signature
from cnnctl.graph.batch import Batch
from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, Value, as_index, const, where
from cnnctl.graph.tensor import Tensor
from cnnctl.tasks.targets.base import AugmentedBatch

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Fields(Generic[T]):
    """One value for each of a network's inputs, and one for each of its targets."""

    inputs: Mapping[str, T]
    targets: Mapping[str, T]

    def __iter__(self) -> Iterator[T]:
        return iter([*self.inputs.values(), *self.targets.values()])

    def map(self, change: Callable[[T], U]) -> Fields[U]:
        inputs = {name: change(x) for name, x in self.inputs.items()}
        targets = {name: change(y) for name, y in self.targets.items()}
        return Fields(inputs, targets)


def prepare_for_device(stored: Fields[Array], signature: Signature, real: DType) -> Fields[Array]:
    """Encode the targets, and standardise rows of features.

    The rows are standardised here, in float64, because on the device a large mean would cost them digits.
    """

    inputs, targets = dict(stored.inputs), {}
    for name, x in stored.inputs.items():
        rule = signature.inputs[name]
        if rule.is_rows:
            inputs[name] = np.asarray((x * np.float64(rule.scale) - rule.mean) / rule.std, real.name)
    for name, y in stored.targets.items():
        encoded = signature.outputs[name].encode_targets(y)
        targets[name] = encoded.astype(real.name) if encoded.dtype.kind == "f" else encoded
    return Fields(inputs, targets)


def assemble(
    graph: Graph,
    batch: Batch,
    stored: Fields[Tensor],
    sample_of_row: Callable[[Expr], Expr],
    rows: int,
    signature: Signature,
    augment: Sequence[Augmentation] = (),
) -> Fields[Tensor]:
    """Record the ops that gather a batch, augment it, normalise it, and cast it to the storage type.

    `stored` holds the arrays from `prepare_for_device`. `sample_of_row` is asked only about valid rows. All
    inputs of a sample get the same random changes, and each target's kind makes the target follow them.
    """
    rules = signature.inputs
    with graph.within("input"):
        sample = graph.compute((rows,), lambda n: sample_of_row(batch.source_row(n)).to(DType.int32))
        images = {name: _gather_images(graph, x, sample, rules[name]) for name, x in stored.inputs.items()}
        for number, augmentation in enumerate(augment):
            random = RandomNumbers(graph, batch, rows, f"augment.{number}")
            for name, rule in rules.items():
                if augmentation.on_rows or not rule.is_rows:
                    images[name] = augmentation.apply(images[name], random)
        inputs = {name: _normalise(each, rules[name]) for name, each in images.items()}
        main = images[signature.main]
        augmented = AugmentedBatch(graph, sample, main.size, main.source, main.mixes, main.changes)
        targets = {
            name: signature.outputs[name].kind.augment(y, augmented, signature.widths[name])
            for name, y in stored.targets.items()
        }
    return Fields(inputs, targets)


def _gather_images(graph: Graph, stored: Tensor, sample: Tensor, rule: Preprocessing) -> Images:
    """Return the formula that reads each row's stored sample, and scales integer pixels to 0..1."""
    real, scale = graph.precision.real, 1 if rule.is_rows else rule.scale

    def load(n: Expr, y: Expr, x: Expr, c: Value) -> Expr:
        return stored.at(sample.at(n), y, x, c).to(real) * scale

    shape = (sample.size, *rule.size, stored.shape[3])
    return Images(graph, shape, interpolate(load, rule.size), lambda c: _look_up(rule.mean, c, real))


def _normalise(images: Images, rule: Preprocessing) -> Tensor:
    """Compute (pixel - mean) / std. Rows of features were already standardised on the host."""
    precision, factors = images.graph.precision, [1 / std for std in rule.std]

    def value(n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        if rule.is_rows:
            return images.pixel(n, y, x, c)
        return (images.pixel(n, y, x, c) - images.mean(c)) * _look_up(factors, c, precision.real)

    return images.graph.compute((*images.shape[:3], rule.channels), value, precision.storage)


def _look_up(values: Sequence[float], channel: Value, dtype: DType, first: int = 0) -> Expr:
    """Select a channel's constant by bisection, so that the formula stays shallow."""
    if len(set(values)) == 1:
        return const(values[0], dtype)
    half = len(values) // 2
    low = _look_up(values[:half], channel, dtype, first)
    high = _look_up(values[half:], channel, dtype, first + half)
    return where(as_index(channel) < first + half, low, high)
