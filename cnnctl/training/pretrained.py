"""`model.weights`: starting from weights that were trained elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnctl.data import Expected
from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.layers import Network
from cnnctl.training.checkpoint import Arrays, Weights, read_weights
from cnnctl.training.folder import checkpoint_of


@dataclass(frozen=True)
class Match:
    """The tensors that fit the model, and a sentence on what was loaded and what is new."""

    tensors: Arrays
    note: str


def read_pretrained(job: Job) -> Weights | None:
    source = job.model.weights
    if source is None:
        return None
    if not isinstance(source, Path):
        raise InputError(f"model.weights: cannot fetch {source}. Give the path of its .safetensors file.")
    weights = read_weights(checkpoint_of(source))
    for name, array in weights.tensors.items():
        if not np.isfinite(array).all():
            raise InputError(f"{source}: {name} holds NaN or infinity. Use weights from before it diverged.")
    return weights


def expected_by(weights: Weights | None) -> Expected:
    if weights is None or weights.meaning is None:
        return Expected()
    rule = weights.meaning.preprocessing
    return Expected(rule.channels, rule.mean, rule.std, rule.size, rule.interpolation)


def match(weights: Weights, network: Network, classes: Sequence[str], job: Job) -> Match:
    """A head for other classes is replaced. Any other mismatch is an error, unless the job allows it."""
    wanted = {p.name: tuple(p.torch_shape) for p in (*network.parameters, *network.statistics)}
    given = {name: a for name, a in weights.tensors.items() if not name.endswith(".num_batches_tracked")}
    unfit = {name: why for name in wanted | given if (why := _mismatch(name, wanted, given))}
    head = {name for name in wanted | given if _layer(name) == _layer(network.parameters[-1].name)}
    outside = [why for name, why in unfit.items() if name not in head]
    if outside and not job.model.partial:
        listed = "; ".join(outside[:5]) + (f"; and {len(outside) - 5} more" if len(outside) > 5 else "")
        remedy = "Use the layers that the weights were made for, or set model.partial: true."
        raise InputError(f"{job.model.weights} does not fit the model: {listed}. {remedy}")
    other_classes = weights.meaning is not None and weights.meaning.classes != list(classes)
    new = unfit.keys() | (head if other_classes or not head.isdisjoint(unfit) else set())
    loaded = {name: given[name] for name in wanted if name not in new}
    if not loaded:
        raise InputError(f"{job.model.weights}: no tensor fits the model. Check the layers' names and sizes.")
    fresh = ", ".join(name for name in wanted if name in new) or "none"
    return Match(loaded, f"Loaded {len(loaded)} tensors from {job.model.weights}; new: {fresh}.")


def _mismatch(name: str, wanted: dict[str, tuple[int, ...]], given: Arrays) -> str | None:
    if name not in given:
        return f"it lacks {name}"
    if name not in wanted:
        return f"the model has no {name}"
    if given[name].shape != wanted[name]:
        return f"its {name} is {list(given[name].shape)}, and the model's is {list(wanted[name])}"
    return None


def _layer(name: str) -> str:
    return name.rpartition(".")[0]
