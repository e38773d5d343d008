"""Exports a trained network as an ONNX model, and checks the model before it is written."""

from __future__ import annotations

import functools
from dataclasses import replace

from cnnctl.errors import InputError, RunError
from cnnctl.export.onnx.model import build_model, describe_wide_ports
from cnnctl.export.onnx.precision import WidePorts, choose_wide_ports
from cnnctl.export.onnx.trial import load_trial
from cnnctl.export.onnx.verification import TOLERANCE, compute_outputs, measure_error, runs_at_another_size
from cnnctl.training.input_sizes import find_size_step
from cnnctl.training.resuming import parse_recorded_job
from cnnctl.training.storage.checkpoint import Checkpoint

MAX_BYTES = 2**31 - 2**24  # The weights may take protobuf's limit, less some room for the nodes.


def encode(checkpoint: Checkpoint, fixed_size: bool = False) -> tuple[bytes, list[str]]:
    """Return the file's content, and notes for the user. The images' size is free if it can be."""
    signature, weights = checkpoint.record.signature, checkpoint.weights.tensors
    if 4 * sum(array.size for array in weights.values()) > MAX_BYTES:
        raise InputError("the weights exceed the 2 GiB of an ONNX file. Export them as .safetensors.")
    job = parse_recorded_job(checkpoint.record, device="cpu", precision="float32", threads="auto", memory={})
    trial = load_trial(job, signature)
    expected = compute_outputs(job, signature, weights, trial.inputs)
    usual = choose_wide_ports(signature, trial.tables)
    # A network may be so sensitive to a table's values that even a small rounding changes its answers.
    widest = replace(usual, inputs=usual.inputs | frozenset(trial.tables))
    step, notes = None if fixed_size else find_size_step(job, signature), list(trial.notes)

    @functools.lru_cache(maxsize=1)  # Usually the model that is checked at another size is the final one.
    def serialize(wide: WidePorts, step: int | None) -> bytes:
        return bytes(build_model(job, signature, weights, wide, step).SerializeToString())

    if step and not runs_at_another_size(serialize(widest, step), job, signature, weights, trial, step):
        notes.append("The height and width are fixed, because the model failed its check at another size.")
        step = None
    for wide in dict.fromkeys([usual, widest]):
        content = serialize(wide, step)
        error = measure_error(content, signature, trial.inputs, expected, trial.columns)
        if error <= TOLERANCE:
            return content, [*notes, *describe_wide_ports(signature, wide)]
    raise RunError(
        f"onnxruntime's outputs differ from cnnctl's by {error:.3g} of their size, so no file was written. "
        "Export as .safetensors, and report this with the run's job.yaml."
    )
