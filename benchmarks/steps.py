"""Whole training steps, cnnctl beside PyTorch in each of its modes.

    python -m benchmarks.steps [NETWORK ... | families] [--eager] [--untuned] [--device cuda] [--batch N]
    python -m benchmarks.steps --precision bfloat16 --modes "eager channels-last"

Both start from the same weights and must agree on one step before either is timed. Then they take turns,
and each figure is the median of the turns. cnnctl's step includes gathering and normalising its batch;
PyTorch is handed a finished one. It uses autocast where our maps are bfloat16. On an NVIDIA card it replays
its step as a CUDA graph.
"""

import argparse
import functools
import gc
import statistics
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import torch

from benchmarks.families import FAMILIES
from benchmarks.rivals import MODES, ON_A_CARD, Rival
from benchmarks.turns import race
from cnnctl.graph.dtypes import DType
from cnnctl.job.zoo import read_zoo_entry, zoo_entry
from cnnctl.training.step import timing
from cnnctl.training.tuning import choose_algorithms, tune
from cnnctl.training.watcher import Watcher
from tests.synthetic import build_step, random_data, start_trainer, synthetic_trainer

# Batch sizes on a CPU and on a GPU.
STANDARD = {
    "lenet": (64, 64),
    "resnet20": (128, 128),
    "resnet9": (64, 512),
    "resnet18": (16, 256),
    "resnet50": (16, 256),
    "mobilenet_v2": (16, 256),
}
ODD = {
    "odd_wide": (36, 200),
    "odd_branching": (44, 200),
    "odd_bottleneck": (18, 200),
    "odd_separable": (22, 200),
    "odd_factorised": (26, 200),
    "odd_plain": (38, 200),
}
WIDE = {"wide_dilated": (6, 64), "wide_signal": (24, 256), "wide_depthwise": (10, 128)}
SEGMENTING = {"unet"}  # These take a mask for each image.
BATCHES = STANDARD | ODD | WIDE | {"unet": (2, 16), "convnext_tiny": (8, 128)}
RATE = 0.01
# Relative errors in the parts of a FirstStep, by whether maps are bfloat16. In float32, ResNet-50's
# update is 2 to 4% from float64's in PyTorch's own modes.
SLACK = {False: np.array([1e-4, 1e-1, 2e-2, 1e-3]), True: np.array([1e-2, 1e-1, 5e-2, 2e-2])}


def settings_of(name, device, batch=None):
    """A network's data and job."""
    own = Path(__file__).parent / "networks" / f"{name}.yaml"
    entry = read_zoo_entry(own) if name in ODD | WIDE else zoo_entry(name)
    batch = batch or BATCHES.get(name, (16, 64))[device != "cpu"]
    return random_data(entry.input, entry.classes, 4 * batch, masks=name in SEGMENTING), {
        "model": {"layers": entry.layers},
        "device": device,
        "train": {"batch_size": batch},
        "optimizer": {"type": "sgd", "lr": RATE, "momentum": 0.9, "weight_decay": 5e-4},
        "tune": {} if device == "cpu" else {"budget": 10},
    }


def start(name, device, tuned, batch=None, precision="auto"):
    data, settings = settings_of(name, device, batch)
    trainer = synthetic_trainer(data, **settings, precision=precision)
    if tuned or trainer.executor.plans.backend.searches_when_untuned:
        step, planner = build_step(trainer.step.job, data, trainer.executor.plans.backend)
        if tuned:
            return start_trainer(step, tune(step, planner, {}, Watcher()).plans)
        return start_trainer(step, choose_algorithms(planner, {}, step.job.tune.budget, Watcher()))
    return trainer


class FirstStep:
    """The loss, each weight's update, the sizes of those updates, and the change in running statistics."""

    def __init__(self, loss, before, after):
        changes = {name: (np.asarray(after[name]) - array).ravel() for name, array in before.items()}
        running = [changes.pop(name) for name in before if ".running_" in name]
        sizes = np.array([np.linalg.norm(change) for change in changes.values()])
        self.parts = [np.array([loss]), np.concatenate([*changes.values()]), sizes]
        self.parts += [np.concatenate(running)] if running else []

    def errors(self, exact):
        return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(self.parts, exact.parts)])


