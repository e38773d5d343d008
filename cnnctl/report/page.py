"""report.html: one page that needs no other file and no script. Jinja escapes all of the user's text."""

from __future__ import annotations

import datetime
from collections.abc import Iterable
from typing import Any

from cnnctl.job import dump_job
from cnnctl.report import classification
from cnnctl.report.charts import SHARES, charts_of
from cnnctl.training.blueprint import Blueprint
from cnnctl.training.run import Run
from cnnctl.training.tasks import Outputs, task_for


def render(run: Run, blueprint: Blueprint, outputs: Iterable[Outputs]) -> bytes:
    """`outputs` are the best checkpoint's, on the validation data. `findings` brings its own template."""
    data = blueprint.data
    task = task_for(data.classes)
    best = next((line for line in run.history if line["epoch"] == run.best_epoch), {})
    scores = {name: best.get(f"val_{name}") for name in task.metrics}
    page = _template().render(
        run=run,
        name=blueprint.job.name,
        job=dump_job(blueprint.job),
        platform=blueprint.platform,
        data=data,
        shares=SHARES,
        scores={name: score for name, score in scores.items() if score is not None},
        parameters=sum(layer.parameters for layer in blueprint.step.network.summary),
        seconds=sum(line["seconds"] or 0 for line in run.history),
        charts=charts_of(run.history, run.best_epoch),
        findings=data.val and classification.findings(task, data.val, outputs),
    )
    return str(page).encode(errors="backslashreplace")  # a file's name need not be Unicode


def _template() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("cnnctl.report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"percent": _percent, "count": "{:,}".format, "duration": _duration}
    return environment.get_template("page.html")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))
