"""What a run remembers of its split and its samples, and what it says of its scores."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest

import cnnctl
from cnnctl import InputError
from cnnctl.training.storage.checkpoint import read_checkpoint
from tests.runs import Notes, Stopper, outcome


def samples_on(side, run):
    with (run.folder / "split.csv").open() as file:
        return {int(row["sample"]) for row in csv.DictReader(file) if row["split"] == side}


def forget_the_split(folder):
    """Make the checkpoints like those that leave the split to split.csv."""
    for path in folder.glob("*.safetensors"):
        path.write_bytes(b"".join(replace(read_checkpoint(path), split=None).encode_pieces()))


@pytest.mark.parametrize("source", ["run", "export", "split.csv"])
def test_weights_remember_what_they_trained_on(job, source):
    weights = first = cnnctl.train(job)
    if source == "export":
        cnnctl.load(first).export(weights := "first.safetensors")
    elif source == "split.csv":
        forget_the_split(first.folder)
    second = cnnctl.train(job, {"model.weights": weights, "data.split_seed": 1, "data.val": 0.1})
    assert samples_on("val", second) < samples_on("val", first)
    third = cnnctl.train(job, {"model.weights": second, "data.split_seed": 2})
    assert samples_on("val", third) == samples_on("val", second)
    assert cnnctl.load(third).evaluate().scores.count == len(samples_on("val", third))


@pytest.mark.parametrize("stored_in", ["checkpoint", "split.csv"])
def test_a_run_resumes_on_a_split_that_would_not_be_drawn_again(job, tmp_path, stored_in):
    first = cnnctl.train(job)
    settings = {"model.weights": first, "data.split_seed": 1}
    whole = cnnctl.train(job, settings)
    with pytest.raises(cnnctl.Interrupted):
        cnnctl.train(job, settings, out="broken", watcher=Stopper(9))
    shutil.rmtree(first.folder)
    if stored_in == "checkpoint":
        (tmp_path / "broken/split.csv").unlink()
    else:
        forget_the_split(tmp_path / "broken")
    with pytest.raises(InputError, match=r"data\.val was 0\.22 and is now 0\.3"):
        cnnctl.train(job, settings | {"data.val": 0.3}, out="broken", resume=True)
    assert outcome(cnnctl.train(job, settings, out="broken", resume=True).folder) == outcome(whole.folder)


def test_given_validation_data_that_trained_the_weights_is_left_out(job):
    first = cnnctl.train(job, {"data.val": "none"})
    with np.load("tiny.npz") as data:
        x, y, classes = data["x"][:8], data["y"][:8], data["classes"]
    np.savez("old.npz", x=x, y=y, classes=classes)
    with pytest.raises(InputError, match=r"data\.val: all its samples have already trained model\.weights"):
        cnnctl.check(job, {"model.weights": first, "data.val": "old.npz"})
    np.savez("mixed.npz", x=np.concatenate([x[:5], 255 - x[5:]]), y=y, classes=classes)
    second = cnnctl.train(job, {"model.weights": first, "data.val": "mixed.npz"}, watcher=(notes := Notes()))
    assert "Left out 5 val sample(s) that have already trained model.weights" in notes.text
    assert cnnctl.load(second).evaluate().scores.count == 3
    fresh = cnnctl.train(job, {"data.val": "mixed.npz"})
    (warning,) = cnnctl.compare([fresh, second]).warnings
    assert f"on 3 samples of data.val and {fresh.folder} on 8" in warning


def test_train_warns_as_check_does_and_names_its_metric(job, cli):
    with np.load("tiny.npz") as data:
        np.savez("val.npz", x=255 - data["x"][:2], y=data["y"][:2], classes=data["classes"])
    status, out, _ = cli("train", job, "data.val=val.npz")
    assert status == 0 and "Warning: val has no samples of 1 class(es), such as '[red]'" in out
    assert out.count("mean_recall") == 5 and "Best epoch by mean_recall" in out


def test_a_model_that_only_guesses_is_reported(job):
    assert not cnnctl.train(job).warnings
    np.savez("tiny.npz", x=np.random.default_rng(0).random((64, 8, 8)), y=np.arange(64) % 8 == 0)
    (warning,) = cnnctl.train(job).warnings
    assert "no better than always answering '0'" in warning and "85.71%" in warning


def test_a_batch_norm_over_one_value_is_refused(job):
    layers = [
        {"type": "dense", "units": 4},
        {"type": "batch_norm", "name": "norm"},
        {"type": "dense", "units": 3},
    ]
    for setting in ("train.batch_size", "train.micro_batch"):
        with pytest.raises(InputError, match="'norm' would take its statistics from one value"):
            cnnctl.check(job, {"model.layers": layers, setting: 1})
    cnnctl.check(job, {"train.batch_size": 1})
    cnnctl.check(job, {"train.batch_size": 1, "model.layers": layers, "model.lr_mult": {"norm": 0}})
