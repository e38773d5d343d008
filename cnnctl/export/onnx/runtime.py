"""Runs an exported model in onnxruntime, on samples as cnnctl stores them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from cnnctl.data import Samples, Signature
from cnnctl.data.batches.blending import blend_tiles
from cnnctl.data.batches.inference import iterate_batches
from cnnctl.data.samples import Array
from cnnctl.export.onnx.boxes import name_candidates
from cnnctl.export.onnx.model import name_output
from cnnctl.onnx_runtime import onnxruntime
from cnnctl.tasks import Detection, Outputs, Task
from cnnctl.tasks.scoring import Batch

DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64}
MAX_BATCH_SIZE, MAX_BATCH_PIXELS = 8, 2**20


def open_session(model: onnx.ModelProto, threads: int = 0) -> onnxruntime.InferenceSession:
    """Load a model for the CPU. With no `threads`, onnxruntime takes every core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise the threads of an idle session keep spinning, and slow down the session that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def expose_values(model: onnx.ModelProto, signature: Signature) -> list[str]:
    """Make sure that the model gives the values of the network's outputs, and return their names.

    For a detector these are the boxes before suppression, which are added as the last outputs.
    """
    names = [
        name_candidates(name) if isinstance(task, Detection) else name_output(signature, name)
        for name, task in signature.outputs.items()
    ]
    present, real = {port.name for port in model.graph.output}, onnx.TensorProto.FLOAT
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, real, None) for name in names if name not in present
    )
    return names


class OnnxNetwork:
    """An exported model that takes and gives arrays in cnnctl's layout."""

    def __init__(self, content: bytes, signature: Signature, threads: int = 0) -> None:
        model, (height, width) = onnx.load_from_string(content), signature.preprocessing.size
        self._signature = signature
        self._names = expose_values(model, signature)
        self.session = open_session(model, threads)
        self.batch_size = min(MAX_BATCH_SIZE, max(1, MAX_BATCH_PIXELS // (height * width)))

    def make_feed(
        self, inputs: Mapping[str, Array], columns: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Convert stored (N, H, W, C) inputs. A table that the model encodes is given by its `columns`."""
        feed = dict(columns or {})
        ports = [port for port in self.session.get_inputs() if port.name not in feed]
        rules = {name: rule for name, rule in self._signature.inputs.items() if not rule.encoders}
        for port, (name, rule) in zip(ports, rules.items()):
            x = inputs[name] if rule.is_rows else inputs[name] * rule.scale
            x = x.reshape(len(x), -1) if rule.is_rows else x.transpose(0, 3, 1, 2)
            feed[port.name] = x.astype(DTYPES[port.type])
        return feed

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Return each output as (N, H, W, C). A detector's output holds its boxes before suppression."""
        maps = (y if y.ndim == 4 else y[:, :, None, None] for y in self.session.run(self._names, feed))
        return {name: y.transpose(0, 2, 3, 1) for name, y in zip(self._signature.outputs, maps)}

    def forward(self, samples: Samples) -> Iterator[Batch]:
        """Yield the outputs as cnnctl's own network does. The model has no loss, so the losses are zeros."""
        return blend_tiles(self._run_batches(samples), samples, self._signature)

    def _run_batches(self, samples: Samples) -> Iterator[Batch]:
        tasks = self._signature.outputs
        for stored in iterate_batches(samples, self._signature, self.batch_size):
            yield {
                name: Outputs(_standardise(y, tasks[name]), stored.targets[name], np.zeros(len(y)))
                for name, y in self.run(self.make_feed(stored.inputs)).items()
            }


def _standardise(y: Array, task: Task) -> Array:
    """The model gives a regression's values in their own units, and a tally expects them standardised."""
    if scaling := task.get_scaling():
        factor, offset = map(np.array, scaling)
        return np.asarray((y - offset) / factor)
    return np.ascontiguousarray(y)
