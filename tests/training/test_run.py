import errno
import itertools
import json
import os
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest

import cnnctl
from cnnctl import InputError, RunError, Watcher
from cnnctl.backends.reference import ReferenceBackend
from cnnctl.graph.dtypes import DType
from cnnctl.job.train import TrainSpec
from cnnctl.optim import Schedule
from cnnctl.training.progress import find_stop_reason, finish_epoch
from cnnctl.training.step.trainer import Trainer
from cnnctl.training.storage.checkpoint import Progress, read_checkpoint
from cnnctl.training.storage.folder import RunFolder, claim_folder
from cnnctl.training.storage.saver import Saver
from tests.runs import CLASSES, STEPS, Notes, files, outcome, write_data


def test_the_run_folder(job, monkeypatch):
    run = cnnctl.train(job)
    assert run.folder == Path("runs/tiny")
    assert {"job.yaml", "metrics.jsonl", "last.safetensors", "best.safetensors", "split.csv"} <= {
        *files(run.folder)
    }
    keys = {"epoch", "step", "lr", "train_loss", "val_loss", "val_accuracy", "seconds", "images_per_second"}
    assert all(keys <= line.keys() for line in run.history)
    assert [(line["epoch"], line["step"]) for line in run.history] == [(n, n * STEPS) for n in (1, 2, 3)]
    assert run.history[-1]["val_accuracy"] > 0.8
    assert (run.folder / "split.csv").read_text().count(",train") % 8 == 1  # a last batch of one
    assert ",=1+1" not in (run.folder / "split.csv").read_text()

    first = run.folder.resolve()
    monkeypatch.chdir(first.parent)
    assert outcome(cnnctl.train(first / "job.yaml").folder) == outcome(first)


def test_fewer_samples_than_a_batch_train_as_one_full_batch(job):
    large, full = (
        cnnctl.train(job, [f"train.batch_size={size}", "device=reference"]) for size in (500, "full")
    )
    assert [line["step"] for line in full.history] == [1, 2, 3]
    assert outcome(large.folder) == outcome(full.folder)


def test_runs_started_together_get_a_folder_each(job):
    def claimed(_):
        with claim_folder(None, "same", resume=False) as folder:
            return folder.path.name

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(claimed, range(8))) == {"same", *(f"same-{n}" for n in range(2, 9))}


def test_a_folder_in_use_is_refused(job):
    with (
        claim_folder(Path("busy"), "other", resume=False),
        pytest.raises(InputError, match="another process"),
    ):
        cnnctl.train(job, out="busy", resume=True)


def test_another_run_is_never_overwritten(job):
    before = files(cnnctl.train(job, out="taken").folder)
    with pytest.raises(InputError, match="holds a run"):
        cnnctl.train(job, out="taken")
    assert files(Path("taken")) == before


def test_the_users_own_job_file_is_never_overwritten(job):
    own = job.rename("job.yaml")
    with pytest.raises(InputError, match=r"would overwrite job\.yaml"):
        cnnctl.train(own, out=".", resume=True)


@pytest.mark.parametrize(
    ("name", "code"),
    [("metrics.jsonl", errno.ENOSPC), ("best.safetensors", errno.EROFS), ("last.safetensors", errno.ENOSPC)],
)
def test_a_failing_disk_leaves_the_last_checkpoint_intact(job, cli, monkeypatch, code, name):
    settings = ["schedule=constant", "train.monitor=loss"]
    last = cnnctl.train(job, [*settings, "train.epochs=1"], out="run").folder / "last.safetensors"
    before, real_open = last.read_bytes(), Path.open

    def failing_open(path, mode="r", *arguments, **keywords):
        if name in path.name and mode in ("wb", "ab"):
            with real_open(path, mode) as file:
                file.write(b"half")
            raise OSError(code, os.strerror(code))
        return real_open(path, mode, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing_open)
        status, _, error = cli("train", job, *settings, "--out", "run", "--resume")
    assert status == 1 and name in error and os.strerror(code) in error
    assert last.read_bytes() == before and not list(last.parent.glob("*.part"))
    resumed = cnnctl.train(job, settings, out="run", resume=True)
    assert outcome(resumed.folder) == outcome(cnnctl.train(job, settings).folder)


