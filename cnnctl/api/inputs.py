"""From what a trained model is given, as files or in memory, to samples."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cnnctl.data import Preprocessing, Samples, Signature, load_images, load_samples
from cnnctl.data.samples import Array
from cnnctl.data.sources import TABLE_SUFFIXES, Columns
from cnnctl.errors import InputError


def unlabelled(given: Any, signature: Signature, columns: Columns) -> Iterator[Samples]:
    """Tables and archives are read as training data is."""
    paths = given if isinstance(given, list | tuple) else [given]
    if paths and all(map(_is_a_source, paths)):
        yield from (load_samples(Path(path), signature, replace(columns, labels={})) for path in paths)
        return
    rules, named = signature.inputs, _by_input(given, signature)
    yield from load_images({name: _as_given(named[name], rule) for name, rule in rules.items()}, rules)


def _is_a_source(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() in (*TABLE_SUFFIXES, ".npz")


def _by_input(given: Any, signature: Signature) -> Mapping[str, Any]:
    if isinstance(given, Mapping) and given.keys() == signature.inputs.keys():
        return given
    if len(signature.inputs) > 1:
        raise InputError(
            f"this model takes {' and '.join(signature.inputs)}. Give a CSV or .npz file like the one that "
            "it was trained on or, in Python, a mapping from those names."
        )
    return dict.fromkeys(signature.inputs, given)


def _as_given(given: Any, rule: Preprocessing) -> Any:
    if rule.is_rows:
        return _rows(given, rule)
    if isinstance(given, bytes | Mapping) or hasattr(given, "read"):
        remedy = "For a file's content, give PIL.Image.open(io.BytesIO(content))."
        raise InputError(f"expected paths, PIL images or arrays, not {type(given).__name__}. {remedy}")
    return np.asarray(given) if hasattr(given, "__dlpack__") else given  # such as a tensor


def _rows(given: Any, rule: Preprocessing) -> Array:
    """Lists or arrays in the features' order, or dicts or a data frame with their names."""
    try:
        if hasattr(given, "keys"):
            return np.column_stack([np.asarray(each, np.float64) for each in _features(given, rule.columns)])
        if isinstance(given, list | tuple) and all(hasattr(row, "keys") for row in given):
            given = [_features(row, rule.columns) for row in given]
        rows = given if isinstance(given, np.ndarray) else np.asarray(given, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"this model takes rows of numbers, or a CSV or .npz file: {error}") from None
    if rows.shape[-1:] != (rule.channels,):
        names = f" ({', '.join(rule.columns)})" if rule.columns else ""
        raise InputError(f"this model takes rows of {rule.channels} numbers{names}, not shape {rows.shape}.")
    return rows


def _features(table: Any, columns: Sequence[str]) -> list[Any]:
    """As in a CSV file, names match in any order and case, and other columns are passed over."""
    if not columns:
        raise InputError("this model's features have no names. Give lists or an array, in their order.")
    keys = {str(key).strip().casefold(): key for key in table.keys()}  # noqa: SIM118 - a Series yields values
    found = {name: name if name in table else keys.get(name.casefold()) for name in columns}
    if missing := [name for name, key in found.items() if key is None]:
        raise InputError(f"the rows lack {', '.join(map(repr, missing))}, which the model was trained on.")
    return [table[key] for key in found.values()]
