"""Compares what an ONNX model computes in onnxruntime with what cnnctl computes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from cnnctl.data import Samples, Signature
from cnnctl.data.samples import Array
from cnnctl.errors import InputError
from cnnctl.export.onnx.runtime import OnnxNetwork
from cnnctl.export.onnx.trial import CheckSamples
from cnnctl.job import Job
from cnnctl.layers.detection import CORNERS
from cnnctl.onnx_runtime import RUN_ERRORS
from cnnctl.tasks import Detection
from cnnctl.training.input_sizes import change_input_size
from cnnctl.training.storage.checkpoint import Arrays
from cnnctl.training.trained import TrainedNetwork

TOLERANCE = 1e-3  # This is a share of the largest output, or of 1 if that is more.


def compute_outputs(
    job: Job, signature: Signature, weights: Arrays, inputs: Mapping[str, Array]
) -> dict[str, Array]:
    """Run cnnctl's own network. Inputs and outputs are (N, H, W, C)."""
    count = len(inputs[signature.main])
    sizes = np.full((count, 2), signature.preprocessing.size, np.int32)
    samples = Samples(inputs, {}, np.arange(count, dtype=np.int32), sizes=sizes)
    batches = list(TrainedNetwork(job, signature, weights).forward(samples))
    return {name: np.concatenate([batch[name].values for batch in batches]) for name in signature.outputs}


def runs_at_another_size(
    content: bytes, job: Job, signature: Signature, weights: Arrays, trial: CheckSamples, step: int
) -> bool:
    """Check one sample at a size that is about a quarter larger. The sample is mirrored at its edges.

    A formula can hide the size in a constant, as a mean over all pixels does. Only a run shows that.
    """
    height, width = signature.preprocessing.size
    # The height grows by an odd number of steps and the width by an even one, as rounding differs for them.
    rows, columns = step * (height // (8 * step) * 2 + 1), step * (width // (8 * step) * 2 + 2)
    try:
        signature = change_input_size(job, signature, (height + rows, width + columns))
        sample = {name: x[:1] for name, x in trial.inputs.items()}
        cells = {name: column[:1] for name, column in trial.columns.items()}
        for name, rule in signature.inputs.items():
            if not rule.is_rows:
                sample[name] = np.pad(sample[name], [(0, 0), (0, rows), (0, columns), (0, 0)], "symmetric")
        expected = compute_outputs(job, signature, weights, sample)
        return measure_error(content, signature, sample, expected, cells) <= TOLERANCE
    except (InputError, *RUN_ERRORS):
        return False


def measure_error(
    content: bytes,
    signature: Signature,
    inputs: Mapping[str, Array],
    expected: Mapping[str, Array],
    columns: Mapping[str, Array],
) -> float:
    """Return the model's largest error, in the units of TOLERANCE. It is NaN if any output is.

    The model gets the `columns` of a table that it encodes itself, in place of that table's features.
    A detector is checked before suppression, where the least rounding could change which boxes are kept.
    """
    network, errors = OnnxNetwork(content, signature), []
    for name, actual in network.run(network.make_feed(inputs, columns)).items():
        task, ours = signature.outputs[name], expected[name]
        if isinstance(task, Detection):
            # Corners are far larger than logits, so each is measured against its own largest value.
            for part in np.s_[..., :CORNERS], np.s_[..., CORNERS:]:
                errors.append(_measure_gap(actual[part], ours[part]))
        else:
            ours = ours[..., : signature.widths[name]]
            errors.append(_measure_gap(actual, ours, *map(np.array, task.get_scaling() or ())))
    return float(np.max(errors))


def _measure_gap(
    actual: Array, ours: Array, factor: Array | float = 1.0, offset: Array | float = 0.0
) -> float:
    # A value in its own units cannot be closer than the rounding of its type.
    gap = np.maximum(abs(actual - (ours * factor + offset)) - abs(np.spacing(actual)), 0)
    return float((gap / factor).max() / max(1, abs(ours).max()))
