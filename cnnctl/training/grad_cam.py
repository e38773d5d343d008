"""Grad-CAM (Selvaraju et al., 2017) shows which parts of an image raised the score of a class.

With A the network's last feature map, and s the class's score before any softmax:

    weight[c] = mean over all pixels of ds / dA[:, :, c]
    heat = relu(sum over c of weight[c] * A[:, :, c])

Autodiff records the backward pass from the score to A, and it is compiled together with the forward pass.
"""

from __future__ import annotations

import functools
from dataclasses import replace

import numpy as np

from cnnctl.compiler.autodiff import differentiate
from cnnctl.data import Fields, Samples, Signature
from cnnctl.data.samples import Array, Indices
from cnnctl.errors import InputError
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.expr import Expr, where
from cnnctl.graph.maths import maximum
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.layers import Network
from cnnctl.layers.wiring import find_output_layers, list_layer_inputs
from cnnctl.tasks import Classification, MultiLabel, Regression
from cnnctl.training.step.inference import Inference, Results
from cnnctl.training.storage.checkpoint import Arrays
from cnnctl.training.trained import TrainedNetwork


def list_explainable_outputs(signature: Signature) -> list[str]:
    """List the outputs whose channels are scores or values of a whole image."""
    if signature.preprocessing.is_rows or not signature.preprocessing.stored_size:
        return []
    tasks = signature.outputs
    return [name for name in tasks if isinstance(tasks[name], Classification | MultiLabel | Regression)]


class GradCam:
    """Explains one output of a trained network."""

    def __init__(
        self, job: Job, signature: Signature, weights: Arrays, platform: str = "", *, output: str
    ) -> None:
        self.output = output
        # The channel to explain reaches the device in the way that a classifier's label does.
        outputs = {**signature.outputs, output: Classification(classes=signature.outputs[output].names)}
        signature = signature.model_copy(update={"outputs": outputs})
        inference = functools.partial(_GradCamInference, output=output)
        self._network = TrainedNetwork(job, signature, weights, platform, inference)

    def compute_heat(self, samples: Samples, channels: Indices) -> Array:
        """Explain one channel of the output for each sample. The result has the feature map's size."""
        targets = np.zeros(len(samples.x), np.int32)
        targets[samples.rows] = channels
        batches = self._network.forward(replace(samples, targets={self.output: targets}))
        return np.concatenate([batch[self.output].values[..., 0] for batch in batches])


class _GradCamInference(Inference):
    def __init__(self, job: Job, signature: Signature, rows: int, precision: Precision, output: str) -> None:
        self._output = output
        super().__init__(job, signature, rows, precision)

    def record_results(
        self, graph: Graph, job: Job, network: Network, given: Fields[Tensor]
    ) -> dict[str, Results]:
        features = self._find_last_feature_map(job, network)
        scores, chosen = network.outputs[self._output], given.targets[self._output]

        def select_score(n: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
            return where(chosen.at(n).equals(c), scores.at(n, i, j, c), 0.0)

        # Samples do not influence each other in inference, so one sum gives each its own gradient.
        total = graph.reduce("sum", scores.shape, select_score, to=())
        # Autodiff gives the gradients of leaves, so the tape must begin after the feature map.
        made_at = max((at for at, rule in enumerate(graph.rules) if features in rule.outputs), default=-1)
        del graph.rules[: made_at + 1]
        gradient = differentiate(graph, total, [features])[features]

        rows, height, width, channels = features.shape
        weights = graph.sum(lambda g: g * (1 / (height * width)), gradient, to=(rows, 1, 1, channels))
        weighted = graph.sum(lambda a, w: a * w, features, weights, to=(rows, height, width, 1))
        return {self._output: (graph.map(lambda value: maximum(value, 0), weighted),)}

    def _find_last_feature_map(self, job: Job, network: Network) -> Tensor:
        """Return the last layer's output that has several pixels and leads from the image to the scores."""
        layers, signature = job.model.resolved_layers, self.signature
        sources = list_layer_inputs(layers, next(iter(signature.inputs)))
        after_image = {signature.main}
        for name in sources:
            if after_image.intersection(sources[name]):
                after_image.add(name)
        before_scores = {str(find_output_layers(layers, signature.outputs)[self._output].name)}
        for layer in reversed(network.summary):
            if layer.name in before_scores:
                if layer.name in after_image and layer.output.shape[1:3] != (1, 1):
                    return layer.output
                before_scores.update(sources[layer.name])
        raise InputError("Grad-CAM needs a feature map, and no layer of this network computes one.")
