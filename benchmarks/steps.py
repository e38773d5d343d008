"""Whole training steps, cnnctl beside PyTorch in each of its modes.

    python -m benchmarks.steps [NETWORK ...] [--eager] [--untuned] [--device cuda]

Both start from the same weights and must agree on one step before either is timed. Then they take turns,
and each figure is the median of the turns. cnnctl's step includes gathering and normalising its batch;
PyTorch is handed a finished one.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.rivals import MODES, Rival
from benchmarks.turns import race
from cnnctl.job.zoo import read_entry, zoo_entry
from cnnctl.training import timing
from cnnctl.training.synthetic import random_data, synthetic_trainer
from cnnctl.training.trainer import Trainer
from cnnctl.training.tuning import tune
from cnnctl.training.watcher import Watcher

# Batch sizes on a CPU and on a GPU.
STANDARD = {
    "lenet": (64, 64),
    "resnet20": (128, 128),
    "resnet9": (64, 512),
    "resnet18": (16, 256),
    "resnet50": (16, 256),
    "mobilenet_v2": (16, 256),
}
ODD = {"odd_wide": (36, 200), "odd_branching": (44, 200), "odd_bottleneck": (18, 200)}
SEGMENTING = {"unet": (2, 16)}  # these take a mask for each image
BATCHES = STANDARD | ODD | {"unet": (2, 32), "convnext_tiny": (8, 128)}
RATE = 0.01


def start(name, device, tuned):
    entry = (
        read_entry(Path(__file__).parent / "networks" / f"{name}.yaml") if name in ODD else zoo_entry(name)
    )
    batch = (BATCHES | SEGMENTING).get(name, (16, 64))[device != "cpu"]
    trainer = synthetic_trainer(
        random_data(entry.input, entry.classes, 4 * batch, masks=name in SEGMENTING),
        model={"layers": entry.layers},
        device=device,
        train={"batch_size": batch},
        optimizer={"type": "sgd", "lr": RATE, "momentum": 0.9, "weight_decay": 5e-4},
    )
    if tuned:
        trainer = Trainer(tune(trainer.blueprint, {}, Watcher()).blueprint)
        trainer.start()
    return trainer


def update_of(before, after):
    return np.concatenate([(np.asarray(after[name]) - array).ravel() for name, array in before.items()])


def contestants(trainer, modes, device, bfloat16):
    """Functions that time so many steps, once each has been seen to take the same first step."""
    job, data, before = trainer.blueprint.job, trainer.blueprint.data, trainer.weights()
    rows = data.train.rows[: job.train.batch_size]
    trainer.run(rows, [RATE])
    loss, update = trainer.loss_sum / len(rows), update_of(before, trainer.weights())
    timers = {"cnnctl": lambda count: timing.time_steps(trainer, count)}
    for mode in modes:
        rival = Rival(job, data, before, mode, device, bfloat16)
        batch = rival.normalised(data.train.x[rows]), torch.tensor(data.train.y[rows]).long().to(device)
        expected = rival.step(*batch).item()
        theirs = update_of(before, {name: x.cpu() for name, x in rival.model.state_dict().items()})
        # Rounding flips some ReLU and pooling kinks, so updates agree less closely than losses do.
        errors = abs(loss / expected - 1), np.linalg.norm(update - theirs) / np.linalg.norm(theirs)
        assert np.less(errors, (1e-2, 0.5) if bfloat16 else (1e-4, 2e-2)).all(), f"{mode} differs by {errors}"
        rival.set_rate(0.0)
        timers[mode] = lambda count, rival=rival, batch=batch: time_rival(rival, batch, count)
    return timers


def time_rival(rival, batch, count):
    started = time.perf_counter()
    losses = [rival.step(*batch) for _ in range(count)]
    losses[-1].item()  # waits for a GPU
    return (time.perf_counter() - started) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(BATCHES), help="these, or any of the zoo")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--bfloat16", action="store_true", help="for PyTorch on the CPU; always on a GPU")
    parser.add_argument("--untuned", action="store_true", help="take the algorithms as they come")
    options = parser.parse_args()
    modes = [mode for mode, (_, compiled) in MODES.items() if not (compiled and options.eager)]
    print(f"| Network | Batch | cnnctl, ms | {' | '.join(modes)} | Speed-up |\n{'|---' * (len(modes) + 4)}|")
    ratios = {}
    for name in options.networks:
        trainer = start(name, options.device, not options.untuned)
        bfloat16 = options.bfloat16 or options.device == "cuda"
        ours, *theirs = race(contestants(trainer, modes, options.device, bfloat16)).values()
        ratios[name] = min(theirs) / ours
        times = " | ".join(f"{ms:,.{1 if ms < 100 else 0}f}" for ms in (ours, *theirs))
        print(
            f"| {name} | {trainer.blueprint.job.train.batch_size} | {times} | {ratios[name]:.2f}x |",
            flush=True,
        )
    if set(STANDARD) <= set(ratios):
        print(f"\nGeometric mean of the six: {statistics.geometric_mean(ratios[n] for n in STANDARD):.2f}x")


if __name__ == "__main__":
    main()
