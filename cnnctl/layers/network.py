"""Builds a network: it records the ops of a list of layers in a graph, and collects their parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cnnctl.graph.batch import Batch, stream_number
from cnnctl.graph.builder import Graph
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr, const, pick
from cnnctl.graph.ops import Conv
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.base import Layer, Learned, Misfit, Role, format_shape
from cnnctl.layers.initializers import Initializer
from cnnctl.layers.parameters import Layout, Parameter
from cnnctl.layers.wiring import (
    check_wiring,
    find_output_layers,
    index_by_name,
    make_layer_error,
    resolve_layers,
)

MAX_ELEMENTS = 2**31 - 1  # This limits all parameters together, and each feature map of one sample.


@dataclass(frozen=True)
class LayerSummary:
    """One row of the table that describes a network."""

    name: str
    type: str
    output: Tensor
    parameters: int  # A shared parameter counts only for the layer that owns it.
    flops: int  # These are the FLOPs of the layer's forward convolution, for one sample.


@dataclass(frozen=True)
class Network:
    """The result of recording a forward pass."""

    outputs: dict[str, Tensor]
    parameters: list[Parameter]
    statistics: list[Parameter]  # These are the running statistics, which the optimizer does not update.
    summary: list[LayerSummary]  # A layer comes after the layers that are nested in it.


def build_network(
    graph: Graph,
    batch: Batch,
    layers: Sequence[Layer],
    inputs: Mapping[str, Tensor],
    classes: Mapping[str, int],
    training: bool,
    known: Mapping[str, Tensor] | None = None,
) -> Network:
    """Record the forward pass in `graph`.

    Each input is (batch, height, width, channels). `classes` names the network's outputs, and gives the
    number of classes or targets of each. If a layer's output is already `known`, later layers read that.
    """
    layers = resolve_layers(layers)
    check_wiring(layers, list(inputs), classes)
    by_name = index_by_name(layers)
    last_layers = {output: str(layer.name) for output, layer in find_output_layers(layers, classes).items()}
    class_counts = _assign_class_counts(list(by_name), {last_layers[name]: classes[name] for name in classes})

    net = _NetworkBuilder(graph, batch, training, by_name, class_counts, dict(inputs), known or {})
    net.chain(layers, next(iter(inputs.values())))
    outputs = {output: net.outputs[layer] for output, layer in last_layers.items()}
    return Network(outputs, list(net.parameters.values()), list(net.statistics.values()), net.summary)


def _assign_class_counts(layers: Sequence[str], output_counts: Mapping[str, int]) -> dict[str, int]:
    """Give each layer the class count of the first output at or after it, or else that of the last output."""
    last_output = next(name for name in reversed(layers) if name in output_counts)
    count = output_counts[last_output]
    counts = {}
    for name in reversed(layers):
        count = output_counts.get(name, count)
        counts[name] = count
    return counts


@dataclass
class _NetworkBuilder:
    """Implements the `Builder` protocol, where its methods are described."""

    graph: Graph
    batch: Batch
    training: bool
    layers: dict[str, Layer]
    class_counts: dict[str, int]
    outputs: dict[str, Tensor]  # This holds the network's inputs, and the output of each finished layer.
    known: Mapping[str, Tensor]
    parameters: dict[str, Parameter] = field(default_factory=dict)
    statistics: dict[str, Parameter] = field(default_factory=dict)
    summary: list[LayerSummary] = field(default_factory=list)
    parameter_counts: Counter[str] = field(default_factory=Counter)
    total_parameters: int = 0

    @property
    def classes(self) -> int:
        return self.class_counts[self.graph.layer]

    def chain(self, layers: Sequence[Layer], x: Tensor) -> Tensor:
        for layer in layers:
            name, first_op = str(layer.name), len(self.graph.ops)
            inputs = [self.outputs[source] for source in layer.sources] or [x]
            with self.graph.within(name):
                # A layer with a known output is still built, so that its parameters are declared and saved.
                x = self.known.get(name, self._build_layer(layer, inputs))
            self.outputs[name] = x
            convs = [op for op in self.graph.ops[first_op:] if isinstance(op, Conv) and op.layer == name]
            flops = sum(conv.geometry.flops for conv in convs) // x.shape[0]
            self.summary.append(LayerSummary(name, layer.type, x, self.parameter_counts[name], flops))
        return x

    def _build_layer(self, layer: Layer, inputs: list[Tensor]) -> Tensor:
        try:
            y = layer.build(self, *inputs)
            if y.size // y.shape[0] > MAX_ELEMENTS:
                shape = format_shape(y.shape[1:])
                raise Misfit(f"its {shape} output is over the limit of {MAX_ELEMENTS:,} values.")
        except Misfit as problem:
            shapes = " and ".join(format_shape(x.shape[1:]) for x in inputs)
            raise make_layer_error(layer, f"on input {shapes}, {problem}") from None
        return y

    def get_random_stream(self, layer: Layer) -> Expr:
        return self._random_streams[str(layer.name)].at()

    @cached_property
    def _random_streams(self) -> dict[str, Tensor]:
        """The stream number of each random layer, as an element of one table on the device.

        If the number were a constant in the formula, equal layers could not share their kernels.
        """
        names = [name for name, layer in self.layers.items() if layer.is_random]
        numbers = [const(stream_number(name), DType.uint32) for name in names]
        table = self.graph.compute((len(names),), lambda index: pick(index, numbers))
        return {name: table.view((), i) for i, name in enumerate(names)}

    def get_owner(self, layer: Learned) -> Learned:
        owner = self.layers[layer.share] if layer.share else layer
        assert isinstance(owner, Learned)
        return owner

    def parameter(
        self, layer: Learned, role: Role, layout: Layout, init: Initializer, weight: Layout | None = None
    ) -> Tensor:
        if layer.share:
            return _reuse_parameter(self.parameters[f"{layer.share}.{role}"], layout)
        name = f"{layer.name}.{role}"
        tensor = Tensor(layout.shape, self.graph.precision.real, name, persistent=True)
        self._count_parameters(layer, tensor.size)
        init = (layer.bias_init if role == "bias" else layer.init) or init
        if problem := init.find_problem(layout.shape):
            raise Misfit(problem)
        fans = (weight or layout).fans
        self.parameters[name] = Parameter(name, tensor, layout, init, fans, *layer.get_multipliers(role))
        return tensor

    def _count_parameters(self, layer: Learned, count: int) -> None:
        self.parameter_counts[str(layer.name)] += count
        self.total_parameters += count
        if self.total_parameters > MAX_ELEMENTS:
            raise Misfit(
                f"it brings the network to {self.total_parameters:,} parameters, which is over the limit of "
                f"{MAX_ELEMENTS:,}."
            )

    def statistic(self, layer: Learned, role: str, size: int, init: Initializer) -> Tensor:
        layout = Layout.vector(size)
        if layer.share:
            return _reuse_parameter(self.statistics[f"{layer.share}.{role}"], layout)
        name = f"{layer.name}.{role}"
        tensor = Tensor(layout.shape, self.graph.precision.real, name, persistent=True)
        self.statistics[name] = Parameter(name, tensor, layout, init, layout.fans)
        return tensor


def _reuse_parameter(parameter: Parameter, layout: Layout) -> Tensor:
    """Return the tensor of another layer's parameter, if it has the layout that this layer needs."""
    if parameter.layout != layout:
        needed = format_shape(layout.filters or layout.shape)
        shared = format_shape(parameter.layout.filters or parameter.layout.shape)
        raise Misfit(f"it needs a {needed} parameter, but the shared {parameter.name} is {shared}.")
    return parameter.tensor
