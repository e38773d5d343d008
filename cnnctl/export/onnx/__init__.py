"""A trained network as an ONNX model, which must prove in onnxruntime that it computes what cnnctl does."""

from __future__ import annotations

import json
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from cnnctl.data import Preprocessing, load_images
from cnnctl.data.decoder import BACKGROUND, DRAFT_MARGIN
from cnnctl.data.preprocessing import WHITE
from cnnctl.errors import InputError, RunError
from cnnctl.export.onnx.network import translate
from cnnctl.export.onnx.nodes import Nodes
from cnnctl.graph.tensor import Shape
from cnnctl.job import Job
from cnnctl.training.checkpoint import Checkpoint
from cnnctl.training.resuming import recorded_job
from cnnctl.training.trained import Trained

OPSET, IR_VERSION = 17, 8  # the oldest with LayerNormalization, so that old runtimes open the file too
INPUT, OUTPUT = "images", "logits"
MAX_BYTES = 2**31 - 2**24  # of weights: protobuf's limit, less room for the nodes
TOLERANCE = 1e-3  # as a share of the largest output, or of 1
TRIAL_ROWS = 2


def encode(checkpoint: Checkpoint) -> bytes:
    record, weights = checkpoint.record, checkpoint.weights.tensors
    if 4 * sum(array.size for array in weights.values()) > MAX_BYTES:
        raise InputError("the weights exceed the 2 GiB of an ONNX file. Export them as .safetensors.")
    job = recorded_job(record, device="cpu", precision="float32", threads="auto", memory={})
    rule, nodes = record.preprocessing, Nodes()
    x = _normalised(nodes, INPUT, rule)
    shape = (*rule.size, rule.channels)
    y = translate(nodes, job.model.resolved_layers, x, shape, len(record.classes), weights)
    logits = _logits(nodes, y.name, y.channels, len(record.classes))
    model = model_of(nodes, (rule.shape[2], *rule.size), logits, (len(record.classes),))
    metadata = {"classes": record.classes, "preprocessing": _client_rule(rule)}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    content: bytes = model.SerializeToString()
    _verify(content, job, checkpoint)
    return content


def model_of(nodes: Nodes, input_shape: Shape, output: str, output_shape: Shape) -> onnx.ModelProto:
    """The shapes are one sample's."""
    source = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["N", *input_shape])
    result = helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["N", *output_shape])
    return helper.make_model(
        nodes.graph(source, output, result),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="cnnctl",
        producer_version=version("cnnctl"),
    )


def run(content: bytes, images: np.typing.NDArray[Any]) -> np.typing.NDArray[np.float32]:
    """The model's output for (N, H, W, C) images."""
    onnx.checker.check_model(content, full_check=True)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return np.asarray(session.run(None, {INPUT: images.transpose(0, 3, 1, 2).astype(np.float32)})[0])


def _normalised(nodes: Nodes, x: str, rule: Preprocessing) -> str:
    """Broadcasting repeats a grey image over the channels of colour weights."""
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (rule.mean, rule.std))
    return nodes.add("Mul", nodes.add("Sub", x, nodes.floats(mean)), nodes.floats(1 / std))


def _logits(nodes: Nodes, y: str, outputs: int, classes: int) -> str:
    """Outputs beyond the classes are never an answer."""
    nodes.layer = OUTPUT
    return nodes.flat(y) if outputs == classes else nodes.slice(nodes.flat(y), {1: range(classes)})


def _client_rule(rule: Preprocessing) -> dict[str, Any]:
    """All that a client must do to an image file. The graph does the rest."""
    return {
        **rule.model_dump(include={"size", "resize", "interpolation", "dtype", "pages"}),
        "channels": rule.shape[2],
        "background": BACKGROUND,
        "jpeg_min_side": DRAFT_MARGIN * max(rule.size),
    }


def _verify(content: bytes, job: Job, checkpoint: Checkpoint) -> None:
    rule = checkpoint.record.preprocessing
    pixels = _trial_pixels(rule)
    theirs = run(content, pixels * rule.scale)
    batches = Trained(job, checkpoint.record, checkpoint.weights.tensors).outputs(load_images(pixels, rule))
    ours = np.concatenate([batch.values for batch in batches]).reshape(TRIAL_ROWS, -1)[:, : theirs.shape[1]]
    error = abs(theirs - ours).max()
    if not error <= TOLERANCE * max(1, abs(ours).max()):
        raise RunError(
            f"onnxruntime's outputs differ from cnnctl's by {error:.3g}, so no file was written. "
            "Export as .safetensors, and report this with the run's job.yaml."
        )


def _trial_pixels(rule: Preprocessing) -> np.typing.NDArray[Any]:
    """Noise as bright and as varied as the training data."""
    mean, std = (np.array(values[: rule.shape[2]]) for values in (rule.mean, rule.std))
    pixels = np.random.default_rng(0).normal(mean, std, (TRIAL_ROWS, *rule.shape))
    return np.asarray(pixels.clip(0, 1) * WHITE[rule.dtype] if rule.unit_range else pixels, rule.dtype)
