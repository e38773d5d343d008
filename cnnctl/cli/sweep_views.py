"""Prints the result of `sweep`."""

from __future__ import annotations

from cnnctl.cli.text import say, say_table
from cnnctl.cli.views import format_headline
from cnnctl.sweeps.folder import SweepFolder
from cnnctl.sweeps.results import Sweep, format_value
from cnnctl.tasks.scoring import format_metric


def show_sweep(sweep: Sweep) -> None:
    best, run = sweep.best, sweep.run
    score = f"validation {run.monitor} {format_metric(run.monitor, best.score)}"
    if scores := best.fold_scores:
        spread = format_metric(run.monitor, best.spread)
        listed = ", ".join(format_metric(run.monitor, each) for each in scores)
        score += f", with a standard deviation of {spread} over {len(scores)} folds ({listed})"
    if best.settings:
        say(f"\nTrials: {sweep.describe_states()}.")
        say(f"The best is trial {best.number}: {score}.")
        _show_settings(sweep)
    else:
        say(f"\nCross-validation: {score}.")
    if run.test:
        say(f"Test {format_headline(run.test, run.monitor)} of {run.test['count']:,} samples.")
    for warning in run.warnings:
        say(f"Warning: {warning}")
    say(f"Its job is {sweep.best_job}, and its run is in {run.folder}.")
    say(f"The sweep's report is {SweepFolder(sweep.folder).report}")


def _show_settings(sweep: Sweep) -> None:
    settings, shares = sweep.best.settings, sweep.importances
    if shares:
        rows = ([key, format_value(settings[key]), f"{share:.0%}"] for key, share in shares.items())
        say_table(["setting", "best value"], ["importance"], rows)
    else:
        say_table(["setting", "best value"], [], ([key, format_value(v)] for key, v in settings.items()))
