"""The result of `embed`, and its file."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnctl.api.arguments import PathLike
from cnnctl.data.samples import Array
from cnnctl.errors import InputError
from cnnctl.training.storage.outputs import OutputFile

NPZ_COMMENT = b"cnnctl embed"


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The features that a model gives to its head, for each of some samples."""

    paths: list[str]  # A sample that is not a file has its index here.
    embeddings: Array  # This is float32, with a row for each path.
    inputs: Sequence[Path] = ()  # `save` must not replace these files.

    def __repr__(self) -> str:
        return f"Embeddings(count={len(self.paths)}, features={self.embeddings.shape[1]})"

    def save(self, path: PathLike) -> None:
        """Write `paths` and `embeddings` to an .npz file. It replaces only an earlier result of `embed`."""
        with make_embed_output(Path(path), self.inputs).open() as file, zipfile.ZipFile(file, "w") as archive:
            archive.comment = NPZ_COMMENT
            for name, array in (("paths", np.array(self.paths)), ("embeddings", self.embeddings)):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def make_embed_output(path: Path, inputs: Sequence[Path]) -> OutputFile:
    if path.suffix.lower() != ".npz":
        raise InputError(f"{path}: embeddings are written as NumPy arrays. End the name with .npz.")
    return OutputFile(path, "embed", _holds_embeddings, inputs)


def _holds_embeddings(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == NPZ_COMMENT
    except zipfile.BadZipFile:
        return False
