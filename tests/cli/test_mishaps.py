"""Slips that must cost the user nothing."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnctl
from tests.runs import write_data


def test_an_output_never_replaces_what_the_run_was_made_from(job, cli):
    cnnctl.load(cnnctl.train(job)).export("start.safetensors")
    cnnctl.train(job, ["model.weights=start.safetensors"], out="run")
    for *command, path in (
        ("export", "run", "--to", "tiny.npz"),
        ("export", "run", "--to", "start.safetensors"),
        ("evaluate", "run", "--csv", "tiny.npz"),
        ("evaluate", "run", "--csv", "run/split.csv"),
        ("predict", "run", "a.png", "--csv", "tiny.npz"),
    ):
        before = Path(path).read_bytes()
        status, _, error = cli(*command, path)
        assert status == 2 and "would destroy" in error and Path(path).read_bytes() == before


def test_a_run_among_the_class_folders_is_no_class(job, cli):
    for place, pixels in enumerate(np.load("tiny.npz")["x"]):
        Path(str(place % 3)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(f"{place % 3}/{place}.png")
    run = cnnctl.train(job, ["data.train=."])
    status, out, _ = cli("evaluate", run.folder, "--json")
    assert status == 0 and list(json.loads(out)["per_class"]) == ["0", "1", "2"]


def test_text_that_the_output_cannot_encode_is_escaped(job, cli, monkeypatch):
    write_data(job.with_suffix(".npz"), classes=["猫", "b", "c"])
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli("check", job)[0] == 0 and rb"\u732b" in out.buffer.getvalue()


def test_a_failed_run_among_others_is_left_out_of_their_comparison(job, cli):
    with pytest.raises(cnnctl.RunError):
        cnnctl.train(job, ["optimizer.lr=1e30"], out="failed")
    cnnctl.train(job, out="good")
    status, out, error = cli("compare", "failed", "good", "--json")
    assert status == 0 and [each["run"] for each in json.loads(out)["runs"]] == ["good"] and "failed" in error
    assert cli("compare", "failed")[0] == 2
