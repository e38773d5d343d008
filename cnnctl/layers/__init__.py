"""Layers and losses. Importing a module here registers its types."""

from cnnctl.layers import activations, dropout, joins, linear, norms, pooling, resampling
from cnnctl.layers.activations import Activation
from cnnctl.layers.base import Layer, Learned
from cnnctl.layers.losses import CrossEntropy, Loss
from cnnctl.layers.network import LayerSummary, Network, build_network
from cnnctl.layers.parameters import Parameter
from cnnctl.layers.wiring import flatten, resolve

__all__ = [
    "Activation", "CrossEntropy", "Layer", "LayerSummary", "Learned", "Loss", "Network", "Parameter",
    "activations", "build_network", "dropout", "flatten", "joins", "linear", "norms", "pooling", "resampling",
    "resolve",
]  # fmt: skip
