"""Reads `model.weights`, and fits those weights to the job's network."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cnnctl.data import Expected, Signature
from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.job.backbone import find_backbone
from cnnctl.job.multipliers import HEAD
from cnnctl.job.timm import CONFIG, find_network
from cnnctl.job.zoo import zoo_entry
from cnnctl.layers import Network, walk_layers
from cnnctl.layers.linear import Conv2d
from cnnctl.training.hub import WEIGHTS, fetch, read_config
from cnnctl.training.storage.checkpoint import Arrays, Weights, read_weights
from cnnctl.training.storage.folder import find_checkpoint
from cnnctl.training.watcher import Watcher
from cnnctl.units import join_names

Shapes = dict[str, tuple[int, ...]]

MAX_LISTED = 8  # A note names at most this many new tensors.
IMAGENET_CLASSES = 1000
IMAGENET = Expected(3, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (224, 224), "bicubic")


@dataclass(frozen=True)
class Match:
    """The tensors that fit the model, and a sentence on what was loaded and what is new."""

    tensors: Arrays
    note: str


def read_pretrained(job: Job, watcher: Watcher) -> Weights | None:
    source = job.model.weights
    if source is None:
        return None
    path = _find_weights_file(source) if isinstance(source, Path) else fetch(source, watcher)
    weights = read_weights(path)
    for name, array in weights.tensors.items():
        if not np.isfinite(array).all():
            raise InputError(f"{source}: {name} holds NaN or infinity. Use weights from before it diverged.")
    if weights.meaning:
        return weights
    return replace(
        weights, expected=read_config(path.with_name(CONFIG)) or _infer_input(weights, job, watcher)
    )


def _find_weights_file(source: Path) -> Path:
    """A folder may be a copy of a model from the hub, or a run."""
    return source / WEIGHTS if (source / WEIGHTS).is_file() else find_checkpoint(source)


def _infer_input(weights: Weights, job: Job, watcher: Watcher) -> Expected:
    """Bare tensors show how many channels their input has, and their head shows whether it is ImageNet."""
    layers = list(walk_layers(job.model.resolved_layers))
    first, last = layers[0], layers[-1]
    filters = weights.tensors.get(f"{first.name}.weight")
    head = weights.tensors.get(f"{last.name}.weight", np.empty(0))
    if not isinstance(first, Conv2d) or filters is None or filters.ndim != 4:
        return Expected()
    channels = filters.shape[1] * first.groups
    designed_for = zoo_entry(job.model.zoo).classes if job.model.zoo else None
    if channels == 3 and designed_for == IMAGENET_CLASSES and head.shape[:1] == (IMAGENET_CLASSES,):
        watcher.note(f"{job.model.weights} has no {CONFIG} beside it, so it is taken to be ImageNet's.")
        return IMAGENET
    return Expected(channels)


def get_expected_input(weights: Weights | None) -> Expected:
    """Return what is known of the input that these weights were trained on."""
    if weights is None:
        return Expected()
    if weights.meaning is None:
        return weights.expected or Expected()
    rule = weights.meaning.preprocessing
    return Expected(
        rule.channels,
        rule.mean,
        rule.std,
        rule.size,
        rule.interpolation,
        rule.dtype,
        weights.meaning.encoders,
    )


def match_weights(weights: Weights, network: Network, signature: Signature, job: Job) -> Match:
    """Adapt the first convolution to the bands of the images, and replace a head that is for other classes.

    Any other mismatch is an error, unless the job allows it.
    """
    wanted = {p.name: tuple(p.torch_shape) for p in (*network.parameters, *network.statistics)}
    given = {name: a for name, a in weights.tensors.items() if not name.endswith(".num_batches_tracked")}
    adapted = _adapt_input_filters(given, wanted, _find_input_layers(network, signature, job))
    given |= adapted
    unfit = {name: why for name in wanted | given if (why := _explain_mismatch(name, wanted, given))}
    heads = {output: _list_head_tensors(network, output, wanted | given) for output in signature.outputs}
    in_heads = set().union(*heads.values())
    expected = in_heads | _list_swapped_tensors(given, wanted, job)
    _refuse_mismatches([why for name, why in unfit.items() if name not in expected], job)

    known_classes = [task.names for task in (weights.meaning or signature).outputs.values()]
    new = set(unfit)
    for output, head in heads.items():
        if signature.outputs[output].names not in known_classes or head & unfit.keys():
            new |= head
    loaded = {name: given[name] for name in wanted if name not in new}
    if not loaded:
        raise InputError(f"{job.model.weights}: no tensor fits the model. Check the layers' names and sizes.")
    fresh = join_names([name for name in wanted if name in new], MAX_LISTED) or "none"
    notes = [f"Loaded {len(loaded)} tensors from {job.model.weights}; new: {fresh}."]
    notes += [f"{name} is adapted to {wanted[name][1]} channels." for name in adapted if name in loaded]
    return Match(loaded, " ".join(notes))


def _find_input_layers(network: Network, signature: Signature, job: Job) -> set[str]:
    """Return the names of the convolutions that read an input: the first layer, and those that name one."""
    first = next((layer.name for layer in network.summary if layer.parameters), None)
    convolutions = (layer for layer in walk_layers(job.model.resolved_layers) if isinstance(layer, Conv2d))
    return {
        str(layer.name)
        for layer in convolutions
        if layer.groups == 1 and (layer.name == first or signature.inputs.keys() & layer.sources)
    }


def _adapt_input_filters(given: Arrays, wanted: Shapes, layers: set[str]) -> Arrays:
    """Repeat grey or RGB filters over the bands as timm does, scaled so that their output keeps its size."""
    adapted = {}
    for name in sorted({f"{layer}.weight" for layer in layers} & given.keys() & wanted.keys()):
        filters, (outputs, bands, *kernel) = given[name], wanted[name]
        if filters.shape in [(outputs, own, *kernel) for own in {1, 3} - {bands}]:
            own = filters.shape[1]
            adapted[name] = filters[:, np.arange(bands) % own] * (own / bands)
    return adapted


def _list_head_tensors(network: Network, output: str, names: Iterable[str]) -> set[str]:
    """The head is the last layer with parameters before an output."""
    end = max(place for place, layer in enumerate(network.summary) if layer.output is network.outputs[output])
    head = next((layer.name for layer in network.summary[end::-1] if layer.parameters), "")
    return {name for name in names if name.rpartition(".")[0] == head}


def _list_swapped_tensors(given: Arrays, wanted: Shapes, job: Job) -> set[str]:
    """If the model has a decoder in place of the weights' classifier, list the tensors of both."""
    network = find_network(job.model.weights)
    backbone = find_backbone(zoo_entry(network).blocks) if network else job.model.backbone
    classifier = {layer.name for layer in walk_layers(backbone.classifier)} if backbone else set()
    unused = {name for name in given.keys() - wanted.keys() if name.rpartition(".")[0] in classifier}
    decoder = {name for name in wanted if name.startswith(f"{HEAD}.")} - given.keys()
    # Weights may have been saved without their classifier, and then only a default decoder may be new.
    is_default = job.model.decoder and job.model.backbone
    return unused | decoder if decoder and (unused or is_default) else set()


def _explain_mismatch(name: str, wanted: Shapes, given: Arrays) -> str | None:
    if name not in given:
        return f"it lacks {name}"
    if name not in wanted:
        return f"the model has no {name}"
    if given[name].shape != wanted[name]:
        return f"its {name} is {list(given[name].shape)}, and the model's is {list(wanted[name])}"
    return None


def _refuse_mismatches(reasons: list[str], job: Job) -> None:
    if reasons and not job.model.partial:
        listed = "; ".join(reasons[:5]) + (f"; and {len(reasons) - 5} more" if len(reasons) > 5 else "")
        remedy = "Use the layers that the weights were made for, or set model.partial: true."
        raise InputError(f"{job.model.weights} does not fit the model: {listed}. {remedy}")
