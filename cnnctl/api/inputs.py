"""Turns what a trained model is given, as files or in memory, into samples."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cnnctl.api.predictions import predicts_masks
from cnnctl.data import DataSpec, Preprocessing, Samples, Signature, load_images, load_samples
from cnnctl.data.sources import TABLE_SUFFIXES, Columns
from cnnctl.errors import InputError


def load_inputs(given: Any, signature: Signature, columns: Columns, data: DataSpec) -> Iterator[Samples]:
    """Yield the samples in blocks. CSV and .npz files are read as training data is, but without targets.

    `data` is the run's own. Masks that it lists are not taken for images.
    """
    paths = given if isinstance(given, list | tuple) else [given]
    if paths and all(_is_data_file(path) for path in paths):
        for path in paths:
            yield from _load_data_file(Path(path), signature, columns)
        return
    named = _split_by_input(given, signature)
    inputs = {name: _convert(named[name], rule) for name, rule in signature.inputs.items()}

    def find_all_masks(files: list[str]) -> set[str]:
        from cnnctl.api.mask_folders import find_masks
        from cnnctl.data.layouts import find_paired_masks

        masks = find_masks(files, signature, columns, data)
        for path in paths:
            if isinstance(path, str | os.PathLike):
                masks.update(map(os.path.normpath, find_paired_masks(Path(path), columns.hints)))
        return masks

    yield from load_images(inputs, signature.inputs, find_all_masks)


def load_pair_members(
    given: Any, signature: Signature, columns: Columns, data: DataSpec
) -> Iterator[Samples]:
    """Do what `load_inputs` does for a model of pairs, but also take single images, each as both members."""
    paths = given if isinstance(given, list | tuple) else [given]
    if isinstance(given, Mapping) or any(map(_is_data_file, paths)):
        return load_inputs(given, signature, columns, data)
    single = signature.model_copy(update={"inputs": {signature.main: signature.preprocessing}})
    blocks = load_inputs(given, single, columns, data)
    return (replace(samples, inputs=dict.fromkeys(signature.inputs, samples.x)) for samples in blocks)


def _is_data_file(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() in (
        *TABLE_SUFFIXES,
        ".jsonl",
        ".npz",
    )


def _load_data_file(path: Path, signature: Signature, columns: Columns) -> Iterator[Samples]:
    """If a list has the job's column of masks, that column's name tells the masks from the images."""
    from cnnctl.data.layouts import read_source

    if predicts_masks(signature) and len(signature.inputs) == 1 and path.suffix.lower() in TABLE_SUFFIXES:
        images = None
        with contextlib.suppress(InputError):  # The list needs no masks.
            images = read_source(path, columns).inputs
        if images:
            return load_images(images, signature.inputs)
    return iter([load_samples(path, signature, replace(columns, labels={}))])


def _split_by_input(given: Any, signature: Signature) -> Mapping[str, Any]:
    if isinstance(given, Mapping) and given.keys() == signature.inputs.keys():
        return given
    if len(signature.inputs) > 1:
        raise InputError(
            f"this model takes {' and '.join(signature.inputs)}. Give a CSV or .npz file like the one that "
            "it was trained on or, in Python, a mapping from those names."
        )
    return dict.fromkeys(signature.inputs, given)


def _convert(given: Any, rule: Preprocessing) -> Any:
    """Turn tables and other libraries' tensors into arrays. Paths and images stay as they are."""
    if rule.is_rows:
        from cnnctl.api.rows import convert_rows

        return convert_rows(given, rule)
    if isinstance(given, bytes | Mapping) or hasattr(given, "read"):
        remedy = "For a file's content, give PIL.Image.open(io.BytesIO(content))."
        raise InputError(f"expected paths, PIL images or arrays, not {type(given).__name__}. {remedy}")
    return np.asarray(given) if hasattr(given, "__dlpack__") else given
