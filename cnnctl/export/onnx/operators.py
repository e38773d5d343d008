"""The layers that become ONNX's own operators, which runtimes recognise and fuse."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnctl.export.onnx.builder import GraphBuilder
from cnnctl.layers import Layer, Learned, activations, linear, norms, pooling, resampling
from cnnctl.layers.detection import CORNERS, LARGEST_LOG_SIZE, PRIOR_SIDE, Detect
from cnnctl.training.storage.checkpoint import Arrays

END = 2**31 - 1  # As the bound of a slice, this means the end of any axis.


class Value(NamedTuple):
    """A feature map in the ONNX graph."""

    name: str
    height: int
    width: int
    channels: int


@dataclass(frozen=True)
class Context:
    """The graph that is being built, and the weights. They have PyTorch's layouts, which ONNX shares."""

    graph: GraphBuilder
    weights: Arrays
    free_size: bool = False  # If set, the nodes must not depend on the height and width that were traced.

    def get_array(self, layer: Learned, role: str) -> NDArray[Any]:
        return self.weights[f"{layer.share or layer.name}.{role}"]

    def add_parameters(self, layer: Learned, *statistics: str) -> list[str]:
        """Add the layer's parameters, and then the named statistics, as constants."""
        owner = layer.share or layer.name
        roles = (*layer.roles, *statistics)
        return [self.graph.add_floats(self.get_array(layer, role), f"{owner}.{role}") for role in roles]


def _get_window(layer: linear.Convolution) -> dict[str, Any]:
    return {
        "kernel_shape": layer.kernel,
        "strides": layer.stride,
        "dilations": layer.dilation,
        "group": layer.groups,
    }


def _add_conv(layer: linear.Conv2d, context: Context, x: Value) -> str:
    before, after = layer.compute_margins((x.height, x.width))
    padding: dict[str, Any] = {"pads": [*before, *after]}
    if context.free_size and layer.padding == "tf_same" and layer.stride != (1, 1):
        padding = {"auto_pad": "SAME_UPPER"}  # These margins depend on the size.
    return context.graph.add("Conv", x.name, *context.add_parameters(layer), **padding, **_get_window(layer))


def _add_conv_transpose(layer: linear.ConvTranspose2d, context: Context, x: Value) -> str:
    graph = context.graph
    weight, *bias = context.add_parameters(layer)
    filters = context.get_array(layer, "weight")
    if layer.dilation != (1, 1):  # OpenCV 4 ignores the dilation, so zeros are put between the taps.
        filters = _dilate(filters, layer.dilation)
        weight = graph.add_floats(filters)
    window = {"kernel_shape": filters.shape[2:], "strides": layer.stride, "group": layer.groups}
    margins = {"pads": layer.padding * 2, "output_padding": layer.output_padding}
    if layer.groups == 1:
        return graph.add("ConvTranspose", x.name, weight, *bias, **window, **margins)
    # OpenCV 4 folds a following batch norm into grouped filters wrongly. A separate bias prevents that.
    offsets = context.get_array(layer, "bias") if bias else np.zeros(1)
    y = graph.add("ConvTranspose", x.name, weight, **window, **margins)
    return graph.add("Add", y, graph.add_floats(offsets[:, None, None]))


def _dilate(filters: NDArray[Any], dilation: tuple[int, int]) -> NDArray[Any]:
    height, width = ((size - 1) * step + 1 for size, step in zip(filters.shape[2:], dilation))
    spread = np.zeros((*filters.shape[:2], height, width), filters.dtype)
    spread[..., :: dilation[0], :: dilation[1]] = filters
    return spread


def _add_dense(layer: linear.Dense, context: Context, x: Value) -> str:
    graph = context.graph
    rows = graph.add("Gemm", graph.flatten(x.name), *context.add_parameters(layer), transB=1)
    return graph.unflatten(rows, len(context.get_array(layer, "weight")))


def _add_pixel_dense(layer: linear.PixelDense, context: Context, x: Value) -> str:
    _, *bias = context.add_parameters(layer)
    filters = context.graph.add_floats(context.get_array(layer, "weight")[:, :, None, None])
    return context.graph.add("Conv", x.name, filters, *bias, kernel_shape=[1, 1])


def _add_batch_norm(layer: norms.BatchNorm, context: Context, x: Value) -> str:
    parameters = context.add_parameters(layer, "running_mean", "running_var")
    return context.graph.add("BatchNormalization", x.name, *parameters, epsilon=layer.eps)


