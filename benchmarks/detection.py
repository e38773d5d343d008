"""A detector's training step, cnnctl beside the same network and loss in PyTorch.

    python -m benchmarks.detection JOB [key=value ...] [--compiled] [--compile-only]

Both start from the same weights, and must agree on the loss of the first batch before either is timed. Then
they take turns. cnnctl's step includes gathering, augmenting and normalising its batch, and the average of
the weights. PyTorch is handed a finished batch, and has the threads that the job has.
"""

import argparse
import functools
from pathlib import Path

import torch

from benchmarks.rivals import Rival
from benchmarks.steps import time_rival
from benchmarks.turns import race
from cnnctl import Watcher
from cnnctl.job import load_job
from cnnctl.training.preparation import prepare
from cnnctl.training.step.executor import LocalExecutor
from cnnctl.training.step.timing import time_steps
from cnnctl.training.step.trainer import Trainer
from tests.peer_detection import Detect, compute_detection_loss


def start(job):
    step, planner, weights = prepare(job, Watcher())
    trainer = Trainer(step, LocalExecutor(step, planner.plan()))
    trainer.start(weights)
    return trainer


def make_rival_step(trainer, rows, is_compiled):
    """The assignment has shapes that depend on the data, so only the network goes through torch.compile."""
    job, data = trainer.step.job, trainer.step.data
    rival = Rival(job, data, trainer.weights(), "eager channels-last")
    (detect,) = (module for module in rival.model.modules() if isinstance(module, Detect))
    model = torch.compile(rival.model, dynamic=False) if is_compiled else rival.model
    rival.loss = lambda x, y: compute_detection_loss(job.loss, model(x), y, detect.grid)
    rival.set_rate(0.0)
    target = torch.tensor(data.signature.task.encode_targets(data.train.y[rows]), dtype=torch.float32)
    return functools.partial(rival.step, rival.normalised(data.train.x[rows]), target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--compiled", action="store_true", help="add torch.compile, which takes minutes")
    parser.add_argument("--compile-only", action="store_true", help="fill the caches, and time nothing")
    options = parser.parse_args()
    job = load_job(options.job, ["device=cpu", *options.overrides])
    if job.threads != "auto":
        torch.set_num_threads(job.threads)

    plain = start(load_job(options.job, ["device=cpu", *options.overrides, "data.augment=[]"]))
    rows = plain.step.data.train.rows[: job.train.batch_size]
    steps = {"eager channels-last": make_rival_step(plain, rows, is_compiled=False)}
    if options.compiled:
        steps["compiled channels-last"] = make_rival_step(plain, rows, is_compiled=True)
    plain.run(rows, [0.0])
    ours = plain.loss_sum / len(rows)
    for mode, step in steps.items():
        theirs = step().item()
        assert abs(theirs / ours - 1) < 1e-3, f"the first loss is {ours} in cnnctl and {theirs} in {mode}"

    timers = {"cnnctl": functools.partial(time_steps, start(job))}
    timers |= {mode: functools.partial(time_rival, step) for mode, step in steps.items()}
    if not options.compile_only:
        times = race(timers)
        for name, ms in times.items():
            print(f"{name}: {ms:,.1f} ms, {ms / times['cnnctl']:.2f} times cnnctl's")


if __name__ == "__main__":
    main()
