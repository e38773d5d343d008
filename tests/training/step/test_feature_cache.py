import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import cnnctl
from cnnctl.backends.base import Backend
from cnnctl.backends.host import HostBackend
from cnnctl.training.signals import Interrupted
from cnnctl.training.storage.checkpoint import read_checkpoint
from tests.runs import Notes, Stopper, outcome
from tests.synthetic import random_data, synthetic_trainer

# The head reads two frozen layers, one of them through a view.
JOB = """\
device: cpu
data: {train: tiny.npz, val: 0.22}
model:
  layers:
    - {type: conv, name: stem, channels: 8}
    - {type: batch_norm, name: norm}
    - {type: relu, name: early}
    - {type: conv, name: middle, channels: 8}
    - {type: group_norm, name: late, groups: 2}
    - {type: conv, name: top, channels: 8, kernel: 1}
    - {type: add, from: [top, early]}
    - {type: dropout, rate: 0.1}
    - {type: dense, name: fc, units: classes}
  lr_mult: {'*': 0, top: 1, fc: 1}
optimizer: {type: adamw, lr: 0.01}
train: {epochs: 3, batch_size: 8, ema: 0.9}
"""
# A flip that never happens changes no image, but it rules out the cache.
UNCACHED = "data.augment=[{type: flip, probability: 0}]"
CONV = {"type": "conv", "channels": 4, "lr_mult": 0}
HEAD = {"type": "dense", "units": "classes"}


@pytest.fixture
def frozen(job):
    job.write_text(JOB)
    return job


class Batches(Notes):
    computed = 0

    def cached(self, done, total):
        self.computed += 1


def list_cached_layers(layers, **settings):
    data = random_data((6, 6, 3), 2, 8)
    step = synthetic_trainer(data, device="reference", model={"layers": layers}, **settings).step
    return list(step.feature_cache.outputs) if step.feature_cache else []


def test_the_results_are_those_without_the_cache(device, frozen):
    settings, watcher = [f"device={device}", "precision=float32"], Batches()
    cached = cnnctl.train(frozen, settings, watcher=watcher)
    plain = cnnctl.train(frozen, [*settings, UNCACHED])
    assert "frozen layers up to 'late' run once" in watcher.text and watcher.computed == 7
    for key in ("train_loss", "val_loss"):
        np.testing.assert_allclose(*([line[key] for line in run.history] for run in (cached, plain)), 1e-5)
    ours, theirs = (read_checkpoint(run.folder / "last.safetensors").tensors for run in (cached, plain))
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5, err_msg=name)


def test_the_time_left_does_not_repeat_the_frozen_layers(frozen, monkeypatch):
    class SlowCache(Batches):
        most_left = 0.0

        def stepped(self, status):
            self.most_left = max(self.most_left, status.seconds_left)

    watcher = SlowCache()  # On this clock, only a batch of the frozen layers takes any time to speak of.
    ticks = itertools.count()
    clock = SimpleNamespace(perf_counter=lambda: watcher.computed + next(ticks) * 1e-6)
    monkeypatch.setattr("cnnctl.training.loop.time", clock)
    cnnctl.train(frozen, watcher=watcher)
    assert watcher.computed == 7 and 0 < watcher.most_left < 1


def test_resuming_streaming_and_memory_levels_change_no_bit(frozen, tmp_path, monkeypatch):
    expected = outcome(cnnctl.train(frozen).folder)
    with pytest.raises(Interrupted):
        cnnctl.train(frozen, out=tmp_path / "stopped", watcher=Stopper(9))
    assert outcome(cnnctl.train(frozen, out=tmp_path / "stopped", resume=True).folder) == expected
    assert outcome(cnnctl.train(frozen, ["memory.level=3"]).folder) == expected
    for kind in (Backend, HostBackend):
        monkeypatch.setattr(kind, "count_room_for_data", lambda _: 0)
    assert outcome(cnnctl.train(frozen).folder) == expected


def test_the_step_runs_no_frozen_layer_and_new_weights_give_new_features():
    data, model = random_data((6, 6, 3), 2, 8), {"layers": [{**CONV, "name": "stem"}, "relu", HEAD]}
    trainer = synthetic_trainer(data, device="reference", model=model)
    assert "stem" not in {launch.layer for launch in trainer.executor.plans.step.launches}

    def compute_loss(weights):
        trainer.start(weights)
        trainer.run(np.arange(8), [0.0])
        return trainer.loss_sum

    first = trainer.weights()
    silent = {**first, **{name: 0 * first[name] for name in ("stem.weight", "stem.bias", "dense1.bias")}}
    before = compute_loss(first)
    assert compute_loss(silent) == pytest.approx(8 * np.log(2)) != before
    assert compute_loss(first) == before


@pytest.mark.parametrize(
    ("layers", "settings", "cached"),
    [
        ([CONV, "relu", {"type": "dropout", "rate": 0}, HEAD], {}, ["relu1"]),
        ([CONV, "dropout", CONV, HEAD], {}, ["conv1"]),
        ([CONV, "batch_norm", CONV, HEAD], {}, ["conv1"]),
        ([{**CONV, "lr_mult": {"weight": 0, "bias": 1}}, HEAD], {}, []),
        ([{"type": "conv", "channels": 4}, CONV, HEAD], {}, []),
        (["max_pool", {"type": "batch_norm", "lr_mult": 0}, HEAD], {}, []),
        ([CONV, HEAD], {"data": {"augment": ["flip"]}}, []),
    ],
)
def test_only_what_cannot_change_is_cached(layers, settings, cached):
    assert list_cached_layers(layers, **settings) == cached
