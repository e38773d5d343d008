"""The checkpoint format, which every later release must read. docs/formats.md specifies it.

A checkpoint is a safetensors file that does not depend on a device or on flat buffers. The model's weights
are stored under their PyTorch names, so any safetensors reader can use them.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from cnnctl.backends.base import ALIGNMENT
from cnnctl.backends.host import allocate_aligned
from cnnctl.data import Expected, Signature
from cnnctl.data.split import SplitRecord, TrainedOn
from cnnctl.errors import InputError
from cnnctl.kernels.sizes import round_up

FORMAT = 1
TRAINING = "training/"  # Tensors whose names start with this are needed only for resuming.
LOSS_SCALE = f"{TRAINING}loss_scale/"
SIDES, TRAINED_ON = f"{TRAINING}data/sides", f"{TRAINING}data/trained_on"
OTHER_SIDES = f"{TRAINING}data/other_sides"
MAX_KEYS_IN_HEADER = 8_000_000  # This bounds TRAINED_ON, as safetensors limits its header to 100 MB.
DTYPES = {"<f4": "F32", "<f8": "F64", "|u1": "U8", "<i8": "I64"}  # These are safetensors' names for them.
Arrays = dict[str, NDArray[Any]]


class Damaged(InputError):
    """A file's content is not what cnnctl wrote."""


class Progress(BaseModel):
    """How far a run has come."""

    epoch: int = 0  # So many epochs are finished and validated.
    batch: int = 0  # So many steps of the next epoch have been taken.
    step: int = 0
    loss_sum: float = 0.0  # This is the sum of the losses of the samples in those steps.
    epoch_seconds: float = 0.0  # Those steps took this long.
    seconds: float = 0.0  # All finished epochs took this long.
    best_epoch: int = 0
    best_score: float | None = None  # A higher score is better.
    improved_epoch: int = 0  # The score last rose in this epoch. After a tie, that is not the best epoch.


class Record(BaseModel):
    """All of a checkpoint except its tensors. A new field needs a default. Readers skip unknown fields."""

    job: dict[str, Any]
    layers: list[Any]  # They are written out in full, because the zoo may change.
    signature: Signature
    data_fingerprint: str
    platform: str  # This names the device and the precision.
    progress: Progress
    algorithms: dict[str, Any] = {}
    plugins: dict[str, str] = {}  # The SHA-256 of each plug-in file, by the file's name.
    parameter_versions: dict[str, int] = {}
    validation_samples: int | None = None


@dataclass(frozen=True)
class Weights:
    """A network's weights, with PyTorch's names and layouts."""

    tensors: Arrays
    meaning: Signature | None = None  # These are their inputs and outputs, if their file names them.
    expected: Expected | None = None  # This is the input that they expect, if another source names it.
    trained_on: TrainedOn = field(default_factory=TrainedOn)

    def encode(self) -> bytes:
        """Return a safetensors file. `trained_on` is metadata, as PyTorch would refuse an extra tensor."""
        tensors, keys = dict(self.tensors), self.trained_on.keys.view("<i8")
        metadata = {"cnnctl": self.meaning.model_dump_json()} if self.meaning else {}
        if len(keys) > MAX_KEYS_IN_HEADER:
            tensors[TRAINED_ON] = keys
        elif len(keys):
            metadata[TRAINED_ON] = base64.b64encode(keys.data).decode()
        return safetensors.numpy.save(tensors, metadata or None)