@pytest.mark.parametrize(("state_bytes", "waits"), [(1000, False), (10**9, True)])
def test_a_large_state_is_copied_only_once_the_last_copy_is_written(job, state_bytes, waits):
    folder = RunFolder(cnnctl.train(job, ["train.epochs=1"]).folder)
    checkpoint, has_room = read_checkpoint(folder.last), threading.Event()
    folder.last.unlink()

    def make_checkpoint_slowly():
        has_room.wait(0.1 if waits else 60)
        return checkpoint

    with Saver(folder) as saver:
        saver.save(make_checkpoint_slowly)
        saver.make_room(state_bytes)
        assert folder.last.exists() == waits
        has_room.set()


def test_a_folder_that_cannot_be_made_is_a_failed_run(job, cli):
    status, _, error = cli("train", job, "--out", job / "run")
    assert status == 1 and "cannot write" in error


def test_divergence_names_its_step_and_replaces_no_checkpoint(job, monkeypatch):
    monkeypatch.setattr(Schedule, "registry", dict(Schedule.registry))

    class Exploding(Schedule):
        type: Literal["exploding"] = "exploding"

        def decay(self, step, steps_per_epoch, total_steps):
            return np.where(step < STEPS + 2, 1, 3e40)

    job.write_text(job.read_text().replace("{type: cosine, warmup: 0.5}", "exploding"))
    with pytest.raises(RunError, match=rf"NaN or infinite at step {STEPS + 4}, with learning rate 3e\+38"):
        cnnctl.train(job, out="run")
    assert read_checkpoint(Path("run/last.safetensors")).record.progress.step == STEPS
    # Saving after every step meets the ruined weights before any loss does.
    with pytest.raises(RunError, match="NaN or infinite"):
        cnnctl.train(job, ["train.checkpoint_every=1e-9"], out="run", resume=True)
    assert all(np.isfinite(a).all() for a in read_checkpoint(Path("run/last.safetensors")).tensors.values())


def test_a_job_too_large_is_refused_with_a_setting_that_fits(job):
    full = ["train.batch_size=500", "device=reference"]
    needed = cnnctl.check(job, full).memory["3"]  # A job that does not fit at level 2 is planned at level 3.
    limited = [*full, f"memory.limit={needed * 3 // 4}"]
    with pytest.raises(InputError, match=r"needs [\d.]+ .iB .* allows [\d.]+ .iB") as refusal:
        cnnctl.train(job, limited)
    shown = re.search(r"needs (\S+ .iB)", str(refusal.value))[1]
    assert needed <= cnnctl.check(job, [*full, f"memory.limit={shown}"]).job.memory.limit < 1.01 * needed
    assert not Path("runs").exists()
    assert cnnctl.train(job, [*limited, re.search(r"train\.micro_batch=\d+", str(refusal.value))[0]]).history


def test_free_memory_bounds_training_but_only_warns_in_check(job, monkeypatch):
    monkeypatch.setattr("cnnctl.backends.host.HostBackend.free_bytes", lambda _: 1000)
    with pytest.raises(InputError, match=r"1000 bytes are free\. Even one sample"):
        cnnctl.train(job)
    cnnctl.check(job, watcher=(notes := Notes()))
    assert "1000 bytes are free" in notes.text


