"""Computes embeddings: the features that a network gives to its head."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cnnctl.data import Fields, Samples, Signature
from cnnctl.data.batches.inference import iterate_batches
from cnnctl.data.samples import Array
from cnnctl.graph.builder import Graph
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.job.multipliers import HEAD
from cnnctl.layers import Network
from cnnctl.layers.joins import Distance
from cnnctl.layers.linear import Dense, LinearLayer
from cnnctl.layers.wiring import find_output_layers, index_by_name, list_layer_inputs
from cnnctl.training.step.inference import Inference, Results
from cnnctl.training.storage.checkpoint import Arrays
from cnnctl.training.trained import TrainedNetwork

EMBEDDING = "embedding"
TILES_AT_ONCE = 16


class Embedder:
    """Gives each sample one row of float32 features. It does not run the head."""

    def __init__(self, job: Job, signature: Signature, weights: Arrays, platform: str = "") -> None:
        self._signature = signature
        # A tile reaches the network as if it were a whole image, so that nothing blends the tiles' outputs.
        whole = {
            name: rule.model_copy(update={"resize": "stretch"}) for name, rule in signature.inputs.items()
        }
        untiled = signature.model_copy(update={"inputs": whole})
        self._network = TrainedNetwork(job, untiled, weights, platform, _EmbeddingInference)

    def embed(self, samples: Samples) -> Array:
        """Return (samples, features). With `resize: patch`, an image gets the mean of its tiles' features."""
        samples = replace(samples, targets={})
        if self._signature.preprocessing.stored_size:
            return self._run(samples)
        images = (replace(samples, rows=row) for row in samples.rows[:, None])
        return np.stack([np.concatenate([*self._embed_tiles(image)]).mean(axis=0) for image in images])

    def _embed_tiles(self, image: Samples) -> Iterator[Array]:
        for tiles in iterate_batches(image, self._signature, TILES_AT_ONCE):
            count = len(tiles.inputs[self._signature.main])
            yield self._run(Samples(tiles.inputs, {}, np.arange(count, dtype=np.int32)))

    def _run(self, samples: Samples) -> Array:
        features = np.concatenate([batch[EMBEDDING].values for batch in self._network.forward(samples)])
        return features.astype(np.float32, copy=False)


class _EmbeddingInference(Inference):
    def record_results(
        self, graph: Graph, job: Job, network: Network, given: Fields[Tensor]
    ) -> dict[str, Results]:
        name, is_flattened = _find_features(job, self.signature)
        x = {**given.inputs, **{layer.name: layer.output for layer in network.summary}}[name]
        rows, height, width, channels = x.shape
        real = graph.precision.real
        if is_flattened:  # The channels come first, as after PyTorch's `flatten`.
            features = graph.compute(
                (rows, channels, height, width), lambda n, c, i, j: x.at(n, i, j, c), real
            )
        else:
            total = graph.sum(lambda value: value, x, to=(rows, 1, 1, channels))
            features = graph.map(lambda value: value * (1 / (height * width)), total, dtype=real)
        return {EMBEDDING: (graph.map(lambda value: value, features.view((rows, features.size // rows))),)}


def _find_features(job: Job, signature: Signature) -> tuple[str, bool]:
    """Return the layer or input that the first output's head reads, and whether the head flattens it.

    The head is the task's decoder if the network has one. Otherwise it is the last dense layer, convolution
    or distance before the output.
    """
    layers = job.model.resolved_layers
    if job.model.decoder:  # A checkpoint has its layers written out, so only their names tell the decoder.
        for before, layer in itertools.pairwise(layers):
            if str(layer.name).startswith(f"{HEAD}."):
                return str(before.name), False
    by_name, sources = index_by_name(layers), list_layer_inputs(layers, next(iter(signature.inputs)))
    name = str(next(iter(find_output_layers(layers, signature.outputs).values())).name)
    while name in by_name:
        layer, name = by_name[name], sources[name][0]
        if isinstance(layer, LinearLayer | Distance):
            return name, isinstance(layer, Dense | Distance)
    return name, True
