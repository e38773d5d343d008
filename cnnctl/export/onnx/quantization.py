"""Quantizes an exported model to INT8, with onnxruntime's static quantizer.

Left to itself, the quantizer can cost a pretrained network many points of accuracy. Three things are added:

- The first and the last layers stay in float32: the normalisation, the heads, and whatever follows them.
- Each bias makes up for the mean error that rounding its weights causes. This is the bias correction of
  Nagel et al. (2019), "Data-Free Quantization Through Weight Equalization and Bias Correction".
- The early convolutions, whose activations have the widest outliers, stay in float32 as far as is needed.
"""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cnnctl.data.samples import Array
from cnnctl.errors import InputError
from cnnctl.export.onnx.runtime import open_session

# isort: split
# The import above has turned off onnxruntime's usage reports.
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from onnxruntime.quantization.shape_inference import quant_pre_process

Feeds = Sequence[Mapping[str, Array]]  # Each of them is a batch of the model's inputs.
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Weights run from -64 to 64. With all 8 bits, sums would saturate on an x86 processor without VNNI, and
# the file would give other answers there than those that were measured.
WEIGHT_LEVELS = 64
GOOD_ERROR = 0.1  # At this root mean square error of the heads, as a share of their spread, the search ends.
NEAR_BEST = 1.1  # If no attempt is that good, the fastest one within this factor of the best is taken.
FLOAT_LAYERS = (0, 1, 3, 6, 12, 24)  # The attempts keep so many early layers in float32.


class Quantized(NamedTuple):
    model: onnx.ModelProto
    int8_layers: int  # So many of the `layers`, which are the convolutions and dense layers, use INT8.
    layers: int


