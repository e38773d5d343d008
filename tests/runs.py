"""One tiny job for the tests of whole runs, so that they share their kernels."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from cnnctl import Watcher
from cnnctl.cli import main
from cnnctl.training.storage.checkpoint import read_checkpoint

CLASSES = ["=1+1", "<b>", "[red]"]
STEPS = 7  # per epoch: 49 samples, so the last batch holds one
JOB = """\
device: cpu
data:
  train: tiny.npz
  val: 0.22
  augment: [{type: crop, padding: 1}, flip]
model:
  layers:
    - {type: conv, name: stem, channels: 8}
    - {type: batch_norm, name: norm}
    - relu
    - {type: dropout, rate: 0.1}
    - {type: dense, name: head, units: classes}
optimizer: {type: adamw, lr: 0.01}
schedule: {type: cosine, warmup: 0.5}
train: {epochs: 3, batch_size: 8, ema: 0.9}
"""


def write_data(path, seed=0, classes=CLASSES):
    """Noise with a bright stripe, whose height tells the class."""
    y = np.arange(64) % 3
    x = np.random.default_rng(seed).integers(0, 160, (64, 8, 8), np.uint8)
    x[np.arange(64), 1 + 5 * y // 2] += 90
    np.savez(path, x=x, y=y, classes=classes)
    return path


def write_job(folder):
    write_data(folder / "tiny.npz")
    (folder / "tiny.yaml").write_text(JOB)
    return folder / "tiny.yaml"


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_job(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return run


def start(*arguments):
    command = [sys.executable, "-m", "cnnctl", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


class Notes(Watcher):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += text + "\n"


class Stopper(Watcher):
    """Sends this process a signal once so many steps have been taken."""

    def __init__(self, steps, cause=signal.SIGTERM):
        self.steps, self.cause = steps, cause

    def stepped(self, status):
        if (status.epoch - 1) * status.batches + status.batch >= self.steps:
            signal.raise_signal(self.cause)


def outcome(folder):
    """All of a run that must not depend on its interruptions: every bit but the timings."""
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    metrics = [{key: value for key, value in line.items() if "second" not in key} for line in lines]
    tensors = (read_checkpoint(folder / f"{name}.safetensors").tensors for name in ("last", "best"))
    return metrics, [{name: array.tobytes() for name, array in each.items()} for each in tensors]


def files(folder):
    return {p.name: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.iterdir() if p.name != ".lock"}
