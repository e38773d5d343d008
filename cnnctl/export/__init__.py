"""A trained run as a file for other programs. The file's extension picks the format."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cnnctl.errors import InputError
from cnnctl.installation import needs_extra
from cnnctl.training.storage.checkpoint import Checkpoint
from cnnctl.training.storage.files import write_file


def _safetensors(checkpoint: Checkpoint) -> bytes:
    return checkpoint.weights.encode()


def _npz(checkpoint: Checkpoint) -> bytes:
    archive = io.BytesIO()
    np.savez(archive, **checkpoint.weights.tensors)  # type: ignore[arg-type]  # no name is allow_pickle
    return archive.getvalue()


def _onnx(checkpoint: Checkpoint) -> bytes:
    with needs_extra("onnx", "ONNX export"):
        from cnnctl.export.onnx import encode
    return encode(checkpoint)


FORMATS: dict[str, Callable[[Checkpoint], bytes]] = {
    ".onnx": _onnx,
    ".safetensors": _safetensors,
    ".npz": _npz,
}


def export(checkpoint: Checkpoint, path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path}: cannot tell the format. End the name with {' or '.join(FORMATS)}.")
    write_file(path, FORMATS[path.suffix.lower()](checkpoint))
