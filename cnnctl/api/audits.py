"""Audits a job's data for wrong labels, near-duplicates and outliers. It changes no data."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cnnctl.api.arguments import JobLike, Overrides, PathLike, as_job
from cnnctl.api.starter.recipes import ACCURATE_WEIGHTS
from cnnctl.auditing.features import LEAST_SIDE, PretrainedExtractor, Size, choose_size
from cnnctl.auditing.findings import AllSamples, DoubtfulLabel, Finding, Outlier
from cnnctl.data import Data
from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.report.page import render_template
from cnnctl.report.pictures import encode_thumbnail
from cnnctl.training.preparation import load_job_data
from cnnctl.training.pretrained import read_pretrained
from cnnctl.training.storage.outputs import OutputFile
from cnnctl.training.watcher import Watcher

PAGE_MARK = b'<meta name="generator" content="cnnctl audit">'


@dataclass(frozen=True, eq=False)
class Audit:
    """What `audit` has found. In each list, the likeliest faults come first."""

    name: str  # This is the job's name.
    count: int  # This many images were audited.
    backbone: str  # This names the weights that gave the features, and the size at which they saw the images.
    duplicates: list[list[Finding]]
    labels: list[DoubtfulLabel]
    outliers: list[Outlier]
    notes: Sequence[str]  # These say how far the check of the labels can be trusted.
    are_labels_checked: bool  # They are not for masks and boxes, or if there are too few.

    def __repr__(self) -> str:
        counts = (
            f"duplicates={len(self.duplicates)}, labels={len(self.labels)}, outliers={len(self.outliers)}"
        )
        return f"Audit(count={self.count}, {counts})"

    def to_json(self) -> dict[str, Any]:
        return {
            "duplicates": [[each.path for each in copies] for copies in self.duplicates],
            "labels": [each.to_json() for each in self.labels],
            "outliers": [each.to_json() for each in self.outliers],
        }

    def write_page(self, path: PathLike) -> None:
        """Write a page with pictures of the likeliest faults. It replaces only an earlier audit's page."""
        with make_audit_output(Path(path)).open() as file:
            file.write(render_template("audit.html", name=self.name, audit=self, thumbnail=encode_thumbnail))


def audit(
    job: JobLike,
    overrides: Overrides = (),
    *,
    weights: PathLike | None = None,
    watcher: Watcher | None = None,
) -> Audit:
    """Search the images of all of a job's splits for likely wrong labels, near-duplicates and outliers.

    The features come from timm's `weights`, as hf:timm/NAME or a folder, and by default from ConvNeXt-T. The
    job's own network plays no part.
    """
    job, watcher = as_job(job, overrides), watcher or Watcher()
    weights = os.fspath(weights or ACCURATE_WEIGHTS)
    data = _load_images(job, watcher)
    extractor, samples = PretrainedExtractor(job, weights, watcher), AllSamples(data)
    size = _choose_backbone_size(data, watcher)
    backbone = f"{weights} at {size[0]}x{size[1]}"
    watcher.note(f"Auditing {len(samples):,} images, with the features of {backbone}.")
    features = extractor.extract(samples.parts, size)
    return Audit(job.name, len(samples), backbone, *samples.search(features, job.seed))


def make_audit_output(path: Path) -> OutputFile:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: the audit is written as a web page. End the name with .html.")
    return OutputFile(path, "audit", _holds_audit)


def _holds_audit(path: Path) -> bool:
    with path.open("rb") as file:
        return PAGE_MARK in file.read(1024)


def _load_images(job: Job, watcher: Watcher) -> Data:
    """Read and split the data as `train` does, so that the two commands share its cache."""
    if len(job.data.input_columns) > 1:
        inputs = " and ".join(job.data.input_columns)
        raise InputError(f"audit takes one image for each sample, and this job has the inputs {inputs}.")
    data = load_job_data(job, read_pretrained(job, watcher), watcher)
    if data.preprocessing.is_rows:
        raise InputError(
            f"audit looks at images, and {job.data.train} holds rows of features. To find doubtful rows, "
            "train the job and see the worst answers in its report, or in `cnnctl evaluate RUN --csv FILE`."
        )
    return data


def _choose_backbone_size(data: Data, watcher: Watcher) -> Size:
    """The backbone sees the images that the job has stored, so it is worth saying if those are coarse."""
    assert data.train.sizes is not None
    own = np.median(data.train.sizes[data.train.rows], axis=0).tolist()
    height, width = data.preprocessing.stored_size or own
    if 2 * height * width < min(own[0] * own[1], LEAST_SIDE**2):
        watcher.note(
            f"The job shrinks its images to {height}x{width}. For a sharper audit, add data.size=160."
        )
    return choose_size(height, width)
