import csv
import io
import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnctl
from cnnctl.cli.progress import watch_progress
from tests.runs import CLASSES, start

JOBS = Path(__file__).parents[2] / "jobs"


def as_json(cli, *arguments):
    status, out, _ = cli(*arguments, "--json")
    assert status == 0
    return json.loads(out)


def test_help_imports_none_of_the_engine():
    script = "import sys, cnnctl.cli; print(sorted({'numpy', 'pydantic', 'rich'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_quick_start_reaches_its_accuracy(cli, tmp_path):
    status, out, _ = cli("train", JOBS / "quickstart.yaml", "--out", tmp_path)
    assert status == 0 and "epoch 6" in out and "\x1b" not in out
    assert as_json(cli, "evaluate", tmp_path)["accuracy"] >= 0.85


def test_version(cli):
    assert cli("--version")[:2] == (0, f"cnnctl {cnnctl.__version__}\n")


def test_check(job, cli):
    result = as_json(cli, "check", job)
    assert result["parameters"] == 72 + 16 + 512 * 3 + 3
    assert result["memory"]["2"] > 5 * 4 * result["parameters"]  # values, averages, gradients, two moments
    assert all(name in cli("check", job)[1] for name in [*CLASSES, "stem", "8x8x8"])
    assert "unreadable files" in "".join(cli("check", job)[1].splitlines()[-2:])


def test_a_bad_place_for_the_picture_is_refused_before_the_job_is_read(job, cli):
    (job.parent / "tiny.npz").unlink()
    for picture, cause in [
        (job, "needs a new file"),
        ("a.jpg", "ends in .png"),
        (job / "a.png", "not a folder"),
    ]:
        status, _, error = cli("check", job, "--picture", picture)
        assert status == 2 and cause in error


def test_bench(job, cli):
    result = as_json(cli, "bench", job)
    assert result["images_per_second"] == pytest.approx(8000 / result["step_ms"])
    assert {"stem", "head", "update"} <= {layer["layer"] for layer in result["layers"]}
    assert "One step" in cli("bench", job, "device=reference")[1]


def test_devices_and_schema(cli):
    assert "cpu" in cli("devices")[1]
    assert "train" in json.loads(cli("schema")[1])["properties"]


def test_evaluate(job, cli):
    run = cnnctl.train(job).folder
    result = as_json(cli, "evaluate", run, "tiny.npz", "device=cpu", "--csv", "all.csv", "--recall", "=1+1=1")
    assert result["count"] == 64 and [*result["per_class"]] == CLASSES
    assert result["thresholds"]["=1+1"]["recall"] == 1
    _, *rows = csv.reader(Path("all.csv").read_text().splitlines())
    assert np.mean([label == answer for _, label, answer, *_ in rows]) == result["accuracy"]
    assert all(name in cli("evaluate", run)[1] for name in CLASSES)


def test_predict_keeps_names_as_text(job, cli):
    run, name = cnnctl.train(job).folder, "@a\x1b[2J.png"
    Image.fromarray(np.load("tiny.npz")["x"][0]).save(name)
    (answer,) = as_json(cli, "predict", run, name, "--top", 2, "--csv", "answers.csv")
    assert (answer["path"], answer["classes"][0], len(answer["probabilities"])) == (name, "=1+1", 2)
    header, row = csv.reader(Path("answers.csv").read_text().splitlines())
    assert header == ["path", "class", "probability", "class_2", "probability_2"]
    assert row[:3] == [f"'{name}", "'=1+1", str(answer["probabilities"][0])]
    table = cli("predict", run, name)[1]
    assert "\x1b" not in table and all(name in table for name in CLASSES)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train missing.yaml", "missing.yaml"),
        ("train jobs/xor.yaml", "cnnctl examples xor"),
        ("train tiny.npz", "cnnctl init tiny.npz"),
        ("train .", "cnnctl init ."),
        ("train tiny.yaml epochs=2", "did you mean train.epochs?"),
        ("train tiny.yaml lr=1", "did you mean optimizer.lr?"),
        ("train tiny.yaml train.epoch=2", "did you mean 'epochs'"),
        ("train tiny.yaml train.time_limit=soon", "90s, 30m"),
        ("train tiny.yaml train.micro_batch=9", "exceeds batch_size"),
        ("train tiny.yaml data.train=tiny.yaml", "tiny.yaml"),
        ("train tiny.yaml model.weights=tiny.npz", "not a safetensors file"),
        ("train tiny.yaml model.lr_mult={'*':0}", "nothing to train"),
        ("train tiny.yaml --resume", "needs --out"),
        ("train tiny.yaml --out tiny.npz", "is a file"),
        ("check tiny.yaml memory.limit=1000", "memory.limit allows 1000 bytes"),
        ("evaluate .", "holds no checkpoint"),
        ("evaluate nowhere", "no such file"),
        ("predict . a.png seed=1", "cannot apply"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(job, cli, command, cause):
    status, out, error = cli(*(word.replace(":0", ": 0") for word in command.split()))
    assert (status, out) == (2, "") and cause in error
    assert not Path("runs").exists()


@pytest.mark.parametrize("cause", [signal.SIGINT, signal.SIGTERM], ids=lambda cause: cause.name)
def test_a_signal_gives_its_status_and_a_command_that_resumes(job, cli, cause):
    with start("train", job, "train.epochs=100000") as process:
        next(line for line in process.stdout if line.startswith("epoch"))
        process.send_signal(cause)
        advice = process.stdout.read().splitlines()[-1]
    assert process.returncode == 128 + cause
    status, out, _ = cli(*shlex.split(advice)[1:], "train.time_limit=1e-6")
    assert status == 0 and "time limit" in out


def test_a_terminal_gets_a_live_bar(job, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with watch_progress(terminal) as watcher:
        cnnctl.train(job, watcher=watcher)
        watcher.downloaded("[/red]\x1b[2J", 0, 1)
    assert r"[/red]\x1b[2J" in terminal.getvalue()
    assert "epoch 2/3" in terminal.getvalue() and "epoch 3  loss" in terminal.getvalue()
