"""A whole sweep, from a job to a finished folder. It starts afresh, resumes, or joins other processes."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cnnctl.data import audit
from cnnctl.errors import InputError, RunError
from cnnctl.job import Job, dump_job
from cnnctl.job.loader import JobDocument
from cnnctl.job.sweep import Range, format_choice
from cnnctl.plugins import get_allowed_plugins
from cnnctl.sweeps.folder import SweepFolder
from cnnctl.sweeps.results import Sweep, Trial, format_value
from cnnctl.sweeps.runner import TrialRunner
from cnnctl.sweeps.space import SearchSpace
from cnnctl.sweeps.study import SharedStudy, silence_optuna
from cnnctl.sweeps.trial_data import TrialData
from cnnctl.sweeps.watchers import SweepWatcher
from cnnctl.tasks.scoring import format_metric
from cnnctl.training.run import Reporter
from cnnctl.training.signals import Interrupted
from cnnctl.training.storage.checkpoint import hash_tensors
from cnnctl.training.storage.files import explain_write_errors, write_file
from cnnctl.training.storage.folder import create_numbered_folder
from cnnctl.training.watcher import Watcher

SweepReporter = Callable[[Sweep, Job], bytes]  # It renders report.html, given the winner's job.
# These settings say only where the work is done, so the processes of one sweep may differ in them.
LOCAL_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(["name", "device", "threads", "memory", "tune", "plugins"], True),
    "data": {"train", "val", "test", "split"},  # The data is compared by its content.
    "train": {"checkpoint_every"},
}


def run_sweep(
    document: JobDocument,
    out: Path | None,
    resume: bool,
    watcher: Watcher,
    run_reporter: Reporter,
    sweep_reporter: SweepReporter,
) -> Sweep:
    """Run the trials that are left, and write the results. A job with a mistake leaves no folder."""
    space, watcher = SearchSpace(document), SweepWatcher(watcher)
    if out:
        SweepFolder(out).require_free(resume)
    runner = TrialRunner(space, watcher)
    for warning in audit(runner.data.reference).warnings:
        watcher.note(f"Warning: {warning}")

    folder = SweepFolder(out or create_numbered_folder(Path("sweeps"), space.reference.name))
    try:
        with silence_optuna():
            with folder.lock, explain_write_errors(folder.journal):
                folder.require_free(resume)
                study = SharedStudy(folder, space, _describe_sweep(space, runner.data))
            _run_trials(study, runner, space, folder, watcher)
            with folder.lock:
                return _conclude(study, runner, space, folder, run_reporter, sweep_reporter)
    except Interrupted as stop:
        raise Interrupted(stop.cause, folder.path) from None


def _describe_sweep(space: SearchSpace, data: TrialData) -> dict[str, Any]:
    """Return everything that decides a trial's score, as plain values."""
    job = space.reference
    settings = job.model_dump(mode="json", by_alias=True, exclude=LOCAL_SETTINGS)
    if weights := data.read_weights(job):  # Machines may mount them in different places.
        settings["model"]["weights"] = f"the weights with digest {hash_tensors(weights.tensors)[:16]}"
    settings["plugins"] = {path.name: get_allowed_plugins()[path.name].digest for path in job.plugins}
    ranges = {key: dict(each) if isinstance(each, Range) else each for key, each in space.spec.space.items()}
    sweep = {"sweep": {"folds": space.spec.folds, "space": ranges}}
    settings["the data's digest"] = data.reference.fingerprint
    return dict(json.loads(format_choice(sweep | settings)))


def _run_trials(
    study: SharedStudy, runner: TrialRunner, space: SearchSpace, folder: SweepFolder, watcher: Watcher
) -> None:
    def is_best(trial: Trial) -> bool:
        others = (other for other in study.list_trials() if other.number != trial.number)
        return trial.state == "complete" and all(study.rank(trial) > study.rank(other) for other in others)

    if space.spec.space and (done := len(study.list_trials())):
        watcher.note(f"Resuming after {done:,} of {max(done, space.trials):,} trials.")
    with contextlib.closing(study.claim_trials(watcher.note)) as claimed:
        for running in claimed:
            trial = runner.run(running, folder, is_best)
            study.finish(running, trial)
            folder.remove_runs(loser.number for loser in sorted(study.list_trials(), key=study.rank)[:-1])
            if space.spec.space:
                watcher.note(_describe_trial(trial, space, is_best(trial)))


def _describe_trial(trial: Trial, space: SearchSpace, is_best: bool) -> str:
    monitor = space.reference.monitor
    parts = [f"trial {trial.number}/{space.trials}"]
    parts += [f"{key}={format_value(value)}" for key, value in trial.settings.items()]
    if trial.reason:
        return "  ".join([*parts, f"{trial.state}: {trial.reason}"])
    parts += [f"{monitor} {format_metric(monitor, trial.score)}", f"{trial.seconds:.1f} s"]
    return "  ".join([*parts, *["pruned"] * (trial.state == "pruned"), *["best"] * is_best])


def _conclude(
    study: SharedStudy,
    runner: TrialRunner,
    space: SearchSpace,
    folder: SweepFolder,
    run_reporter: Reporter,
    sweep_reporter: SweepReporter,
) -> Sweep:
    trials = study.list_trials()
    best = max(trials, key=study.rank)
    if best.state != "complete":
        error = InputError if all(trial.state == "failed" for trial in trials) else RunError
        raise error(f"no trial was completed. Trial {best.number} {best.state}: {best.reason}")
    run_folder = folder.locate_run(best.number)
    job, run = runner.conclude(study.get_settings(best), run_folder, folder.split, run_reporter)
    header = f"# The job of trial {best.number}, the best of its sweep.\n".encode()
    # The user may have edited the file. So it stays if the winner is the same, and is otherwise set aside.
    if not folder.best_job.exists() or not folder.best_job.read_bytes().startswith(header):
        write_file(folder.best_job, header + dump_job(job).encode(), keep_old_as=folder.locate_previous_job())
    folder.link_best(run_folder)
    sweep = Sweep(folder.path, best, run, trials, study.measure_importances(), space.spec)
    write_file(folder.report, sweep_reporter(sweep, job))
    return sweep
