"""Prints the results of the commands as text and tables."""

from __future__ import annotations

import itertools
import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from cnnctl.api.comparison import Comparison
from cnnctl.api.evaluation import Threshold
from cnnctl.api.jobs import Benchmark, Check
from cnnctl.api.zoo import ZooNetwork
from cnnctl.cli.text import format_count, format_percent, say, say_table
from cnnctl.export.comparison import Quantization
from cnnctl.layers.base import format_shape
from cnnctl.tasks import Scores, Task
from cnnctl.tasks.scoring import format_metric
from cnnctl.training.run import Run
from cnnctl.training.storage.folder import RunFolder
from cnnctl.training.summary import JobSummary
from cnnctl.units import format_bytes


def describe_job(summary: JobSummary) -> str:
    """Return two lines: one about the data, and one about the device and the batches."""
    signature, batching = summary.signature, summary.batching
    splits = ", ".join(f"{count:,} {name}" for name, count in summary.samples.items())
    shapes = " and ".join(_describe_sample(rule.size, rule.channels) for rule in signature.inputs.values())
    purposes = "; ".join(map(_describe_task, signature.outputs.values()))
    slices = f" in slices of {batching.rows:,}" if batching.slices > 1 else ""
    slices += f" over {batching.workers} workers" if batching.workers > 1 else ""
    return (
        f"{summary.name}: {splits} samples of {shapes} {purposes}\n"
        f"{summary.platform}, batches of {batching.size:,}{slices}, "
        f"{format_bytes(summary.device_bytes)} at memory level {summary.memory_level}"
    )


def _describe_sample(size: tuple[int, int], channels: int) -> str:
    return format_count(channels, "feature") if size == (1, 1) else format_shape((*size, channels))


def _describe_task(task: Task) -> str:
    if task.type == "classification":
        return f"in {len(task.names):,} classes"
    if task.type == "detection":
        return f"with boxes of {len(task.names):,} class{'es' * (len(task.names) > 1)}"
    return f"for {task.type} with {format_count(len(task.names), 'output')}"


def format_headline(metrics: Mapping[str, Any], monitor: str, prefix: str = "") -> str:
    """Show the first metric of each output, apart from its loss, and the metric that picks the best epoch."""
    scores = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
    first_by_output: dict[str, str] = {}
    for name, value in scores.items():
        if isinstance(value, float) and not name.endswith("loss"):
            first_by_output.setdefault(name.rpartition(".")[0], name)
    names = list(first_by_output.values())
    if monitor not in (*names, "loss") and scores.get(monitor) is not None:
        names.append(monitor)
    return ", ".join(f"{name} {format_metric(name, scores[name])}" for name in names)


def show_run(run: Run) -> None:
    say(f"Finished: {run.ending}.")
    best = next((line for line in run.history if line["epoch"] == run.best_epoch), {})
    if best.get("val_loss") is not None:
        scores = f"loss {best['val_loss']:.4f}, {format_headline(best, run.monitor, 'val_')}"
        say(f"Best epoch by {run.monitor}: {run.best_epoch}, with validation {scores}.")
    if run.test:
        say(f"Test {format_headline(run.test, run.monitor)} of {run.test['count']:,} samples.")
    for warning in run.warnings:
        say(f"Warning: {warning}")
    say(f"The run is in {run.folder}, with a report in {RunFolder(run.folder).report}")


def show_check(check: Check) -> None:
    """The layers come first, as there may be hundreds, which would push the rest off the screen."""
    rows = []
    for layer in check.layers:
        shape = format_shape(layer.output.shape[1:])
        rows.append([layer.name, layer.type, shape, f"{layer.parameters:,}", f"{layer.flops:,}"])
    total = ["total", "", "", f"{check.parameters:,}", f"{check.flops:,}"]
    say_table(["layer", "type"], ["output", "parameters", "FLOPs per sample"], [*rows, total])
    say("")
    for level, nbytes in check.memory.items():
        say(f"Memory at level {level}: {format_bytes(nbytes)} ({nbytes:,} bytes)")
    say(f"\n{describe_job(check.summary)}\n")
    audit, rows = check.audit, []
    for name in audit.counts["train"]:
        rows.append([name, *(f"{counts[name]:,}" for counts in audit.counts.values())])
    if rows:
        say_table(["class"], list(audit.counts), rows)
        say("")
    say(
        f"{len(audit.unreadable):,} unreadable files, {len(audit.duplicates):,} samples in more than one "
        f"split, {len(audit.near_copies):,} near-copies across splits, "
        f"{len(audit.conflicts):,} with more than one class"
    )