@pytest.mark.parametrize(
    ("monitor", "values", "best", "epochs"),
    [
        ("auto", [0.5, 0.7, 0.7, 0.6, 0.9], 3, 4),  # a tie goes to the later epoch, but is no improvement
        ("accuracy", [0.5, 0.4, 0.6, 0.7, 0.1], 4, 5),
        ("loss", [0.9, 0.5, 0.6, 0.7, 0.1], 2, 4),
    ],
)
def test_the_best_epoch_and_early_stopping(monitor, values, best, epochs):
    train, progress = TrainSpec(epochs=5, patience=2, monitor=monitor), Progress()
    while not find_stop_reason(progress, train):
        progress = finish_epoch(progress, values[progress.epoch] * (-1 if monitor == "loss" else 1))
    assert (progress.best_epoch, progress.epoch) == (best, epochs)


def test_a_time_limit_ends_the_run_with_a_validated_model(job):
    run = cnnctl.train(job, ["train.time_limit=1e-6"], out="run")
    assert "time limit" in run.ending and [line["step"] for line in run.history] == [1]
    assert cnnctl.load(run).evaluate().scores.metrics["loss"] == pytest.approx(run.history[0]["val_loss"])
    assert len(cnnctl.train(job, ["train.time_limit=2h"], out="run", resume=True).history) == 3


def test_without_validation_the_last_epoch_is_the_best(job):
    run = cnnctl.train(job, ["data.val=none"])
    assert run.best_epoch == 3 and run.history[-1]["val_loss"] is None
    with pytest.raises(InputError, match="patience needs validation"):
        cnnctl.train(job, ["data.val=none", "train.patience=2"])


def test_test_data_is_scored_with_the_best_weights(job):
    other = write_data(job.parent / "other.npz", seed=1)
    mislabelled = write_data(job.parent / "wrong.npz", seed=2, classes=CLASSES[::-1])
    run = cnnctl.train(job, [f"data.test={other}", f"data.val={mislabelled}", "train.monitor=loss"])
    assert run.best_epoch == 1
    assert run.test == json.loads((run.folder / "test.json").read_text())
    assert run.test["loss"] == pytest.approx(cnnctl.load(run).evaluate(other).scores.metrics["loss"])


def test_in_16_bits_validation_changes_nothing_and_the_state_stays_float32(job, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "precisions", (DType.float16,))
    run = cnnctl.train(job, ["device=reference", "data.val=none"])
    other = write_data(job.parent / "other.npz", seed=1)
    validated = cnnctl.train(job, ["device=reference", f"data.val={other}"])
    last = read_checkpoint(validated.folder / "last.safetensors")
    assert "float16" in last.record.platform
    assert {array.dtype.name for array in last.tensors.values()} == {"float32"}
    assert outcome(run.folder)[1][0] == outcome(validated.folder)[1][0]


def test_memory_is_flat_over_ten_thousand_steps(job):
    held = []

    class Meter(Watcher):
        def epoch_ended(self, metrics, best):
            held.append(tracemalloc.get_traced_memory()[0])
            if not tracemalloc.is_tracing():
                tracemalloc.start()

    try:
        run = cnnctl.train(job, ["train.batch_size=1", "train.epochs=205"], watcher=Meter())
    finally:
        tracemalloc.stop()
    assert run.history[-1]["step"] > 10_000
    # Up to three snapshots wait for the disk, and each unwritten epoch has a line.
    assert max(held) < 500_000


def test_the_time_left_does_not_repeat_the_compiling_of_the_first_validation(job, monkeypatch):
    ticks, validations, predict, left = itertools.count(), [], Trainer.predict, []
    clock = SimpleNamespace(perf_counter=lambda: 100 * bool(validations) + next(ticks) * 1e-6)
    monkeypatch.setattr("cnnctl.training.loop.time", clock)
    monkeypatch.setattr(Trainer, "predict", lambda *given: validations.append(given) or predict(*given))
    watcher = Notes()
    watcher.stepped = lambda status: left.append(status.seconds_left)
    assert cnnctl.train(job, watcher=watcher).history[0]["seconds"] > 100 and 0 < max(left) < 1
