"""Layers and losses. Importing this package registers all the built-in types."""

from cnnctl.layers import activations, detection, dropout, joins, linear, norms, pooling, resampling
from cnnctl.layers.activations import Activation
from cnnctl.layers.base import Layer, Learned, Misfit
from cnnctl.layers.losses import CrossEntropy, Loss, Pointwise, SoftmaxLoss
from cnnctl.layers.network import LayerSummary, Network, build_network
from cnnctl.layers.parameters import Layout, Parameter
from cnnctl.layers.wiring import INPUT, OUTPUT, check_wiring, resolve_layers, walk_layers

__all__ = [
    "INPUT", "OUTPUT", "Activation", "CrossEntropy", "Layer", "LayerSummary", "Layout", "Learned", "Loss",
    "Misfit", "Network", "Parameter", "Pointwise", "SoftmaxLoss", "activations", "build_network",
    "check_wiring", "detection", "dropout", "joins", "linear", "norms", "pooling", "resampling",
    "resolve_layers", "walk_layers",
]  # fmt: skip