@dataclass(frozen=True)
class Checkpoint:
    record: Record
    tensors: Arrays
    split: SplitRecord | None = None  # A checkpoint of version 0.2.0 does not hold its split.

    @property
    def weights(self) -> Weights:
        """The weights to validate, predict with and export. They are the averaged ones, if there are any."""
        tensors = {name: array for name, array in self.tensors.items() if not name.startswith(TRAINING)}
        return Weights(
            tensors, self.record.signature, trained_on=self.split.trained_on if self.split else TrainedOn()
        )

    def encode_pieces(self) -> list[bytes | memoryview]:
        """Return the file in pieces that share the tensors' memory. The library's writer would copy twice."""
        record, tensors = self.record.model_dump_json(), dict(self.tensors)
        if self.split and self.split.sides is not None:
            tensors |= {SIDES: self.split.sides, TRAINED_ON: self.split.trained_on.keys.view("<i8")}
            if self.split.other_sides is not None:
                tensors[OTHER_SIDES] = self.split.other_sides
        metadata = {
            "cnnctl_format": str(FORMAT),
            "record": record,
            "crc32": _compute_checksum(record, sorted(tensors.items())),
        }
        header: dict[str, Any] = {"__metadata__": metadata}
        start, arrays = 0, dict(sorted(tensors.items()))
        for name, array in arrays.items():
            span = [start, start + array.nbytes]
            start += array.nbytes
            header[name] = {"dtype": DTYPES[array.dtype.str], "shape": array.shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        return [len(text).to_bytes(8, "little"), text, *(array.data for array in arrays.values())]


def read_checkpoint(path: Path, for_resuming: bool = True) -> Checkpoint:
    """Unless it is `for_resuming`, the optimizer's state is checked but not kept, to save time and memory."""
    return _verify_checkpoint(path, *_read_safetensors(path, for_resuming))


def read_record(path: Path) -> Record:
    """Read only the file's header. If that fails, read the whole file, which gives a precise error."""
    with contextlib.suppress(OSError, safetensors.SafetensorError, ValidationError):
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if metadata.get("cnnctl_format") == str(FORMAT):
            return Record.model_validate_json(metadata.get("record", ""))
    return read_checkpoint(path).record


def read_weights(path: Path) -> Weights:
    """Read a checkpoint or any other safetensors file. 16-bit floats become float32."""
    tensors, metadata, checksum = _read_safetensors(path)
    if "cnnctl_format" in metadata:
        return _verify_checkpoint(path, tensors, metadata, checksum).weights
    narrow = ("bfloat16", "float16")
    tensors = {name: a.astype("float32") if a.dtype.name in narrow else a for name, a in tensors.items()}
    try:
        signature = Signature.model_validate_json(metadata["cnnctl"]) if "cnnctl" in metadata else None
        keys = np.frombuffer(base64.b64decode(metadata.get(TRAINED_ON, "")), "<i8")
        keys = tensors.pop(TRAINED_ON, keys)
        return Weights(tensors, signature, trained_on=TrainedOn(keys.view("<u8")))
    except ValueError:
        raise Damaged(f"{path} is damaged: its metadata cannot be read. Use another copy.") from None


def hash_tensors(tensors: Arrays) -> str:
    """Return a digest that identifies weights by their values, wherever their file is."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def _read_safetensors(path: Path, for_resuming: bool = False) -> tuple[Arrays, dict[str, str], str | None]:
    """Return the file's tensors and its metadata. For a checkpoint, also compute its checksum."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give a run folder or a .safetensors file.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                # This import teaches NumPy that type. It takes most of a second, so it is done on demand.
                import ml_dtypes  # noqa: F401
            metadata = file.metadata() or {}
            if "cnnctl_format" not in metadata:
                return {name: file.get_tensor(name) for name in names}, metadata, None
        stored = _map_tensors(path)
        kept = {name: x for name, x in stored.items() if for_resuming or not _is_optimizer_state(name)}
        return _copy_together(kept), metadata, _compute_checksum(metadata.get("record", ""), stored.items())
    except safetensors.SafetensorError as error:
        raise Damaged(f"{path} is damaged, or not a safetensors file ({error}). Use another copy.") from None
    except (TypeError, AttributeError) as error:  # The file has a type that NumPy lacks.
        raise InputError(f"{path}: {error}. Save the weights as float32, float16 or bfloat16.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _map_tensors(path: Path) -> Arrays:
    """Return views of a checkpoint's tensors in the order of their names. The library could only copy them.

    The library must have checked the header. The file stays mapped for as long as any view exists.
    """
    content, tensors = np.asarray(np.memmap(path, mode="r")), {}
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    dtypes = {name: dtype for dtype, name in DTYPES.items()}
    for name in sorted(header.keys() - {"__metadata__"}):
        entry = header[name]
        if entry["dtype"] not in dtypes:
            continue  # No checkpoint has this type, so the checksum will not match.
        offset = start + entry["data_offsets"][0]
        tensors[name] = np.ndarray(entry["shape"], dtypes[entry["dtype"]], content, offset)
    return tensors


def _copy_together(tensors: Arrays) -> Arrays:
    """Copy arrays into one allocation. That gets huge pages, which spares thousands of page faults."""
    sizes = (round_up(array.nbytes, ALIGNMENT) for array in tensors.values())
    starts = list(itertools.accumulate(sizes, initial=0))
    memory, copies = allocate_aligned(starts[-1]), {}
    for (name, array), start in zip(tensors.items(), starts):
        copies[name] = np.ndarray(array.shape, array.dtype, memory, start)
        copies[name][...] = array
    return copies


def _is_optimizer_state(name: str) -> bool:
    return name.startswith(TRAINING) and name not in (SIDES, OTHER_SIDES, TRAINED_ON)


def _verify_checkpoint(
    path: Path, tensors: Arrays, metadata: dict[str, str], checksum: str | None
) -> Checkpoint:
    version, record = metadata.get("cnnctl_format", ""), metadata.get("record", "")
    if not version and "crc32" not in metadata:
        raise Damaged(f"{path} holds weights, but is not a checkpoint. Give a run folder or a file in it.")
    if version.isdecimal() and int(version) > FORMAT:
        raise InputError(
            f"{path} is in checkpoint format {version}, from a later cnnctl. Upgrade to open it."
        )
    if version != str(FORMAT) or metadata.get("crc32") != checksum:
        raise Damaged(f"{path} is damaged: its checksum does not match. Use another copy or checkpoint.")
    split = None
    if SIDES in tensors:
        trained_on = TrainedOn(tensors.pop(TRAINED_ON).view("<u8"))
        split = SplitRecord(tensors.pop(SIDES), trained_on, tensors.pop(OTHER_SIDES, None))
    return Checkpoint(Record.model_validate_json(record), tensors, split)


def _compute_checksum(record: str, tensors: Iterable[tuple[str, NDArray[Any]]]) -> str:
    """The tensors must come in the order of their names."""
    from imagecodecs import deflate_crc32 as crc32  # It gives zlib's result, several times as fast.

    crc = crc32(record.encode())
    for name, array in tensors:
        crc = crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), crc)
        crc = crc32(array.reshape(-1).view(np.uint8), crc)  # type: ignore[arg-type]
    return f"{crc:08x}"
