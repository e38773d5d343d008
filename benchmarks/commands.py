"""Every command and its call in Python, for each task, on a small input and a ten times larger one.

    python -m benchmarks.commands [TASK ...] [cpu | opencl | cuda]

Each cell is "small / large": seconds on 300 samples and on 3,000. A table has twenty times as many rows, and
segmentation a quarter as many images. Kernels are compiled and images decoded beforehand, but `audit`
computes its features each time. The first time takes longer, as the kernels and its MobileNet are kept.
"""

import contextlib
import itertools
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import cnnctl
from benchmarks.stopwatch import choose_names, print_table, run_command, time_call
from benchmarks.workloads import TASKS, write_workload
from cnnctl.cache import get_cache_folder

SIZES = (300, 3_000)
DEVICES = ("cpu", "opencl", "cuda")
AUDIT_WEIGHTS = "hf:timm/mobilenetv3_small_100.lamb_in1k"
WITH_PHOTOS = set(TASKS) - {"table", "similarity"}
WITHOUT_A_JOB = ("--help", "devices", "zoo", "schema", "examples")


class Operation(NamedTuple):
    """The command is filled from a context, which is a workload with its model. The call gets the same."""

    command: str
    call: Callable | None = None
    tasks: Collection[str] = tuple(TASKS)
    grows: bool = True  # If it does not read all the data, it is timed only on the small input.


OPERATIONS = {
    "init": Operation(
        "init {init} --out out/job.yaml",
        lambda c: cnnctl.init(c.init.split()[0], "out/job.yaml", label=c.init.split()[2:]),
        set(TASKS) - {"similarity", "two_heads"},
    ),
    "check": Operation("check job.yaml", lambda c: cnnctl.check("job.yaml")),
    "audit": Operation(
        f"audit job.yaml --weights {AUDIT_WEIGHTS}",
        lambda c: cnnctl.audit("job.yaml", weights=AUDIT_WEIGHTS),
        WITH_PHOTOS,
    ),
    "train": Operation("train job.yaml", lambda c: cnnctl.train("job.yaml")),
    "sweep, 3 trials": Operation("sweep job.yaml", lambda c: cnnctl.sweep("job.yaml")),
    "evaluate": Operation("evaluate run", lambda c: c.model.evaluate()),
    "predict": Operation(
        "predict run {everything} --csv out/answers.csv", lambda c: c.model.predict(c.everything)
    ),
    "predict --tta": Operation(
        "predict run {everything} --csv out/answers.csv --tta",
        lambda c: c.model.predict(c.everything, tta=True),
        WITH_PHOTOS,
    ),
    "predict --explain": Operation(
        "predict run {everything} --explain out/pictures",
        lambda c: list(c.model.explain(c.everything)),
        {"classification", "multi_label", "two_heads"},
    ),
    "predict --draw": Operation(
        "predict run {everything} --draw out/pictures",
        lambda c: list(c.model.draw(c.everything)),
        {"detection"},
    ),
    "embed": Operation(
        "embed run {everything} --to out/features.npz",
        lambda c: c.model.embed(c.everything),
        set(TASKS) - {"segmentation", "detection"},
    ),
    "export --int8": Operation(
        "export run --to out/model.onnx --int8",
        lambda c: c.model.export_int8("out/model.onnx"),
        set(TASKS) - {"table"},
    ),
    "predict, one": Operation("predict run {file}", grows=False),
    "inspect": Operation("inspect run {file}", lambda c: c.model.inspect(c.one), grows=False),
    "export, ONNX": Operation(
        "export run --to model.onnx", lambda c: c.model.export("model.onnx"), grows=False
    ),
}
# These do not depend on the task or on the amount of data. `import` reads the model that `export` wrote.
OPERATIONS |= {
    name: Operation(command, call, {"classification"}, grows=False)
    for name, command, call in (
        (
            "import",
            "import model.onnx --out net.yaml",
            lambda c: cnnctl.import_onnx("model.onnx", "net.yaml"),
        ),
        ("export, weights", "export run --to w.safetensors", lambda c: c.model.export("w.safetensors")),
        ("compare", "compare run", lambda c: cnnctl.compare(["run"])),
        ("bench", "bench job.yaml", None),
        ("tune", "tune job.yaml tune.budget=0.5", None),
    )
}


def empty_outputs():
    shutil.rmtree("out")
    Path("out").mkdir()
    shutil.rmtree(get_cache_folder("features"))


def time_operations(workload, operations, warm_up):
    """Yield the name of a table, the name of a row and its figure."""
    Path("out").mkdir()
    context = SimpleNamespace(**workload._asdict(), model=cnnctl.load(cnnctl.train("job.yaml", out="run")))
    context.model.predict(workload.everything)
    for name, operation in operations.items():
        if operation.call and warm_up:
            operation.call(context)
            empty_outputs()
        if operation.call:
            yield "Python", name, time_call(operation.call, context)
            empty_outputs()
        yield "Command", name, run_command(operation.command.format(**vars(context)))[0]
        empty_outputs()
    if "predict, one" in operations:
        each = [time_call(context.model.predict, workload.one) for _ in range(50)]
        yield "Python", "predict, one, in ms", 1000 * statistics.median(each)


def main(words, scratch):
    tasks, (device, *_) = choose_names(words, TASKS, DEVICES)
    os.environ["CNNCTL_CACHE"] = str(get_cache_folder("benchmark"))
    tables = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for task, count in itertools.product(tasks, SIZES):
        print(f"{task}, {count:,}", file=sys.stderr)
        workload = write_workload(task, folder := scratch / f"{task}-{count}", count, device)
        operations = {
            name: operation
            for name, operation in OPERATIONS.items()
            if task in operation.tasks and (operation.grows or count == min(SIZES))
        }
        with contextlib.chdir(folder):
            for table, name, figure in time_operations(workload, operations, warm_up=count == min(SIZES)):
                tables[table][name][task].append(f"{figure:.2f}")
        for stale in ("tuning", "images"):
            shutil.rmtree(get_cache_folder(stale))
    for table, rows in sorted(tables.items()):
        print_table([table, *tasks], ([name, *(" / ".join(rows[name][t]) for t in tasks)] for name in rows))
    print("\n" + ", ".join(f"`{name}` {run_command(name, scratch)[0]:.2f} s" for name in WITHOUT_A_JOB))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], Path(temporary))
