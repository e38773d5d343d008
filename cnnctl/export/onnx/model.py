"""Builds a run's whole ONNX model: normalisation, the network, and metadata that says how to use it."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import onnx

from cnnctl.data import Preprocessing, Signature
from cnnctl.data.decoder import BACKGROUND, DRAFT_MARGIN
from cnnctl.data.preprocessing import WHITE
from cnnctl.export.onnx.boxes import add_suppression
from cnnctl.export.onnx.builder import GraphBuilder, Port
from cnnctl.export.onnx.network import translate
from cnnctl.export.onnx.operators import Value
from cnnctl.export.onnx.precision import WidePorts
from cnnctl.export.onnx.tables import add_encoders
from cnnctl.job import Job
from cnnctl.layers import INPUT, OUTPUT
from cnnctl.tasks import Task
from cnnctl.tasks.detection import Detection
from cnnctl.training.storage.checkpoint import Arrays

FREE_SIZE = ("H", "W")


def build_model(
    job: Job, signature: Signature, weights: Arrays, wide: WidePorts, size_step: int | None
) -> onnx.ModelProto:
    """With a `size_step`, the images' height and width are free, and may change by its multiples."""
    graph = GraphBuilder()
    inputs, normalised = dict[str, Port](), dict[str, Value]()
    for name, rule in signature.inputs.items():
        if rule.encoders:
            columns, features = add_encoders(graph, signature, rule)
            inputs |= {port.value: port for port in columns}
            normalised[name] = Value(_standardise_rows(graph, features, rule), 1, 1, rule.channels)
            continue
        size = FREE_SIZE if size_step else rule.size
        shape = (rule.channels,) if rule.is_rows else (rule.shape[2], *size)
        port = Port(_name_input(signature, name), shape, "float64" if name in wide.inputs else "float32")
        x = _standardise_rows(graph, port, rule) if rule.is_rows else _normalise_images(graph, port, rule)
        inputs[port.value], normalised[name] = port, Value(x, *rule.size, rule.channels)
    layers, is_free = job.model.resolved_layers, size_step is not None
    results = translate(graph, layers, normalised, signature.widths, weights, is_free)
    outputs: dict[str, Port] = {}
    for name, task in signature.outputs.items():
        if isinstance(task, Detection):
            outputs |= add_suppression(graph, name, results[name], task)
        else:
            port = _add_output(graph, results[name], task, name in wide.outputs, is_free)
            outputs[name_output(signature, name)] = port
    model = graph.make_model(inputs, outputs)
    onnx.helper.set_model_props(model, _make_metadata(signature, wide, size_step))
    return model


def describe_wide_ports(signature: Signature, wide: WidePorts) -> list[str]:
    """Return a note for each input or output that is float64."""
    ports = [f"input {_name_input(signature, name)!r}" for name in sorted(wide.inputs)]
    ports += [f"output {name_output(signature, name)!r}" for name in sorted(wide.outputs)]
    return [
        f"The {port} is float64, because float32 would lose digits of its values. "
        "Use onnxruntime: OpenCV and OpenVINO compute in float32."
        for port in ports
    ]


def _name_input(signature: Signature, name: str) -> str:
    """A name that the job gave stays as it is."""
    if name != INPUT:
        return name
    return "features" if signature.preprocessing.is_rows else "images"


def name_output(signature: Signature, name: str) -> str:
    return signature.outputs[name].exported_as if name == OUTPUT else name


def _normalise_images(graph: GraphBuilder, images: Port, rule: Preprocessing) -> str:
    """Broadcasting repeats a grey image over the channels of colour weights."""
    mean, std = np.reshape(rule.mean, (-1, 1, 1)), np.reshape(rule.std, (-1, 1, 1))
    centred = graph.add("Sub", images.value, graph.add_floats(mean))
    return graph.add("Mul", centred, graph.add_floats(1 / std))


def _standardise_rows(graph: GraphBuilder, rows: Port, rule: Preprocessing) -> str:
    """Features come in their own units, whatever type they were stored in."""
    mean, std = np.array([rule.mean]) * WHITE[rule.dtype], np.array([rule.std]) * WHITE[rule.dtype]
    rounded_mean = mean.astype(rows.dtype)
    x = graph.add("Sub", rows.value, graph.add_constant(rounded_mean))
    x = graph.add("Mul", x, graph.add_constant((1 / std).astype(rows.dtype)))
    if rows.dtype == "float64":
        x = graph.cast(x, "float32")
    else:  # The rounding of the mean matters if the mean is large beside the spread.
        x = graph.add("Sub", x, graph.add_floats((mean - rounded_mean) / std))
    return graph.unflatten(x, rule.channels)


def _add_output(graph: GraphBuilder, y: Value, task: Task, is_wide: bool, is_free: bool) -> Port:
    """Drop any channels beyond the classes, and bring a regression's values back to their own units."""
    graph.layer, count = task.exported_as, len(task.names)
    dtype = "float64" if is_wide else "float32"
    shape = task.kind.get_output_shape(count, (y.height, y.width))
    value = graph.flatten(y.name) if shape == (count,) else y.name
    if y.channels > count:
        value = graph.slice(value, {1: range(count)})
    if is_wide:
        value = graph.cast(value, dtype)
    if scaling := task.get_scaling():
        factor, offset = (graph.add_constant(np.array([values], dtype)) for values in scaling)
        value = graph.add("Add", graph.add("Mul", value, factor), offset)
    has_pixels = len(shape) == 3
    return Port(value, (shape[0], *FREE_SIZE) if is_free and has_pixels else shape, dtype)


def _make_metadata(signature: Signature, wide: WidePorts, size_step: int | None) -> dict[str, str]:
    rules = {
        name: _describe_input(rule, name in wide.inputs, size_step) for name, rule in signature.inputs.items()
    }
    tasks = {name: task.model_dump(mode="json") for name, task in signature.outputs.items()}
    metadata = {
        "classes": signature.task.names,
        "preprocessing": rules[signature.main],
        "inputs": {_name_input(signature, name): rule for name, rule in rules.items()},
        "outputs": {name_output(signature, name): task for name, task in tasks.items()},
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


def _describe_input(rule: Preprocessing, is_wide: bool, size_step: int | None) -> dict[str, Any]:
    """Return all that a client must do to an image file or a table. The graph does the rest."""
    if rule.encoders:
        return {"columns": rule.columns, "encoders": [each.model_dump(mode="json") for each in rule.encoders]}
    if rule.is_rows:
        dtype = "float64" if is_wide else "float32"
        return {"columns": rule.columns, "channels": rule.channels, "dtype": dtype}
    settings = {"size", "resize", "interpolation", "dtype", "pages", "percentiles"}
    return {
        **rule.model_dump(include=settings, exclude_none=True),
        "channels": rule.shape[2],
        "size_step": size_step,
        "alpha": rule.alpha,
        "background": BACKGROUND,
        "jpeg_min_side": DRAFT_MARGIN * max(rule.size),
    }
