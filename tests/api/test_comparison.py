import json

import numpy as np
import pytest

import cnnctl
from cnnctl import InputError
from tests.runs import write_data


def test_runs_show_what_differs_and_seeds_are_pooled(job, cli):
    settings = [["seed=0"], ["seed=1"], ["seed=1"], ["optimizer.lr=0.02", "name=other"]]
    runs = [cnnctl.train(job, ["train.monitor=loss", *each]) for each in settings]
    folders = [run.folder for run in runs]
    result = json.loads(cli("compare", *folders, "--json")[1])
    losses = [min(line["val_loss"] for line in run.history) for run in runs]
    assert [entry["metrics"]["val_loss"] for entry in result["runs"]] == losses
    assert result["runs"][3]["settings"] == {"seed": 0, "optimizer.lr": 0.02}
    (group,) = result["groups"]
    assert group["settings"] == {"optimizer.lr": 0.01} and len(group["runs"]) == 2
    assert group["std"]["val_loss"] == pytest.approx(np.std(losses[:2], ddof=1))
    assert f"{np.mean(losses[:2]):.4f} +- " in cli("compare", *folders)[1]


def test_changed_layers_and_data_are_differences(job):
    first = cnnctl.train(job)
    write_data(job.parent / "tiny.npz", seed=1)
    job.write_text(job.read_text().replace("name: stem,", "name: stem, lr_mult: 2,"))
    result = cnnctl.compare([first, cnnctl.train(job, ["seed=1"])])
    assert result.runs[1].settings == {"seed": 1, "model.layers.0.lr_mult": 2, "data (content)": "variant 2"}
    assert not result.groups
    with pytest.raises(InputError, match="once"):
        cnnctl.compare([first, first.folder / "best.safetensors"])


def test_runs_with_other_validation_samples_are_named(job, cli):
    write_data(job.parent / "other.npz", seed=1)
    settings = ["seed=0", "data.size=[12,12]", "data.val=none", "data.split_seed=1", "data.val=other.npz"]
    runs = [cnnctl.train(job, ["train.epochs=1", each]).folder for each in settings]
    assert not cnnctl.compare(runs[:3]).warnings
    first, drawn = (
        {line for line in (run / "split.csv").read_text().splitlines() if line.endswith(",val")}
        for run in (runs[0], runs[3])
    )
    redrawn, replaced = cli("compare", *runs)[2].splitlines()
    assert f"{runs[3]} was validated on other samples than {runs[0]}," in redrawn
    assert redrawn.endswith(f"They share {len(first & drawn)} of its {len(drawn)}.")
    assert f"{runs[4]} has another data.val" in replaced


def test_the_zoo_is_listed_with_its_sizes(cli):
    (line,) = (line for line in cli("zoo")[1].splitlines() if line.startswith("resnet18 "))
    assert "11,689,512" in line and "224x224x3" in line


def test_a_checkpoint_without_a_readable_record_is_named(job):
    best = cnnctl.train(job).folder / "best.safetensors"
    best.write_bytes(best.read_bytes().replace(b"progress", b"pr0gress"))
    with pytest.raises(InputError, match=r"best\.safetensors is damaged"):
        cnnctl.compare(best.parent)
