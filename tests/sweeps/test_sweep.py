"""A trial must give the bits of a plain run, whatever it shares with others and however it is stopped."""

import json
import multiprocessing
import os
import re
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import cnnctl
from cnnctl.data.split import Side
from cnnctl.data.split.split_file import read_split_file
from cnnctl.job import load_job
from cnnctl.sweeps import loaded_steps, runner
from cnnctl.sweeps.study import Fold
from cnnctl.sweeps.tally import score_folds
from cnnctl.tasks.scoring import Scorer
from cnnctl.training.step.feature_cache import FeatureExtractor
from tests.runs import Notes, files, outcome, write_data

RATE = {"optimizer.lr": {"low": 1e-5, "high": 0.1, "log": True}}
SCALARS = RATE | {
    "optimizer.weight_decay": {"low": 0.001, "high": 0.3},
    "model.layers.3.rate": {"low": 0.05, "high": 0.5},
    "seed": [0, 1],
}


def sweep(job, space=None, others=None, out="out", watcher=None, **section):
    overrides = {"threads": 1, "train.monitor": "loss", "sweep": {"space": space or {}, **section}}
    return cnnctl.sweep(job, overrides | (others or {}), out=out, resume=True, watcher=watcher)


def train_alone(job, trial, others=None):
    """The best validation loss of a plain run with this trial's settings."""
    run = cnnctl.train(job, {"threads": 1, "train.monitor": "loss", **(others or {}), **trial.settings})
    return min(line["val_loss"] for line in run.history)


def results(found):
    return [(trial.settings, trial.state, trial.score, trial.fold_scores) for trial in found.trials]


