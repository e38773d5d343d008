"""The commands that take a job file."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from cnnctl.cli.arguments import (
    AsJson,
    JobFile,
    Overrides,
    Plugins,
)
from cnnctl.cli.text import say, say_json


def train(
    job: JobFile,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run folder. [default: runs/NAME]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, or else start it.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write TensorBoard events.")] = False,
    _plugins: Plugins = None,
) -> None:
    """Train a job and write a run folder."""
    from cnnctl.api import jobs
    from cnnctl.cli import progress, views
    from cnnctl.training.parallel.placement import detect_world

    with progress.watch_progress(sys.stdout) as watcher:
        run = jobs.train(
            job, overrides or (), out=out, resume=resume, tensorboard=tensorboard, watcher=watcher
        )
    if detect_world().rank == 0:
        views.show_run(run)


def sweep(
    job: JobFile,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder. [default: sweeps/NAME]")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue or join the sweep in --out, or else start it.")
    ] = False,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Search for the best settings, or cross-validate a job."""
    from cnnctl.api import sweeps
    from cnnctl.cli import progress, sweep_views

    with progress.watch_progress(sys.stderr if as_json else sys.stdout) as watcher:
        result = sweeps.sweep(job, overrides or (), out=out, resume=resume, watcher=watcher)
    if as_json:
        say_json(result.to_json())
    else:
        sweep_views.show_sweep(result)


def check(
    job: JobFile,
    overrides: Overrides = None,
    picture: Annotated[
        Path | None, Option(metavar="FILE", help="Draw a training batch to this new .png.")
    ] = None,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Validate a job and its data; show its layers and memory."""
    from cnnctl.api import jobs
    from cnnctl.cli import progress, views

    if picture:
        jobs.check_picture_path(picture)
    with progress.watch_progress() as watcher:
        result = jobs.check(job, overrides or (), watcher=watcher)
    drawn = result.write_picture(picture) if picture or (result.has_images and not as_json) else None
    if as_json:
        say_json(result.to_json())
    else:
        views.show_check(result)
    if drawn:
        say(f"A batch as the network sees it: {drawn}", sys.stderr if as_json else None)
    for warning in result.audit.warnings:
        say(f"Warning: {warning}", sys.stderr)


def audit(
    job: JobFile,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The page. [default: audits/NAME.html]")] = None,
    weights: Annotated[
        str | None,
        Option(metavar="NAME", help="hf:timm/NAME or a folder, for features. [default: ConvNeXt-T]"),
    ] = None,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Find likely wrong labels, near-duplicates and outliers."""
    from cnnctl.api import audits
    from cnnctl.cli import progress
    from cnnctl.cli.audits import show_audit
    from cnnctl.job import load_job

    loaded = load_job(job, overrides or ())
    page = out or Path("audits", f"{loaded.name}.html")
    audits.make_audit_output(page).check()
    with progress.watch_progress() as watcher:
        result = audits.audit(loaded, weights=weights, watcher=watcher)
    result.write_page(page)
    if as_json:
        say_json(result.to_json())
    else:
        show_audit(result)
    say(f"The pictures are in {page}", sys.stderr if as_json else None)


def tune(
    job: JobFile,
    overrides: Overrides = None,
    every_candidate: Annotated[bool, Option("--all", help="Show the time of every candidate.")] = False,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Time every convolution algorithm, and keep the fastest."""
    from cnnctl.api import tuning
    from cnnctl.cli import engine_views, progress

    with progress.watch_progress() as watcher:
        result = tuning.tune(job, overrides or (), watcher=watcher)
    if as_json:
        say_json(result.to_json())
    else:
        engine_views.show_tuning(result, every_candidate)
    say(engine_views.format_step_times(result), sys.stderr if as_json else None)


def bench(
    job: JobFile, overrides: Overrides = None, as_json: AsJson = False, _plugins: Plugins = None
) -> None:
    """Time the training step, whole and by layer."""
    from cnnctl.api import jobs
    from cnnctl.cli import progress, views

    with progress.watch_progress() as watcher:
        result = jobs.bench(job, overrides or (), watcher=watcher)
    if as_json:
        say_json(result.to_json())
    else:
        views.show_benchmark(result)
