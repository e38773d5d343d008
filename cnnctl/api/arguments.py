"""The forms in which Python programs may give a job and its overrides."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.job.loader import JobDocument

PathLike = str | os.PathLike[str]
JobLike = PathLike | Mapping[str, Any] | Job
# Overrides are key=value texts, as on the command line, or a mapping from dotted keys to values.
Overrides = str | Sequence[str] | Mapping[str, Any]


def as_job(job: JobLike, overrides: Overrides) -> Job:
    """Read a job in any of its forms, and apply the overrides."""
    return job if isinstance(job, Job) and not overrides else as_document(job, overrides).validate()


def as_document(job: JobLike, overrides: Overrides) -> JobDocument:
    """Do the same as `as_job`, but stop before validation, so that the job can still be edited."""
    settings = as_settings(overrides)
    if isinstance(job, Job):
        return JobDocument.parse(job.model_dump(mode="json", by_alias=True) | {"sweep": job.sweep}, settings)
    if isinstance(job, Mapping):
        return JobDocument.parse(_convert_to_plain(job), settings)
    if not isinstance(job, str | os.PathLike):
        raise InputError(f"a job is a file's path or a dict, not {type(job).__name__}.")
    return JobDocument.read(os.fspath(job), settings)


def as_settings(overrides: Overrides) -> list[str]:
    """Return each override as the text key=value."""
    if isinstance(overrides, Mapping):
        values = _convert_to_plain(overrides).items()
        return [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in values]
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _convert_to_plain(value: Any) -> Any:
    """Turn NumPy values into Python's own, and paths, such as a `Run`, into text."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _convert_to_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
