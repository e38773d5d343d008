import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnctl
from cnnctl.backends.base import Algorithm
from cnnctl.backends.reference import ReferenceBackend
from cnnctl.compiler.choices import Choice
from cnnctl.graph.fusion import Fusion
from cnnctl.training.storage.checkpoint import read_checkpoint
from tests.runs import JOB, Notes, Stopper, outcome

KEYS = {
    "layer",
    "pass",
    "algo",
    "status",
    "time_ms",
    "memory",
    "determinism",
    "math_type",
    "chosen",
    "fusion",
}


@pytest.fixture(autouse=True)
def winners(tmp_path, monkeypatch):
    """Kept apart, or they would change the other tests' algorithms."""
    (folder := tmp_path / "winners").mkdir()
    monkeypatch.setattr("cnnctl.compiler.autotune.cache.get_cache_folder", lambda _: folder)
    return folder


def recorded(run):
    layers = json.loads(Path(run, "algorithms.json").read_text())["layers"]
    assert layers == read_checkpoint(Path(run, "last.safetensors")).record.algorithms["layers"]
    return {(layer, kind): (a["name"], a["knobs"]) for layer in layers for kind, a in layers[layer].items()}


def pinned(job, algorithm):
    job.write_text(JOB.replace("name: stem,", f"name: stem, algorithm: {algorithm},"))
    return job


def test_train_uses_what_tune_chose(job, cli):
    status, out, err = cli("tune", job, "tune.budget=1e-3", "--json")
    rows = json.loads(out)
    assert status == 0 and "before tuning" in err and all(set(row) >= KEYS for row in rows)
    for _, group in itertools.groupby(rows, lambda row: (row["layer"], row["pass"])):
        group = list(group)
        times = [row["time_ms"] for row in group if row["status"] == "success"]
        assert [row["time_ms"] for row in group[: len(times)]] == sorted(times)
        assert [row["status"] for row in group if row["chosen"]] == ["success"]
    chosen = {(row["layer"], row["pass"]): (row["algo"], row["knobs"]) for row in rows if row["chosen"]}
    assert len(chosen) == 5 and recorded(cnnctl.train(job, ["train.epochs=1"])) == chosen


def test_tune_leads_with_a_row_for_each_pass_and_ends_with_the_step(job, cli):
    status, out, _ = cli("tune", job, "device=reference")
    lines = out.splitlines()
    assert status == 0 and lines[-1].startswith("One step") and "stem: forward" not in out
    passes = [line.split()[1] for line in lines if line.startswith("stem")]
    assert passes == ["forward", "backward_filter"]
    assert "stem: forward" in cli("tune", job, "device=reference", "--all")[1]


def test_a_resumed_run_keeps_its_algorithms_without_the_cache(job, winners):
    planner = cnnctl.check(job).planner
    problem = planner.problems[0]
    other = Choice(planner.selector.list_candidates(problem)[1].algorithm, Fusion.NONE)
    planner.selector.cache.save_winner(problem, other)
    whole = cnnctl.train(job, out="whole")
    with pytest.raises(cnnctl.Interrupted):
        cnnctl.train(job, out="broken", watcher=Stopper(1))
    next(winners.iterdir()).unlink()
    broken = cnnctl.train(job, ["threads=1", "memory=3"], out="broken", resume=True)
    assert recorded(broken)[problem.sites[0]] == (other.algorithm.name, dict(other.algorithm.knobs))
    assert outcome(broken.folder) == outcome(whole.folder)
    assert (
        json.loads((broken.folder / "algorithms.json").read_text())["layers"]["stem"]["forward"]["fusion"]
        == []
    )


def test_a_device_with_poor_rules_searches_once(job, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "searches_when_untuned", True)
    monkeypatch.setattr(
        ReferenceBackend, "list_algorithms", lambda *_: [Algorithm("direct"), Algorithm("other")]
    )
    for command, searches in [(cnnctl.check, False), (cnnctl.train, True), (cnnctl.train, False)]:
        command(job, ["device=reference", "train.epochs=1"], watcher=(notes := Notes()))
        assert ("Timing" in notes.text) == searches


def test_a_pin_holds_for_its_passes(job):
    choices = cnnctl.check(pinned(job, "winograd_2x2")).planner.default_choices
    assert {c.algorithm.name for (layer, _), c in choices.items() if layer == "stem"} == {"winograd_2x2"}
    choices = cnnctl.check(pinned(job, "{backward_filter: winograd_2x2}")).planner.default_choices
    assert (
        choices["stem", "forward"].algorithm.name
        != choices["stem", "backward_filter"].algorithm.name
        == "winograd_2x2"
    )


@pytest.mark.parametrize(
    ("algorithm", "setting", "message"),
    [
        ("depthwise", "seed=0", "line 8: the forward pass of stem cannot"),
        ("{backward_data: direct}", "seed=0", "stem runs no backward_data pass"),
        ("null", "tune.workspace=0", "Raise tune.workspace"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(job, cli, algorithm, setting, message):
    status, _, err = cli("check", pinned(job, algorithm), setting)
    assert status == 2 and message in err


def test_inspect_shows_every_layer(job, cli):
    run = cnnctl.train(job, ["device=reference", "train.epochs=1"])
    Image.fromarray(np.load("tiny.npz")["x"][0]).save("one.png")
    status, out, _ = cli("inspect", run.folder, "one.png", "--json")
    rows, pictures = json.loads(out), sorted(Path("inspect/one").glob("*.png"))
    assert status == 0 and rows == json.loads(Path("inspect/one/statistics.json").read_text())
    assert [row["type"] for row in rows] == ["conv", "batch_norm", "relu", "dropout", "dense"]
    assert rows[1]["min"] < rows[2]["min"] == 0 and rows[1]["max"] == rows[2]["max"]
    assert len(pictures) == 5 and np.asarray(Image.open(pictures[0])).std() > 10

    model = cnnctl.load(run)
    scores = np.exp(model.inspect("one.png", ["head"])[0].values)
    assert scores.max() / scores.sum() == pytest.approx(model.predict("one.png")[0].probabilities[0])
    assert "did you mean 'stem'" in cli("inspect", run.folder, "one.png", "--layer", "stme")[2]
    assert cli("inspect", run.folder, "one.png", "--out", run.folder)[0] == 2


def test_prediction_keeps_to_a_memory_limit(job):
    run = cnnctl.train(job, ["device=reference", "train.epochs=1"])
    limited = cnnctl.load(run, ["memory.limit=24000"])
    assert limited.evaluate().scores.metrics == pytest.approx(cnnctl.load(run).evaluate().scores.metrics)
    with pytest.raises(cnnctl.InputError, match="one sample at a time"):
        cnnctl.load(run, ["memory.limit=1000"]).evaluate()
