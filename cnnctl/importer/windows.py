"""Translates the ONNX nodes that slide a window over a feature map: convolutions and pooling."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from cnnctl.graph.tensor import Shape
from cnnctl.importer.network import ImportedValue, UnsupportedOp, Vertex
from cnnctl.importer.operators import NodeCall, Translator, make_pad, make_slice
from cnnctl.layers.linear import compute_same_margins

NEVER_NEGATIVE = ("relu", "relu6", "sigmoid")  # After these, a max pool can be padded with zeros.


@dataclass(frozen=True)
class OnnxWindow:
    """Each list has a number for the rows and one for the columns."""

    x: Vertex
    shape: Shape  # This is the (N, H, W, C) of the result.
    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    before: list[int]  # This is the padding above and to the left.
    after: list[int]

    @property
    def span(self) -> list[int]:
        return [(kernel - 1) * dilation + 1 for kernel, dilation in zip(self.kernel, self.dilation)]

    def count_positions(self, padding: list[int], round_up: bool = False) -> Shape:
        """Return the height and width of the result, if both sides had this padding."""
        counts = []
        for size, span, stride, pad in zip(self.x.shape[1:3], self.span, self.stride, padding):
            count = (size + 2 * pad - span + (stride - 1 if round_up else 0)) // stride + 1
            counts.append(count - 1 if round_up and (count - 1) * stride >= size + pad else count)
        return tuple(counts)


def _read_window(call: NodeCall) -> OnnxWindow:
    node, x = call.node, call.x
    kernel = node.get("kernel_shape") or list(call.get_constant(1).shape[2:])
    if len(kernel) != 2:
        raise UnsupportedOp(f"in {len(kernel)}D")
    if not x.has_order("NCHW"):
        raise UnsupportedOp("on a feature map whose axes were swapped")
    rows, channels, height, width = call.shape
    stride, dilation, pads = (
        node.get("strides", [1, 1]),
        node.get("dilations", [1, 1]),
        node.get("pads", [0] * 4),
    )
    before, after = pads[:2], pads[2:]
    if (mode := node.get("auto_pad", "")).startswith("SAME") or node.get("output_shape"):
        sizes = [x.shape[2:], (height, width)]
        large, small = sizes[::-1] if node.op == "ConvTranspose" else sizes
        extra = node.get("output_padding", [0, 0])
        for axis in range(2):
            reach = (small[axis] - 1) * stride[axis] + (kernel[axis] - 1) * dilation[axis] + 1 + extra[axis]
            total = max(reach - large[axis], 0)
            before[axis] = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after[axis] = total - before[axis]
    return OnnxWindow(x.vertex, (rows, height, width, channels), kernel, stride, dilation, before, after)


def _convolve(call: NodeCall) -> ImportedValue:
    window = _read_window(call)
    x, before, after = window.x, window.before, window.after
    if x.type == "pad":
        (top, bottom), (left, right) = x.settings["padding"]
        x, before, after = (
            x.sources[0],
            [before[0] + top, before[1] + left],
            [after[0] + bottom, after[1] + right],
        )
    padding: str | list[int] = before
    margins, size = (tuple(before), tuple(after)), x.shape[1:3]
    if call.node.get("auto_pad") == "SAME_UPPER" and x is window.x and window.stride != [1, 1]:
        padding = "tf_same"
    elif margins == compute_same_margins(size, window.span, (1, 1)):
        padding = "same"
    elif before != after and margins == compute_same_margins(size, window.span, window.stride):
        padding = "tf_same"
    elif before != after:
        x, padding = make_pad(x, before, after), [0, 0]
    return _make_convolution("conv", call, window, x, window.shape, padding=padding)


def _convolve_transposed(call: NodeCall) -> ImportedValue:
    window = _read_window(call)
    rows, *sizes, channels = window.shape
    uncut = [(n - 1) * s + span for n, s, span in zip(window.x.shape[1:3], window.stride, window.span)]
    extra = [size + 2 * cut - whole for size, cut, whole in zip(sizes, window.before, uncut)]
    if all(0 <= each < stride for each, stride in zip(extra, window.stride)):
        return _make_convolution(
            "conv_transpose",
            call,
            window,
            window.x,
            window.shape,
            padding=window.before,
            output_padding=extra,
        )
    # More is cut from the end than from the start, as Keras does, so a slice does the cutting.
    extra = [max(size + cut - whole, 0) for size, cut, whole in zip(sizes, window.before, uncut)]
    shape = (rows, uncut[0] + extra[0], uncut[1] + extra[1], channels)
    y = _make_convolution("conv_transpose", call, window, window.x, shape, output_padding=extra).vertex
    for axis, start, size in zip("HW", window.before, sizes):
        y = make_slice(y, axis, start, start + size)
    return ImportedValue.arrange(y, "NCHW")


def _make_convolution(
    kind: str, call: NodeCall, window: OnnxWindow, x: Vertex, shape: Shape, **padding: object
) -> ImportedValue:
    settings = {
        "channels": shape[3],
        "kernel": window.kernel,
        "stride": window.stride,
        "dilation": window.dilation,
        "groups": call.node.get("group", 1),
    }
    return ImportedValue.arrange(
        Vertex(kind, [x], shape, settings | padding, call.get_tensors("weight", "bias")), "NCHW"
    )


def _pool(call: NodeCall) -> ImportedValue:
    window = _read_window(call)
    if window.dilation != [1, 1]:
        raise UnsupportedOp("with a dilation")
    is_max, is_padded = call.node.op == "MaxPool", any([*window.before, *window.after])
    if not is_max and not is_padded and tuple(window.kernel) == window.x.shape[1:3]:
        return ImportedValue.arrange(window.x.add("global_avg_pool", window.shape), "NCHW")
    counts_padding = not is_max and bool(call.node.get("count_include_pad"))
    y = _pool_directly(window, is_max, counts_padding) or _pool_indirectly(window, is_max, counts_padding)
    return ImportedValue.arrange(y, "NCHW")


def _make_pool(window: OnnxWindow, is_max: bool, x: Vertex, shape: Shape, **settings: object) -> Vertex:
    stride = {} if window.stride == window.kernel else {"stride": window.stride}
    return Vertex(
        "max_pool" if is_max else "avg_pool", [x], shape, {"kernel": window.kernel, **stride, **settings}
    )


def _pool_directly(window: OnnxWindow, is_max: bool, counts_padding: bool) -> Vertex | None:
    """Find one pooling layer that has the same windows."""
    if counts_padding and window.before != window.after:
        return None
    if any(2 * padding > kernel for padding, kernel in zip(window.before, window.kernel)):
        return None
    for round_up in (False, True):
        if window.count_positions(window.before, round_up) == window.shape[1:3]:
            if round_up and counts_padding and any(window.before):
                raise UnsupportedOp("with both ceil_mode and padding that counts")
            divisor = (
                {} if is_max or counts_padding or not any(window.before) else {"count_include_pad": False}
            )
            return _make_pool(
                window, is_max, window.x, window.shape, padding=window.before, ceil_mode=round_up, **divisor
            )
    return None


def _pool_indirectly(window: OnnxWindow, is_max: bool, counts_padding: bool) -> Vertex:
    """Pad the two sides differently: with a layer of zeros, or by padding more and dropping some results."""
    if counts_padding or (is_max and window.x.type in NEVER_NEGATIVE):
        return _make_pool(window, is_max, make_pad(window.x, window.before, window.after), window.shape)
    rows, *sizes, channels = window.shape
    axes = zip(window.before, window.kernel, window.stride)
    paddings = [range(first, kernel // 2 + 1, stride) for first, kernel, stride in axes]
    for round_up, top, left in itertools.product((False, True), *paddings):
        padding = [top, left]
        counts = window.count_positions(padding, bool(round_up))
        starts = [(pad - first) // step for pad, first, step in zip(padding, window.before, window.stride)]
        if all(start + size <= count for start, size, count in zip(starts, sizes, counts)):
            settings: dict[str, object] = {"padding": padding, "ceil_mode": round_up}
            settings |= {} if is_max else {"count_include_pad": False}
            y = _make_pool(window, is_max, window.x, (rows, *counts, channels), **settings)
            for axis, start, size in zip("HW", starts, sizes):
                y = make_slice(y, axis, start, start + size)
            return y
    raise UnsupportedOp("with this padding")


def _pool_globally(call: NodeCall) -> ImportedValue:
    """Translate the mean or the maximum over all rows, all columns or both."""
    x, node = call.x, call.node
    rank = len(x.layout)
    given = range(2, rank) if node.op.startswith("Global") else call.get_constant(1, "axes")
    axes = range(rank) if given is None else [axis % rank for axis in given]
    reduced = "".join(x.layout[axis] for axis in axes)
    if not set(reduced) <= {"H", "W"}:
        raise UnsupportedOp("over the channels or the batch")
    rows, height, width, channels = x.vertex.shape
    kernel = [height if "H" in reduced else 1, width if "W" in reduced else 1]
    shape = (rows, height // kernel[0], width // kernel[1], channels)
    if "Max" in node.op:
        y = x.vertex.add("max_pool", shape, kernel=kernel)
    elif kernel == [height, width]:
        y = x.vertex.add("global_avg_pool", shape)
    else:
        y = x.vertex.add("avg_pool", shape, kernel=kernel)
    return ImportedValue.arrange(y, x.layout).reshape(call.shape)


WINDOW_OPERATORS: dict[str, Translator] = {
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    **dict.fromkeys(["MaxPool", "AveragePool"], _pool),
    **dict.fromkeys(["GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"], _pool_globally),
}
