"""Full-batch RPROP on a tiny table beside PyTorch, and loading a large one.

python -m benchmarks.tables
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from cnnctl.data import DataSpec, load_data

JOB = Path(__file__).parents[1] / "jobs" / "iris.yaml"
FEW, MANY = 1_000, 61_000


def processor_seconds():
    """Of all threads, here and in finished commands: unlike the clock, it leaves out other programs."""
    return sum(os.times()[:4])


def command_seconds(folder, epochs, val):
    settings = [
        f"train.epochs={epochs}",
        f"data.val={val}",
        "train.monitor=auto",
        "--out",
        tempfile.mkdtemp(dir=folder),
    ]
    started = processor_seconds()
    subprocess.run([sys.executable, "-m", "cnnctl", "train", JOB, *settings], check=True, capture_output=True)
    return processor_seconds() - started


def pytorch_seconds(count=2_000):
    """Of an iteration alone, with no validation, logging or checkpoint."""
    torch.set_num_threads(1)  # the fastest at this size
    x, y = torch.randn(150, 4), torch.arange(150) % 3
    net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
    optimizer, started = torch.optim.Rprop(net.parameters()), processor_seconds()
    for _ in range(count):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    return (processor_seconds() - started) / count


def loading_seconds(path, rows=10**6):
    values = np.random.default_rng(0).normal(size=(rows, 8))
    table, header = np.column_stack([values, values[:, 0] > 0]), "a,b,c,d,e,f,g,h,label"
    np.savetxt(path, table, "%.5g", ",", header=header, comments="")
    started = processor_seconds()
    load_data(DataSpec(train=path))
    return processor_seconds() - started


def main(folder):
    theirs = min(pytorch_seconds() for _ in range(2))
    print(f"PyTorch: {1e6 * theirs:.0f} us an iteration", flush=True)
    for val in ("none", 0.2):
        few = min(command_seconds(folder, FEW, val) for _ in range(2))
        ours = (command_seconds(folder, MANY, val) - few) / (MANY - FEW)
        print(
            f"val={val}: {1e6 * ours:.1f} us an epoch, {theirs / ours:.1f}x; {few:.1f} s for {FEW}",
            flush=True,
        )
    print(f"A million rows of 9 columns: {loading_seconds(Path(folder, 'large.csv')):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