def quantize(model: onnx.ModelProto, calibration: Feeds, held_out: Feeds, threads: int) -> Quantized:
    """Take the activations' ranges from `calibration`, and compare the attempts on `held_out`."""
    with tempfile.TemporaryDirectory() as name:
        quantizer = _Quantizer(model, Path(name), calibration, threads)
        attempts: list[tuple[Quantized, float]] = []
        for count in (count for count in FLOAT_LAYERS if count <= len(quantizer.layers) // 2):
            attempt = quantizer.quantize(count)
            result = Quantized(
                attempt, len(quantizer.layers) - count, len(quantizer.layers + quantizer.heads)
            )
            error = quantizer.measure_error(attempt, held_out)
            if error <= GOOD_ERROR:
                return result
            attempts.append((result, error))
    best = min(error for _, error in attempts)
    return next(result for result, error in attempts if error <= NEAR_BEST * best)


class _Quantizer:
    def __init__(self, model: onnx.ModelProto, folder: Path, calibration: Feeds, threads: int) -> None:
        self._folder, self._calibration, self._threads = folder, calibration, threads
        self._original = model
        # This folds each batch norm into its convolution.
        onnx.save(model, folder / "float.onnx")
        quant_pre_process(folder / "float.onnx", folder / "folded.onnx", skip_symbolic_shape=True)
        self._folded = onnx.load(folder / "folded.onnx")
        self._nodes = list(self._folded.graph.node)
        for node in self._nodes:  # Those that onnxruntime has made, as from a HardSwish, have no name yet.
            node.name = node.name or node.output[0]
        weighted = [node for node in self._nodes if node.op_type in WEIGHTED]
        self._body = _find_ancestors(self._nodes, weighted)
        self.heads = [node for node in weighted if node.name not in self._body]
        self.layers = [node for node in weighted if node.name in self._body]
        if not self.layers:
            raise InputError("this network has no layer before its head, so INT8 has nothing to quantize.")
        self._bias_errors = self._measure_bias_errors()

    def quantize(self, float_layers: int) -> onnx.ModelProto:
        """Quantize the nodes that lie between the first `float_layers` layers and the heads."""
        quantized = self._body & _find_descendants(self._nodes, self.layers[float_layers:])
        path = self._folder / "attempt.onnx"
        onnx.save(self._correct_biases(quantized), path)
        quantize_static(
            path,
            path,
            _Reader(self._calibration),
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            nodes_to_quantize=sorted(quantized),
            extra_options={"CalibMovingAverage": True},  # The mean of the batches' extremes clips outliers.
        )
        # The quantizer names itself as the producer, and lists operator sets that other runtimes refuse.
        result = _copy(self._original)
        result.graph.CopyFrom(onnx.load(path).graph)
        return result

    def measure_error(self, model: onnx.ModelProto, feeds: Feeds) -> float:
        """Return the heads' root mean square error, as a share of their values' standard deviation."""
        names = [head.output[0] for head in self.heads]
        errors, spreads = np.zeros(len(names)), np.full(len(names), np.finfo(np.float32).tiny, np.float64)
        for actual, expected in zip(self._run(model, names, feeds), self._run(self._folded, names, feeds)):
            for head, (y, exact) in enumerate(zip(actual, expected)):
                errors[head] += np.square(y - exact).sum()
                # A channel's mean is left out, as a large bias would hide the error.
                means = exact.mean(axis=(0, *range(2, exact.ndim)), keepdims=True)
                spreads[head] += np.square(exact - means).sum()
        return float(np.sqrt(np.mean(errors / spreads)))

    def _correct_biases(self, quantized: Collection[str]) -> onnx.ModelProto:
        """Each convolution gets a bias of its own, because layers that share one have different errors."""
        model = _copy(self._folded)
        constants = {tensor.name: tensor for tensor in self._folded.graph.initializer}
        for node in model.graph.node:
            if node.name in quantized and node.name in self._bias_errors:
                bias = numpy_helper.to_array(constants[node.input[2]]) - self._bias_errors[node.name]
                node.input[2] = f"{node.name}/corrected_bias"
                constants[node.input[2]] = numpy_helper.from_array(bias, node.input[2])
        used = {name for node in model.graph.node for name in node.input}
        model.graph.ClearField("initializer")
        model.graph.initializer.extend(tensor for name, tensor in constants.items() if name in used)
        return model

    def _measure_bias_errors(self) -> dict[str, Array]:
        """Return the mean, for each channel, of what rounding a convolution's weights adds to its output."""
        probe, names = _copy(self._folded), []
        constants = {tensor.name: tensor for tensor in self._folded.graph.initializer}
        convolutions = [node for node in self.layers if node.op_type == "Conv" and len(node.input) == 3]
        for node in convolutions:
            weights = numpy_helper.to_array(constants[node.input[1]])
            step = np.maximum(abs(weights).max(axis=(1, 2, 3), keepdims=True), 1e-30) / WEIGHT_LEVELS
            rounding, error, mean = (f"{node.name}/{part}" for part in ("rounding", "error", "mean_error"))
            difference = (np.round(weights / step) * step - weights).astype(np.float32)
            probe.graph.initializer.append(numpy_helper.from_array(difference, rounding))
            convolve = helper.make_node("Conv", [node.input[0], rounding], [error])
            convolve.attribute.extend(node.attribute)
            average = helper.make_node("ReduceMean", [error], [mean], axes=[0, 2, 3], keepdims=0)
            probe.graph.node.extend([convolve, average])
            names.append(mean)
        batches = zip(*self._run(probe, names, self._calibration)) if names else ()
        return {node.name: np.mean(means, axis=0) for node, means in zip(convolutions, batches)}

    def _run(self, model: onnx.ModelProto, names: list[str], feeds: Feeds) -> Iterator[list[Array]]:
        """Yield these inner values of a model, for each batch."""
        model = _copy(model)
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        session = open_session(model, self._threads)
        return (session.run(names, feed) for feed in feeds)


class _Reader(CalibrationDataReader):  # type: ignore[misc]  # onnxruntime has no type annotations.
    def __init__(self, feeds: Feeds) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self._feeds, None)


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _find_ancestors(nodes: Sequence[onnx.NodeProto], ends: Collection[onnx.NodeProto]) -> set[str]:
    """Name the nodes whose results one of `ends` needs. The `nodes` are in the order in which they run."""
    needed, found = {name for node in ends for name in node.input}, set()
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            found.add(node.name)
    return found


def _find_descendants(nodes: Sequence[onnx.NodeProto], starts: Collection[onnx.NodeProto]) -> set[str]:
    """Name `starts`, and the nodes that need the result of one of them."""
    reached, found = set[str](), {node.name for node in starts}
    for node in nodes:
        if node.name in found or reached.intersection(node.input):
            reached.update(node.output)
            found.add(node.name)
    return found
