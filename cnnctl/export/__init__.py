"""Writes a trained run as a file for other programs. The file's extension picks the format."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors

from cnnctl.data import Data
from cnnctl.errors import InputError
from cnnctl.export.comparison import Quantization
from cnnctl.installation import needs_extra
from cnnctl.job import Job
from cnnctl.training.storage.checkpoint import Checkpoint
from cnnctl.training.storage.outputs import OutputFile

SUFFIXES = (".onnx", ".safetensors", ".npz")
NPZ_COMMENT = b"cnnctl export"
ONNX_START = re.compile(rb"\x08.\x12\x06cnnctl", re.DOTALL)  # These are ir_version and producer_name.


def export(
    checkpoint: Checkpoint, path: Path, inputs: Sequence[Path] = (), fixed_size: bool = False
) -> list[str]:
    """Write the file, and return notes for the user. It replaces only an earlier export, and no `inputs`."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: cannot tell the format. End the name with {' or '.join(SUFFIXES)}.")
    output = OutputFile(path, "export", lambda old: _is_export(old, checkpoint), inputs)
    with output.open() as file:
        content, notes = _encode(checkpoint, suffix, fixed_size)
        file.write(content)
    return notes


def export_int8(
    checkpoint: Checkpoint,
    path: Path,
    load_data: Callable[[], Data],
    job: Job,
    inputs: Sequence[Path],
    fixed_size: bool,
) -> Quantization:
    """Write an ONNX model in INT8, and measure it. The data is read once everything else has been checked."""
    signature = checkpoint.record.signature
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path}: only an ONNX model can be INT8. End the name with .onnx.")
    if any(rule.is_rows for rule in signature.inputs.values()):
        raise InputError(
            "INT8 is only for networks of images, and this one reads a table. Export it as it is."
        )
    with needs_extra("onnx", "ONNX export"):
        from cnnctl.export.onnx import encode
        from cnnctl.export.onnx.int8 import encode_int8
    with OutputFile(path, "export", lambda old: _is_export(old, checkpoint), inputs).open() as file:
        data, scorer = load_data(), job.make_scorer(signature.outputs)
        content, notes = encode(checkpoint, fixed_size)
        threads = 0 if job.threads == "auto" else job.threads
        content, result = encode_int8(content, signature, data, scorer, threads)
        file.write(content)
    return replace(result, notes=notes)


def _encode(checkpoint: Checkpoint, suffix: str, fixed_size: bool) -> tuple[bytes, list[str]]:
    if suffix == ".safetensors":
        return checkpoint.weights.encode(), []
    if suffix == ".npz":
        return _encode_npz(checkpoint), []
    with needs_extra("onnx", "ONNX export"):
        from cnnctl.export.onnx import encode
    return encode(checkpoint, fixed_size)


def _encode_npz(checkpoint: Checkpoint) -> bytes:
    content = io.BytesIO()
    np.savez(content, **checkpoint.weights.tensors)  # type: ignore[arg-type]  # No name is allow_pickle.
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = NPZ_COMMENT
    return content.getvalue()


def _is_export(path: Path, checkpoint: Checkpoint) -> bool:
    match path.suffix.lower():
        case ".safetensors":
            return _is_exported_safetensors(path)
        case ".npz":
            return _is_exported_npz(path, checkpoint)
        case _:
            with path.open("rb") as file:
                return bool(ONNX_START.match(file.read(16)))


def _is_exported_safetensors(path: Path) -> bool:
    """A checkpoint does not have this key in its metadata."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return "cnnctl" in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def _is_exported_npz(path: Path, checkpoint: Checkpoint) -> bool:
    """An export of 0.2.0 has no comment. It is known by having this network's tensors, in their order."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [f"{name}.npy" for name in checkpoint.weights.tensors]
            return archive.comment == NPZ_COMMENT or archive.namelist() == members
    except zipfile.BadZipFile:
        return False