def rival_step(trainer, weights, mode, device, bfloat16, graphed):
    """A function that takes a step in PyTorch, and what its first call did."""
    job, data = trainer.step.job, trainer.step.data
    rival, rows = Rival(job, data, weights, mode, device, bfloat16), data.train.rows[: job.train.batch_size]
    x, y = rival.normalised(data.train.x[rows]), torch.tensor(data.train.y[rows]).long().to(device)
    x = x.bfloat16() if bfloat16 else x
    step = rival.graphed(x, y) if graphed else functools.partial(rival.step, x, y)
    first = FirstStep(step().item(), weights, {name: t.cpu() for name, t in rival.model.state_dict().items()})
    rival.set_rate(0.0)  # a graph keeps its rate, which costs the same
    return step, first


def contestants(trainer, modes, device, bfloat16):
    """Functions that time so many steps, once each has been seen to take the same first step.

    Rounding flips ReLU and pooling kinks, in bfloat16 so many that a deep network's update is far from
    float32's. So ours may be as far from that as PyTorch's own is, twice over.
    """
    before, rows = (
        trainer.weights(),
        trainer.step.data.train.rows[: trainer.step.job.train.batch_size],
    )
    trainer.run(rows, [RATE])
    ours = FirstStep(trainer.loss_sum / len(rows), before, trainer.weights())
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        exact = rival_step(trainer, before, "eager", device, False, False)[1]
    timers, errors = {"cnnctl": functools.partial(timing.time_steps, trainer)}, ours.errors(exact)
    narrow = trainer.step.precision.storage is DType.bfloat16
    slack = SLACK[narrow][: len(errors)]
    for mode in modes:
        step, first = rival_step(trainer, before, mode, device, narrow or bfloat16, device == "cuda")
        theirs = first.errors(exact)
        assert theirs[0] < SLACK[narrow or bfloat16][0], f"{mode} is off by {theirs}"
        assert (errors < slack + 2 * theirs * narrow).all(), (
            f"cnnctl is off by {errors}, and {mode} by {theirs}"
        )
        timers[mode] = functools.partial(time_rival, step)
    return timers


def time_rival(step, count):
    started = time.perf_counter()
    losses = [step() for _ in range(count)]
    losses[-1].item()  # waits for a GPU
    return (time.perf_counter() - started) / count


def compare(name, modes, device, options):
    """Prints the network's row, and returns its speed-up."""
    trainer = start(name, options.device, not options.untuned, options.batch, options.precision)
    timers = contestants(trainer, modes, device, options.bfloat16)
    if options.compile_only:
        return None
    ours, *theirs = race(timers).values()
    times = " | ".join(f"{ms:,.{3 if ms < 10 else 1 if ms < 100 else 0}f}" for ms in (ours, *theirs))
    print(
        f"| {name} | {trainer.step.job.train.batch_size} | {times} | {min(theirs) / ours:.2f}x |",
        flush=True,
    )
    return min(theirs) / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "networks", nargs="*", default=list(BATCHES), help="these, any of the zoo, or `families`"
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "opencl"])
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--precision", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--bfloat16", action="store_true", help="for PyTorch, even where we use float32")
    parser.add_argument("--untuned", action="store_true", help="take the algorithms that `train` would")
    parser.add_argument("--batch", type=int, help="instead of each network's own")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="of PyTorch, instead of all")
    parser.add_argument(
        "--compile-only", action="store_true", help="fill both sides' caches, and time nothing"
    )
    options = parser.parse_args()
    networks = FAMILIES if options.networks == ["families"] else options.networks
    device = "cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu"
    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    modes = [m for m in (ON_A_CARD if device == "cuda" else MODES) if not (options.eager and MODES[m][1])]
    modes = options.modes or modes
    print(f"cnnctl on {options.device}, PyTorch {torch.__version__} on {card}\n")
    print(f"| Network | Batch | cnnctl, ms | {' | '.join(modes)} | Speed-up |\n{'|---' * (len(modes) + 4)}|")
    ratios = {}
    for name in networks:
        try:
            ratios[name] = compare(name, modes, device, options)
        except Exception:  # the other networks' figures are still wanted
            traceback.print_exc()
        gc.collect()
        torch.cuda.empty_cache()
    for group in (STANDARD, FAMILIES):
        six = [ratios.get(name) for name in group]
        if all(six):
            print(
                f"\nGeometric mean of the six: {statistics.geometric_mean(six):.2f}x. Least: {min(six):.2f}x"
            )
    sys.exit(len(ratios) < len(networks))


if __name__ == "__main__":
    main()
