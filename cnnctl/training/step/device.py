"""Chooses the back end and the precision that a job asks for."""

from __future__ import annotations

from cnnctl.backends.base import Backend
from cnnctl.backends.devices import open_backend
from cnnctl.errors import InputError
from cnnctl.graph.builder import Precision
from cnnctl.graph.dtypes import DType
from cnnctl.job import Job


def select_backend(job: Job) -> Backend:
    return open_backend(job.device, None if job.threads == "auto" else job.threads)


def select_precision(job: Job, backend: Backend, size: tuple[int, int]) -> Precision:
    """Tables and other rows of features gain nothing from 16 bits, so `auto` never picks those for them."""
    if job.precision == "auto":
        usual = backend.precisions[0]
        return Precision(usual.widened if size == (1, 1) else usual, backend.float64_sums)
    if DType[job.precision] not in backend.precisions:
        offered = " or ".join(dtype.name for dtype in backend.precisions)
        raise InputError(f"{backend.name} cannot run in {job.precision}. Set precision to {offered}.")
    if job.precision == "float16" and job.parallel.is_decoupled:
        raise InputError(
            f"float16 needs all workers to agree on its loss scale at each step, which {job.parallel.mode} "
            "mode does not. Set parallel.mode to sync, or use another precision."
        )
    return Precision(DType[job.precision], backend.float64_sums)


def keep_recorded_precision(job: Job, backend: Backend, size: tuple[int, int], platform: str) -> Job:
    """Make `auto` mean the precision of a run's recorded `platform`, on the kind of device that it ran on.

    The run may have asked for that precision, or `auto` may have meant something else when it was trained.
    """
    device, recorded = platform.partition(" ")[0], platform.rpartition(" ")[2]
    is_same_kind = device.partition(":")[0] == backend.name.partition(":")[0]
    is_offered = any(dtype.name == recorded for dtype in backend.precisions)
    if job.precision != "auto" or not (is_same_kind and is_offered):
        return job
    is_default = select_precision(job, backend, size).storage.name == recorded
    return job if is_default else job.model_copy(update={"precision": recorded})


def describe_platform(backend: Backend, precision: Precision) -> str:
    """Name what the bits of a run depend on, apart from its job and its data."""
    return f"{backend.name} ({backend.description}), {precision.storage.name}"