def _add_group_norm(layer: norms.GroupNorm, context: Context, x: Value) -> str:
    """Opset 17 has no group norm, so this is an instance norm with each group as one channel."""
    graph = context.graph
    ones, zeros = graph.add_floats(np.ones(layer.groups)), graph.add_floats(np.zeros(layer.groups))
    groups = graph.reshape(x.name, [layer.groups, -1, 0])  # A zero keeps the length of its axis.
    normalised = graph.add("InstanceNormalization", groups, ones, zeros, epsilon=layer.eps)
    y = graph.reshape(normalised, [x.channels, -1, 0])
    weight, bias = (graph.add_floats(context.get_array(layer, role)[:, None, None]) for role in layer.roles)
    return graph.add("Add", graph.add("Mul", y, weight), bias)


def _add_layer_norm(layer: norms.LayerNorm, context: Context, x: Value) -> str:
    graph = context.graph
    channels_last = graph.add("Transpose", x.name, perm=[0, 2, 3, 1])
    y = graph.add("LayerNormalization", channels_last, *context.add_parameters(layer), epsilon=layer.eps)
    return graph.add("Transpose", y, perm=[0, 3, 1, 2])


def _add_local_response_norm(layer: norms.LocalResponseNorm, context: Context, x: Value) -> str:
    """ONNX's LRN places an even window differently, and onnxruntime refuses one, so this is written out."""
    graph = context.graph
    squares = graph.add("Mul", x.name, x.name)
    padded = graph.pad(squares, (layer.size // 2, 0, 0), ((layer.size - 1) // 2, 0, 0))
    terms = [graph.slice(padded, {1: range(i, i + x.channels)}) for i in range(layer.size)]
    scaled = graph.add("Mul", graph.add("Sum", *terms), graph.add_floats(layer.alpha / layer.size))
    base = graph.add("Add", scaled, graph.add_floats(layer.k))
    return graph.add("Mul", x.name, graph.add("Pow", base, graph.add_floats(-layer.beta)))


def _add_max_pool(layer: pooling.MaxPool, context: Context, x: Value) -> str:
    window = {"kernel_shape": layer.kernel, "strides": layer.stride, "pads": layer.padding * 2}
    return context.graph.add("MaxPool", x.name, **window, ceil_mode=int(layer.ceil_mode))


def _add_avg_pool(layer: pooling.AvgPool, context: Context, x: Value) -> str:
    """The padding is a node of its own, because OpenCV 4 ignores AveragePool's count_include_pad."""
    window: dict[str, Any] = {"kernel_shape": layer.kernel, "strides": layer.stride}
    margins, padded = (0, *layer.padding), x.name
    if not layer.count_include_pad:
        window["pads"] = layer.padding * 2
    elif any(margins):
        padded = context.graph.pad(x.name, margins, margins)
    return context.graph.add("AveragePool", padded, **window, ceil_mode=int(layer.ceil_mode))


def _add_pad(layer: resampling.Pad, context: Context, x: Value) -> str:
    (top, bottom), (left, right) = layer.padding
    return context.graph.pad(x.name, (0, top, left), (0, bottom, right))


def _add_slice(layer: resampling.Slice, context: Context, x: Value) -> str:
    bounds = enumerate([layer.channels, layer.height, layer.width], 1)
    kept = {axis: range(start or 0, END if stop is None else stop) for axis, (start, stop) in bounds}
    return context.graph.slice(x.name, kept)


def _add_upsample(layer: resampling.Upsample | resampling.UpsampleTo, context: Context, x: Value) -> str:
    """OpenCV 4 needs the coordinate mode to be stated, even where it is ONNX's default."""
    if layer.mode == "nearest":
        how = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        is_aligned = isinstance(layer, resampling.Upsample) and layer.align_corners
        how = {
            "mode": "linear",
            "coordinate_transformation_mode": "align_corners" if is_aligned else "half_pixel",
        }
    scales = context.graph.add_floats([1, 1, layer.scale, layer.scale])
    return context.graph.add("Resize", x.name, "", scales, **how)


def _add_upsample_to(layer: resampling.UpsampleTo, context: Context, x: Value, reference: Value) -> str:
    graph, y = context.graph, _add_upsample(layer, context, x)
    if context.free_size:  # A negative margin cuts rows or columns off.
        sizes = [graph.slice(graph.add("Shape", name), {0: range(2, 4)}) for name in (reference.name, y)]
        margins = graph.add("Concat", graph.add_integers([0] * 6), graph.add("Sub", *sizes), axis=0)
        return graph.add("Pad", y, margins, mode="edge")
    rows, columns = reference.height - x.height * layer.scale, reference.width - x.width * layer.scale
    for axis, size, missing in (2, reference.height, rows), (3, reference.width, columns):
        if missing < 0:
            y = graph.slice(y, {axis: range(size)})
        elif missing > 0:  # OpenCV 4 cannot pad with the edge.
            edge = graph.slice(y, {axis: range(size - missing - 1, size - missing)})
            y = graph.add("Concat", y, *[edge] * missing, axis=axis)
    return y


def _add_detect(layer: Detect, context: Context, *maps: Value) -> str:
    graph, levels = context.graph, []
    for logits, boxes, stride in zip(maps[::2], maps[1::2], layer.strides):
        offsets, log_sizes = (graph.slice(boxes.name, {1: range(first, first + 2)}) for first in (0, 2))
        centres = graph.add("Add", offsets, _add_cell_centres(context, boxes))
        sizes = graph.add("Exp", graph.add("Min", log_sizes, graph.add_floats(LARGEST_LOG_SIZE)))
        halves = graph.add("Mul", sizes, graph.add_floats(PRIOR_SIDE / 2))
        corners = graph.add("Concat", *(graph.add(op, centres, halves) for op in ("Sub", "Add")), axis=1)
        cells = graph.add("Concat", graph.add("Mul", corners, graph.add_floats(stride)), logits.name, axis=1)
        levels.append(graph.reshape(cells, [CORNERS + logits.channels, -1, 1]))
    return graph.add("Concat", *levels, axis=2)


def _add_cell_centres(context: Context, x: Value) -> str:
    """Return a map with two channels: each cell's column and its row, plus a half."""
    graph = context.graph
    if not context.free_size:
        return graph.add_floats(np.indices((x.height, x.width))[None, ::-1] + 0.5)
    shape = graph.add("Shape", graph.slice(x.name, {0: range(1), 1: range(1)}))
    ones = graph.add("Expand", graph.add_floats(1), shape)
    counts = [graph.add("CumSum", ones, graph.add_integers(axis)) for axis in (3, 2)]
    return graph.add("Sub", graph.add("Concat", *counts, axis=1), graph.add_floats(0.5))


def _add_relu6(layer: activations.ReLU6, context: Context, x: Value) -> str:
    return context.graph.add("Clip", x.name, context.graph.add_floats(0), context.graph.add_floats(6))


def _add_leaky_relu(layer: activations.LeakyReLU, context: Context, x: Value) -> str:
    return context.graph.add("LeakyRelu", x.name, alpha=layer.negative_slope)


def _add_silu(layer: activations.SiLU, context: Context, x: Value) -> str:
    return context.graph.add("Mul", x.name, context.graph.add("Sigmoid", x.name))


def _add_gelu(layer: activations.GELU, context: Context, x: Value) -> str:
    graph = context.graph
    if layer.approximate == "none":  # Runtimes recognise this sequence of nodes as one GELU.
        erf = graph.add("Erf", graph.add("Div", x.name, graph.add_floats(math.sqrt(2))))
        twice = graph.add("Mul", x.name, graph.add("Add", erf, graph.add_floats(1)))
        return graph.add("Mul", twice, graph.add_floats(0.5))
    # (1 + tanh(u)) / 2 is sigmoid(2 u). OpenCV 4 crashes while loading the first form, if a Mul follows it.
    cubic = graph.add("Mul", graph.add("Pow", x.name, graph.add_floats(3)), graph.add_floats(0.044715))
    twice_u = graph.add("Mul", graph.add("Add", x.name, cubic), graph.add_floats(math.sqrt(8 / math.pi)))
    return graph.add("Mul", x.name, graph.add("Sigmoid", twice_u))


def _use_operator(op: str, **attributes: Any) -> Callable[..., str]:
    """Translate a layer that has no settings as one node."""

    def add(layer: Layer, context: Context, *inputs: Value) -> str:
        return context.graph.add(op, *(x.name for x in inputs), **attributes)

    return add


# The keys are type names rather than classes, because a subclass may compute something else.
OPERATORS: dict[str, Callable[..., str]] = {
    "conv": _add_conv,
    "conv_transpose": _add_conv_transpose,
    "dense": _add_dense,
    "pixel_dense": _add_pixel_dense,
    "batch_norm": _add_batch_norm,
    "group_norm": _add_group_norm,
    "layer_norm": _add_layer_norm,
    "local_response_norm": _add_local_response_norm,
    "max_pool": _add_max_pool,
    "avg_pool": _add_avg_pool,
    "global_avg_pool": _use_operator("GlobalAveragePool"),
    "pad": _add_pad,
    "slice": _add_slice,
    "upsample": _add_upsample,
    "upsample_to": _add_upsample_to,
    "concat": _use_operator("Concat", axis=1),
    "detect": _add_detect,
    "softmax": _use_operator("Softmax", axis=1),
    "relu": _use_operator("Relu"),
    "sigmoid": _use_operator("Sigmoid"),
    "hard_swish": _use_operator("HardSwish"),
    "hard_sigmoid": _use_operator("HardSigmoid", alpha=1 / 6, beta=0.5),
    "relu6": _add_relu6,
    "leaky_relu": _add_leaky_relu,
    "silu": _add_silu,
    "gelu": _add_gelu,
}
