"""Each command's result, for people."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from cnnctl.api import Benchmark, Check, Prediction, Run, Threshold
from cnnctl.cli.text import mebibytes, percent, say, say_table
from cnnctl.layers.base import dimensions
from cnnctl.training.blueprint import Blueprint
from cnnctl.training.tasks import Scores


def describe(blueprint: Blueprint) -> str:
    data, batching = blueprint.data, blueprint.batching
    splits = ", ".join(f"{len(samples):,} {name}" for name, samples in data.splits.items())
    shape = dimensions((*data.preprocessing.size, data.preprocessing.channels))
    slices = f" in slices of {batching.rows:,}" if batching.slices > 1 else ""
    return (
        f"{blueprint.job.name}: {splits} samples of {shape} in {len(data.classes):,} classes\n"
        f"{blueprint.platform}, batches of {batching.size:,}{slices}, "
        f"{mebibytes(blueprint.device_bytes)} at memory level {blueprint.level}"
    )


def show_run(run: Run) -> None:
    say(f"Finished: {run.ending}.")
    for best in (line for line in run.history if line["epoch"] == run.best_epoch):
        if best["val_accuracy"] is not None:
            say(f"Best epoch: {run.best_epoch}, with validation accuracy {percent(best['val_accuracy'])}.")
    if run.test:
        say(f"Test accuracy: {percent(run.test['accuracy'])} of {run.test['count']:,} samples.")
    say(f"The run is in {run.folder}")


def show_check(check: Check) -> None:
    say(describe(check.blueprint) + "\n")
    counts, classes = check.audit.counts, check.blueprint.data.classes
    say_table(["class"], list(counts), ([c, *(f"{n[c]:,}" for n in counts.values())] for c in classes))
    say("")
    rows = [
        [
            layer.name,
            layer.type,
            dimensions(layer.output.shape[1:]),
            f"{layer.parameters:,}",
            f"{layer.flops:,}",
        ]
        for layer in check.layers
    ]
    total = ["total", "", "", f"{check.parameters:,}", f"{check.flops:,}"]
    say_table(["layer", "type"], ["output", "parameters", "FLOPs per sample"], [*rows, total])
    say("")
    for level, nbytes in check.memory.items():
        say(f"Memory at level {level}: {mebibytes(nbytes)} ({nbytes:,} bytes)")


def show_benchmark(benchmark: Benchmark) -> None:
    say(describe(benchmark.blueprint) + "\n")
    total = sum(benchmark.layers.values())
    rows = ([name, f"{ms:.3f}", f"{ms / total:.1%}"] for name, ms in benchmark.layers.items())
    say_table(["layer"], ["ms", "share"], rows)
    say(f"\nOne step: {benchmark.step_ms:,.3f} ms, {benchmark.images_per_second:,.0f} images/s")


def show_scores(scores: Scores, thresholds: Mapping[str, Threshold]) -> None:
    rows = (
        [name, f"{s.count:,}", percent(s.precision), percent(s.recall)]
        for name, s in scores.per_class.items()
    )
    say_table(["class"], ["samples", "precision", "recall"], rows)
    metrics = (f"{name} {f'{v:.4f}' if name == 'loss' else percent(v)}" for name, v in scores.metrics.items())
    say(f"\n{scores.count:,} samples: {', '.join(metrics)}")
    for name, found in thresholds.items():
        say(
            f"{name}: a threshold of {found.threshold!r} gives recall {percent(found.recall)}, with "
            f"{found.false_alarms:,} false alarms among {found.negatives:,} other samples"
        )


def show_predictions(predictions: Sequence[Prediction]) -> None:
    ranks = ["class", *(f"#{rank}" for rank in range(2, len(predictions[0].classes) + 1))]
    rows = ([p.path, *(f"{c} {s:.1%}" for c, s in zip(p.classes, p.probabilities))] for p in predictions)
    say_table(["path", *ranks], [], rows)
