"""Runs a job alone, on workers that it starts, or on the ranks that mpiexec or srun has started."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from cnnctl.errors import InputError
from cnnctl.job import Job
from cnnctl.training.parallel.launching import Launcher, require_mpi4py
from cnnctl.training.parallel.placement import Seat, allotted, with_workers
from cnnctl.training.parallel.remote import Command, Reply, Workers
from cnnctl.training.run import Reporter, Run, run_job
from cnnctl.training.signals import on_stop_signal
from cnnctl.training.step.blueprint import Blueprint
from cnnctl.training.watcher import Watcher


def run_on_workers(job: Job, out: Path | None, resume: bool, watcher: Watcher, reporter: Reporter) -> Run:
    ranks = allotted().workers
    job = with_workers(job, ranks) if ranks > 1 else job
    lead = functools.partial(run_job, job, out, resume, watcher, reporter)
    if ranks > 1:
        return _as_a_rank(job, lead)
    if job.parallel.workers == 1:
        return lead()
    with Launcher() as launcher:
        return lead(Seat.first_of(job.parallel.workers).backend(job), Workers(launcher.connect).trainer)


def _as_a_rank(job: Job, lead: Callable[..., Run]) -> Run:
    """Rank 0 both leads and works. If it fails, the others leave the message and the status to it."""
    require_mpi4py()
    from cnnctl.training.parallel.crew import Crew
    from cnnctl.training.parallel.worker import Worker

    crew, run = Crew(), None
    worker = Worker(crew, job)

    def connect(blueprint: Blueprint) -> Callable[[Command], Reply]:
        worker.blueprint = blueprint
        return worker.lead

    if crew.size != job.parallel.workers:
        raise InputError(
            f"{job.parallel.workers} ranks were started, but MPI joins {crew.size}. Use the mpiexec of the "
            "MPI that mpi4py loads, or give srun --mpi=pmi2 or --mpi=pmix."
        )
    if crew.rank:
        with on_stop_signal(worker.hear):
            if isinstance(run := worker.follow(), Run):
                return run
        raise SystemExit(0)
    try:
        return (run := lead(crew.seat.backend(job), Workers(connect).trainer))
    finally:
        worker.dismiss(run)
