"""Searches a job's settings, or cross-validates it."""

from __future__ import annotations

import itertools
from pathlib import Path

from cnnctl.api.arguments import JobLike, Overrides, PathLike, as_document, as_settings
from cnnctl.errors import InputError
from cnnctl.job.loader import JobDocument
from cnnctl.report.page import render
from cnnctl.report.sweep import render_sweep
from cnnctl.sweeps.results import Sweep
from cnnctl.sweeps.search import run_sweep
from cnnctl.training.watcher import Watcher


def sweep(
    job: JobLike,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    resume: bool = False,
    watcher: Watcher | None = None,
) -> Sweep:
    """Run the trials of the job's `sweep` section, and write the best settings as a plain job.

    The sweep goes to `out`, or else to a new folder under sweeps/. With `resume` it continues the sweep
    there, beside any other processes that are working on it. It raises the same errors as `train`, but a
    trial that diverges is only recorded.
    """
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the sweep to continue.")
    document = as_document(job, overrides)
    _refuse_idle_overrides(document, as_settings(overrides))
    folder = None if out is None else Path(out)
    return run_sweep(document, folder, resume, watcher or Watcher(), render, render_sweep)


def _refuse_idle_overrides(document: JobDocument, overrides: list[str]) -> None:
    """Every trial would replace the value of an override whose key, or whose section, the sweep varies."""
    section = document.settings.get("sweep")
    space = section.get("space") if isinstance(section, dict) else None
    varied = [key for key, values in space.items() if values is not None] if isinstance(space, dict) else []
    for override, key in itertools.product(overrides, varied):
        if f"{override.partition('=')[0].strip()}.".startswith(f"{key}."):
            raise InputError(f"the sweep varies {key}. To fix its value, also give sweep.space.{key}=null.")