@pytest.fixture
def count_calls(monkeypatch):
    def count(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
        return calls

    return count


class Signaller(cnnctl.Watcher):
    """Signals this process during the epoch with this number, counted over all trials."""

    def __init__(self, epoch, cause):
        self.left, self.cause = epoch, cause

    def stepped(self, status):
        self.left -= status.batch == status.batches
        if self.left == 0:
            os.kill(os.getpid(), self.cause)


def test_trials_share_one_step_and_the_winner_alone_is_tested(job, count_calls):
    compiled, tested = count_calls(loaded_steps, "LocalExecutor"), count_calls(Scorer, "score")
    found = sweep(job, SCALARS, {"data.test": write_data(Path("test.npz"), seed=1)}, trials=12)
    assert len(compiled) == 1 and len(tested) == 1 and found.run.test["count"] == 64
    assert found.trials[0].settings["optimizer.lr"] == 0.01  # The search starts from the job's own values.
    assert [path.name for path in found.folder.glob("trial-*")] == [f"trial-{found.best.number}"]

    complete = [trial for trial in found.trials if trial.state == "complete"]
    pruned = [trial for trial in found.trials if trial.state == "pruned"]
    assert found.best.score == min(trial.score for trial in complete)
    assert pruned and all(trial.epochs < 3 for trial in pruned)
    assert complete[-1].score == train_alone(job, complete[-1])
    assert outcome(cnnctl.train(found.best_job).folder) == outcome(found.folder / "best")

    assert next(iter(found.importances)) == "optimizer.lr"
    page = (found.folder / "report.html").read_text("utf-8")
    assert "Which settings mattered" in page and page.count("<title>trial ") == 12 * 5


def test_settings_that_change_the_step_or_the_data_can_vary(job):
    space = {"optimizer": ["sgd", {"type": "adamw", "lr": 0.01}], "data.split_seed": [0], "name": ["<b>"]}
    found = sweep(job, space | {"data.normalize": ["auto", "none"]}, prune=False)
    assert len(found.trials) == 4
    assert [trial.score for trial in found.trials] == [train_alone(job, trial) for trial in found.trials]
    assert "<td><b>" not in (found.folder / "report.html").read_text("utf-8")


def test_the_backbone_can_vary_and_brings_its_own_preprocessing(job):
    quick, backbones = {"device": "reference", "train.epochs": 1}, []
    for size in (8, 6):
        layers = [{"type": "conv", "channels": size}, {"type": "dense", "units": "classes"}]
        other = {"data.train": write_data(Path("other.npz"), seed=2), "data.size": size}
        weights = cnnctl.train(job, quick | other | {"model.layers": layers})
        backbones.append({"layers": layers, "weights": weights})
    found = sweep(job, {"model": backbones}, quick)
    assert [each.score for each in found.trials] == [train_alone(job, each, quick) for each in found.trials]
    size = found.best.settings["model"]["layers"][0]["channels"]
    assert len(found.trials) == 2 and cnnctl.load(found.run).preprocessing.size == (size, size)


def test_first_weights_are_compared_by_their_content(job):
    quick = {"device": "reference", "train.epochs": 1}
    other = quick | {"data.train": write_data(Path("other.npz"), seed=2)}
    first, second = (cnnctl.train(job, other | {"seed": seed}, out=f"{seed}/run").folder for seed in (0, 1))
    sweep(job, RATE, quick | {"model.weights": first}, trials=1)
    assert len(sweep(job, RATE, quick | {"model.weights": first.rename("moved")}, trials=2).trials) == 2
    with pytest.raises(cnnctl.InputError, match=r"model\.weights was"):
        sweep(job, RATE, quick | {"model.weights": second}, trials=3)


def test_frozen_features_are_computed_once_for_all_steps(job, count_calls):
    frozen = {"data.augment": [], "model.lr_mult": {"*": 0, "head": 1}, "train.ema": None}
    frozen["model.weights"] = cnnctl.train(job, {"data.train": write_data(Path("other.npz"), seed=2)})
    extracted = count_calls(FeatureExtractor, "_extract")
    found = sweep(job, {"optimizer.type": ["adamw", "sgd"], "seed": [0, 1]}, frozen, prune=False)
    assert sum(len(samples) for _, samples in extracted) == 64
    assert found.trials[-1].score == train_alone(job, found.trials[-1], frozen)


def test_samples_that_trained_any_trial_s_weights_validate_none(job):
    earlier = cnnctl.train(job, {"data.split_seed": 1})
    found = sweep(job, {"model.weights": [None, earlier]})
    held_out = {name for name, side in read_split_file(earlier.folder / "split.csv") if side is Side.val}
    for split in (found.folder / "split.csv", found.run.folder / "split.csv"):
        assert {name for name, side in read_split_file(split) if side is Side.val} <= held_out
    fresh = found.trials[0]
    assert fresh.score == train_alone(job, fresh, {"data.split": found.folder / "split.csv"})


def test_all_trials_leave_the_same_samples_out_of_given_validation_data(job):
    earlier = cnnctl.train(job, {"data.val": "none"})
    with np.load("tiny.npz") as data:
        x, y, classes = np.concatenate([data["x"][:5], 255 - data["x"][5:8]]), data["y"][:8], data["classes"]
    np.savez("mixed.npz", x=x, y=y, classes=classes)
    np.savez("new.npz", x=x[5:], y=y[5:], classes=classes)
    other = {"data.train": write_data(Path("other.npz"), seed=2)}
    fresh = sweep(job, {"model.weights": [None, earlier]}, other | {"data.val": "mixed.npz"}).trials[0]
    assert fresh.score == train_alone(job, fresh, other | {"data.val": "new.npz"})


def test_the_loss_breaks_a_tie(job):
    found = sweep(job, {"optimizer.lr": [0.01, 0.02]}, {"train.monitor": "accuracy", "train.epochs": 6})
    assert [trial.score for trial in found.trials] == [1, 1]
    assert found.best.number == 2 and found.best.loss < found.trials[0].loss


def test_a_trial_that_diverges_is_recorded_and_spoils_no_other(job, cli):
    space = "sweep.space.optimizer.lr=[1e30, 0.02]"
    status, out, _ = cli("sweep", job, space, "optimizer.lr=1e30")
    assert status == 2 and not out  # The override would have no effect.
    job.write_text(job.read_text().replace("lr: 0.01", "lr: 1e30"))
    status, out, _ = cli("sweep", job, space, "train.monitor=loss", "--json")
    first, second = json.loads(out)["trials"]
    assert status == 0 and (first["state"], first["score"]) == ("diverged", None)
    assert json.loads(out)["best"] == second
    assert second["score"] == min(line["val_loss"] for line in cnnctl.train("sweeps/tiny/best.yaml").history)
    status, _, error = cli("sweep", job, "sweep.space.optimizer.lr=[1e30, 1e31]")
    assert status == 1 and "no trial was completed" in error


def test_a_killed_sweep_goes_on_and_can_be_shared(job):
    arguments = {"trials": 5, "prune": False}
    whole = sweep(job, RATE, out="whole", **arguments)
    fatal = arguments | {"watcher": Signaller(5, signal.SIGKILL)}
    killed = multiprocessing.get_context("spawn").Process(target=sweep, args=(job, RATE), kwargs=fatal)
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    with Path("out/trials.journal").open("a") as journal:
        journal.write('{"op_code": 4, "unfini')

    inner, outer = Notes(), Notes()

    def join(status):
        """While trial 2 runs again, a second worker takes the others, and then stops waiting for it."""
        outer.stepped = lambda status: None
        with mock.patch("cnnctl.sweeps.study.time.sleep", side_effect=EOFError), pytest.raises(EOFError):
            sweep(job, RATE, watcher=inner, **arguments)

    outer.stepped = join
    assert results(sweep(job, RATE, watcher=outer, **arguments)) == results(whole)
    ran = [re.findall(r"^trial (\d)", each.text, re.MULTILINE) for each in (outer, inner)]
    assert ran == [["2"], ["3", "4", "5"]] and "Waiting for" in inner.text
    assert outcome(Path("out/best")) == outcome(Path("whole/best"))


def test_a_finished_sweep_can_grow_but_not_change(job, cli):
    first = sweep(job, RATE, trials=2)
    before = files(first.run.folder)
    assert results(sweep(job, RATE, trials=2)) == results(first) and files(first.run.folder) == before
    assert results(sweep(job, RATE, trials=3))[:2] == results(first)
    with pytest.raises(cnnctl.InputError, match=r"train\.epochs was 3 and is now 4"):
        sweep(job, RATE, {"train.epochs": 4}, trials=3)
    status, _, error = cli("sweep", job, "sweep.folds=2", "--out", "out")
    assert status == 2 and "Add --resume" in error
    write_data("tiny.npz", seed=5)
    with pytest.raises(cnnctl.InputError, match="the data's digest"):
        sweep(job, RATE, trials=3)


def test_a_new_winner_does_not_destroy_the_edited_job_of_the_old_one(job):
    job.write_text(job.read_text().replace("lr: 0.01", "lr: 1e-9"))
    space = {"optimizer.lr": [1e-9, 1e-4, 0.01]}
    edited = sweep(job, space, trials=1).best_job.read_text() + "# mine\n"
    Path("out/best.yaml").write_text(edited)
    assert load_job(sweep(job, space, trials=2).best_job).optimizer.lr > 1e-9
    assert Path("out/previous-best-1.yaml").read_text() == edited
    Path("out/best.yaml").write_text("# rewritten\n")
    sweep(job, space, trials=3)
    kept = [Path(f"out/previous-best-{number}.yaml").read_text() for number in (1, 2)]
    assert kept == [edited, "# rewritten\n"]


def test_cross_validation_keeps_its_finished_folds(job):
    whole, notes = sweep(job, folds=3, out="whole"), Notes()
    assert len({*whole.best.fold_scores}) == 3
    assert whole.best.score == pytest.approx(np.mean(whole.best.fold_scores))
    with pytest.raises(cnnctl.Interrupted):
        sweep(job, folds=3, watcher=Signaller(5, signal.SIGTERM))
    assert results(sweep(job, folds=3, watcher=notes)) == results(whole)
    assert "fold 1/3" not in notes.text and "fold 2/3" in notes.text
    assert outcome(cnnctl.train(whole.best_job).folder) == outcome(whole.run.folder)


def test_groups_share_a_fold_even_if_the_last_run_trains_on_all_samples(job, count_calls):
    sites = np.arange(64) // 4
    np.savez("sites.npz", **np.load("tiny.npz"), site=sites)
    settings = {"data.train": "sites.npz", "data.group": "site", "data.val": "none", "train.monitor": "auto"}
    loops = count_calls(runner, "TrainingLoop")
    found = sweep(job, others=settings | {"device": "reference", "train.epochs": 1}, folds=2)
    shared = [{*sites[data.train.rows]} & {*sites[data.val.rows]} for _, data, *_ in loops]
    assert shared == [set(), set()] and found.run.history[0]["val_loss"] is None


def test_folds_are_scored_at_one_epoch_that_the_job_would_keep(job):
    folds = [Fold([(0.9, 1), (0.8, 2), (0.55, 3)], 0), Fold([(0.2, 4), (0.6, 5)], 0)]
    assert score_folds(folds, load_job(job)) == [[0.8, 0.6], [2, 5]]
    assert score_folds(folds, load_job(job, ["train.monitor=loss"])) == [[0.9, 0.2], [1, 4]]
    assert score_folds(folds, load_job(job, ["data.val=none"])) == [[0.55, 0.6], [3, 5]]
