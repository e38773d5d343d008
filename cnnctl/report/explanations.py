"""Adds a Grad-CAM picture to each of a classifier's worst mistakes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnnctl.data import Signature
from cnnctl.errors import InputError
from cnnctl.job import Job, MemorySpec
from cnnctl.report.heat_maps import draw_heat
from cnnctl.report.pictures import encode_thumbnail, to_rgb
from cnnctl.report.sections import Section
from cnnctl.training.grad_cam import GradCam, list_explainable_outputs
from cnnctl.training.storage.checkpoint import read_checkpoint

NUMPY_FLOPS = 2 * 10**9  # NumPy runs this many operations sooner than kernels can be compiled for them.


def explain_mistakes(
    sections: Mapping[str, Section], job: Job, signature: Signature, checkpoint: Path, flops: int
) -> None:
    """Explain the class that each mistake is about. `flops` are those of one sample's forward pass.

    These few images run on the host, because a card may be full, or may belong to a worker.
    """
    for output in list_explainable_outputs(signature):
        section = sections.get(output)
        if section is None or not (channels := section.list_mistaken_classes()):
            continue
        device = "reference" if flops * len(channels) <= NUMPY_FLOPS else "cpu"
        settings = {"device": device, "precision": "float32", "memory": MemorySpec.model_validate({})}
        weights = read_checkpoint(checkpoint, for_resuming=False).weights.tensors
        grad_cam = GradCam(job.model_copy(update=settings), signature, weights, output=output)
        samples = replace(section.samples, rows=np.array([each.row for each in section.worst], np.int32))
        with contextlib.suppress(InputError):  # The network has no feature map, or the host has no room.
            heats = grad_cam.compute_heat(samples, np.array(channels, np.int32))
            for mistake, heat in zip(section.worst, heats):
                picture = to_rgb(samples.image(signature.main, mistake.row))
                mistake.pictures.append(encode_thumbnail(draw_heat(picture, heat)))
            section.is_explained = True
