"""Renders report.html, which needs no other file and no script. Jinja escapes all of the user's text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cnnctl.data import Data
from cnnctl.job import Job, dump_job
from cnnctl.report.charts import format_metric_name, make_charts
from cnnctl.report.findings import collect_findings
from cnnctl.tasks.scoring import Batch, format_metric, format_number, is_share
from cnnctl.training.run import Run
from cnnctl.training.storage.folder import RunFolder
from cnnctl.training.summary import JobSummary
from cnnctl.units import format_duration


def render(run: Run, job: Job, data: Data, summary: JobSummary, outputs: Iterable[Batch]) -> bytes:
    """Return the page. `outputs` are the best checkpoint's outputs for the validation data."""
    scorer = job.make_scorer(data.signature.outputs)
    best = next((line for line in run.history if line["epoch"] == run.best_epoch), {})
    metrics = sorted(scorer.metrics, key=lambda name: (name != run.monitor, name.endswith("loss")))
    scores = {name: best.get(f"val_{name}") for name in metrics}
    sections = collect_findings(data, scorer, outputs)
    if not data.preprocessing.is_rows:
        from cnnctl.report.explanations import explain_mistakes  # This imports Pillow.

        flops = sum(layer.flops for layer in summary.layers)
        explain_mistakes(sections, job, data.signature, RunFolder(run.folder).best, flops)
    return render_template(
        "page.html",
        run=run,
        name=job.name,
        job=dump_job(job),
        platform=summary.platform,
        data=data,
        is_share=is_share,
        format_number=format_number,
        format_metric=format_metric,
        tested=[name for name in metrics if run.test and name != "loss"],
        scores={name: score for name, score in scores.items() if score is not None},
        parameters=summary.parameters,
        seconds=sum(line["seconds"] or 0 for line in run.history),
        charts=make_charts(run.history, run.best_epoch),
        outputs=sections,
    )


def render_template(template: str, /, **values: Any) -> bytes:
    """Render a page from `templates/`. One that extends base.html needs a `name` for its title."""
    import jinja2

    loader = jinja2.PackageLoader("cnnctl.report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"percent": _format_percent, "count": "{:,}".format, "duration": format_duration}
    environment.filters["metric_name"] = format_metric_name
    page = environment.get_template(template).render(values)
    return page.encode(errors="backslashreplace")  # A file's name may not be valid Unicode.


def _format_percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
