"""Before it is written, a model must show in onnxruntime that it computes what cnnctl does."""

from __future__ import annotations

import numpy as np
import onnxruntime

from cnnctl.data import Preprocessing, Samples
from cnnctl.data.preprocessing import WHITE
from cnnctl.data.samples import Array
from cnnctl.errors import RunError
from cnnctl.job import Job
from cnnctl.training.storage.checkpoint import Checkpoint
from cnnctl.training.trained import Trained

TOLERANCE = 1e-3  # as a share of the largest output, or of 1
TRIAL_ROWS = 2


def verify(content: bytes, job: Job, checkpoint: Checkpoint) -> None:
    signature, rng = checkpoint.record.signature, np.random.default_rng(0)
    trials = {name: _trial(rule, rng) for name, rule in signature.inputs.items()}
    sizes = np.full((TRIAL_ROWS, 2), signature.preprocessing.size, np.int32)
    samples = Samples(trials, {}, np.arange(TRIAL_ROWS, dtype=np.int32), sizes=sizes)
    batches = list(Trained(job, checkpoint.record, checkpoint.weights.tensors).outputs(samples))
    results = run(
        content,
        *(trials[name] * (1 if rule.is_rows else rule.scale) for name, rule in signature.inputs.items()),
    )
    for (name, task), theirs in zip(signature.outputs.items(), results):
        values = np.concatenate([batch[name].values for batch in batches])[..., : len(task.names)]
        factor, offset = map(np.array, task.restored() or (1.0, 0.0))
        ours = (values * factor + offset).transpose(0, 3, 1, 2).reshape(theirs.shape)
        error = (np.maximum(abs(theirs - ours) - abs(np.spacing(theirs)), 0) / factor).max()
        if not error <= TOLERANCE * max(1, abs(values).max()):
            raise RunError(
                f"onnxruntime's outputs differ from cnnctl's by {error:.3g}, so no file was written. "
                "Export as .safetensors, and report this with the run's job.yaml."
            )


def _trial(rule: Preprocessing, rng: np.random.Generator) -> Array:
    """Noise as bright and as varied as the training data."""
    mean, std = (np.array(values[: rule.shape[2]]) for values in (rule.mean, rule.std))
    pixels = rng.normal(mean, std, (TRIAL_ROWS, *rule.shape)).astype(np.float32)
    return np.asarray(pixels.clip(0, 1) * WHITE[rule.dtype] if rule.unit_range else pixels, rule.dtype)


def run(content: bytes, *inputs: Array) -> list[Array]:
    """The model's outputs for its inputs, each given as (N, H, W, C)."""
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    given = {
        wanted.name: x.transpose(0, 3, 1, 2).reshape(-1, *wanted.shape[1:]).astype(np.float32)
        for wanted, x in zip(session.get_inputs(), inputs)
    }
    return [np.asarray(each) for each in session.run(None, given)]
