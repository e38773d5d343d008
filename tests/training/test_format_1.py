"""Runs that version 0.2.0 wrote must open, predict and resume in every later release.

Each folder in format_1/ holds generated data, a job, and a run that was stopped in its second epoch.
expected.json holds what 0.2.0 predicted with that run, and its losses when the run was not stopped.
Never write these files again with a later version.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

import cnnctl
from tests.runs import Notes

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(params=["classes", "labels", "masks", "pairs", "table", "two_outputs"])
def expected(request, tmp_path, monkeypatch):
    """Work in a copy of one folder. Its data is then no longer at the path that the run has recorded."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1 / request.param, tmp_path / request.param))
    return json.loads(Path("expected.json").read_bytes())


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_an_old_run_predicts(expected, cli):
    assert cli("predict", "run", expected["inputs"], "--csv", "answers.csv")[0] == 0
    rows = read_csv("answers.csv")[: len(expected["answers"])]
    for row, answer in zip(rows, expected["answers"], strict=True):
        for column, value in answer.items():
            if isinstance(value, str):
                assert row[column] == value
            else:
                assert float(row[column]) == pytest.approx(value, rel=1e-4)


def test_an_old_run_can_be_compared_and_exported(expected):
    (summary,) = cnnctl.compare("run").runs
    assert summary.metrics["val_loss"] == expected["val_losses"][0]
    cnnctl.load("run").export("weights.safetensors")
    assert cnnctl.check("job.yaml", {"model.weights": "weights.safetensors"}).parameters


def test_an_old_run_resumes_on_its_own_split(expected):
    sides = [row["split"] for row in read_csv("run/split.csv")]
    run = cnnctl.train("job.yaml", out="run", resume=True, watcher=(notes := Notes()))
    assert "Resuming in epoch 2" in notes.text
    assert [row["split"] for row in read_csv("run/split.csv")] == sides
    assert [line["train_loss"] for line in run.history] == pytest.approx(expected["train_losses"], rel=1e-3)
    assert [line["val_loss"] for line in run.history] == pytest.approx(expected["val_losses"], rel=1e-3)
    loss = cnnctl.load(run).evaluate().scores.metrics["loss"]
    assert loss == pytest.approx(expected["val_losses"][run.best_epoch - 1], rel=1e-3)


def test_a_lone_old_checkpoint_evaluates():
    folder = FORMAT_1 / "arrays"
    expected = json.loads((folder / "expected.json").read_bytes())
    model = cnnctl.load(folder / "last.safetensors")
    assert model.classes == expected["classes"]
    assert model.evaluate(folder / "tiny.npz").scores.metrics == pytest.approx(expected["metrics"], rel=1e-4)


def test_a_lone_old_checkpoint_resumes_without_its_split_file(tmp_path):
    folder = FORMAT_1 / "arrays"
    expected = json.loads((folder / "expected.json").read_bytes())
    for name in ("last.safetensors", "metrics.jsonl"):
        shutil.copy(folder / name, tmp_path)
    run = cnnctl.train(folder / "tiny.yaml", out=tmp_path, resume=True)
    assert [line["val_loss"] for line in run.history] == pytest.approx(expected["val_losses"], rel=1e-3)


def test_an_old_run_that_took_masks_for_images_keeps_them(tmp_path, monkeypatch):
    """This run is finished. Resuming it compares its data with the record, and writes the missing report."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1 / "masks_as_images", tmp_path / "copy"))
    run = cnnctl.train("job.yaml", out="run", resume=True)
    assert len(read_csv("run/split.csv")) == 12 and (run.folder / "report.html").exists()
    assert sum(cnnctl.check("job.yaml").summary.samples.values()) == 6