def show_benchmark(benchmark: Benchmark) -> None:
    say(describe_job(benchmark.summary) + "\n")
    total = sum(benchmark.layers.values())
    rows = ([name, f"{ms:.3f}", f"{ms / total:.1%}"] for name, ms in benchmark.layers.items())
    say_table(["layer"], ["ms", "share"], rows)
    say(f"\nOne step: {benchmark.step_ms:,.3f} ms, {benchmark.images_per_second:,.0f} images/s")


def show_scores(scores: Scores, thresholds: Mapping[str, Threshold]) -> None:
    for output, own in (scores.outputs or {"": scores}).items():
        keys, rows = [], []
        for name, class_scores in own.per_class.items():
            keys = list(vars(class_scores))
            rows.append([name, *(format_metric(key, value) for key, value in vars(class_scores).items())])
        if rows:
            say_table([output or ("class" if "count" in keys else "target")], keys, rows)
            say("")
    metrics = (f"{name} {format_metric(name, value)}" for name, value in scores.metrics.items())
    say(f"{scores.count:,} samples: {', '.join(metrics)}")
    for name, found in thresholds.items():
        say(
            f"{name}: a threshold of {found.threshold!r} gives recall {format_percent(found.recall)}, with "
            f"{found.false_alarms:,} false alarms among {found.negatives:,} other samples"
        )


def show_quantization(result: Quantization) -> None:
    names, rows = list(result.int8.metrics), []
    for name, model in (("float32", result.float32), ("int8", result.int8)):
        cost = [f"{model.milliseconds:,.2f}", format_bytes(model.nbytes)]
        rows.append([name, *_format_metrics(names, model.metrics), *cost])
    say_table(["model"], [*names, "ms per sample", "size"], rows)
    samples = format_count(result.count, "validation sample" if result.is_validation else "training sample")
    say(f"\nThe scores are those of {samples}. {result.int8_layers} of {result.layers} layers use INT8.")


def show_comparison(comparison: Comparison) -> None:
    runs, groups = comparison.runs, comparison.groups
    names = list(dict.fromkeys(itertools.chain(*(entry.metrics for entry in runs))))
    rows = []
    for entry in runs:
        settings = map(_format_setting, entry.settings.values())
        rows.append([entry.run, *settings, str(entry.epoch), *_format_metrics(names, entry.metrics)])
    say_table(["run", *runs[0].settings], ["epoch", *names], rows)
    if not groups:
        return

    say("\nMean and standard deviation over seeds:")
    rows = []
    for group in groups:
        pairs = zip(_format_metrics(names, group.mean), _format_metrics(names, group.std))
        spreads = [f"{mean} +- {std}" for mean, std in pairs]
        rows.append([*map(_format_setting, group.settings.values()), str(len(group.runs)), *spreads])
    say_table(list(groups[0].settings), ["seeds", *names], rows)


def _format_setting(value: object) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value)


def _format_metrics(names: Sequence[str], values: Mapping[str, float]) -> list[str]:
    return [format_metric(name, values.get(name)) for name in names]


def show_zoo(networks: Sequence[ZooNetwork], families: Mapping[str, Sequence[str]]) -> None:
    rows = []
    for network in networks:
        counts = [f"{network.classes:,}", f"{network.parameters:,}", f"{network.flops / 1e6:,.0f}"]
        rows.append([network.name, network.description, format_shape(network.input), *counts])
    say_table(["name", "network"], ["input", "classes", "parameters", "MFLOPs"], rows)
    for family, members in families.items():
        say("\n" + textwrap.fill(f"{family}: {', '.join(members)}", width=100, subsequent_indent="  "))
    say("\nTo see a network's layers: cnnctl zoo NAME")
