"""The sweep of jobs/sweep.yaml, beside the same trials with Optuna and PyTorch.

    python -m benchmarks.sweeps [--modes eager,compiled] [key=value ...]

Each is a fresh process, timed from start to exit, with caches that an untimed first process has warmed.
PyTorch runs the settings that cnnctl chose, each for as many epochs as cnnctl did. It builds or compiles one
channels-last model for all trials, keeps the normalised data in memory, and writes no checkpoint or report.
"""

import argparse
import atexit
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

JOB = "jobs/sweep.yaml"
DROPOUT = "model.layers.14.rate"


def sweep_with_timers(arguments):
    """Run the command. Then print the steps that it loaded, and its seconds in steps and in validation."""
    from cnnctl.cli import main
    from cnnctl.training.loop import TrainingLoop
    from cnnctl.training.step.executor import LocalExecutor
    from cnnctl.training.step.trainer import Trainer

    seconds, calls = Counter(), Counter()

    def add_timer(owner, name, label):
        function = getattr(owner, name)

        def call(*arguments, **options):
            started = time.perf_counter()
            result = function(*arguments, **options)
            seconds[label] += time.perf_counter() - started
            calls[label] += 1
            return result

        setattr(owner, name, call)

    add_timer(LocalExecutor, "__init__", "compiling")
    add_timer(Trainer, "run", "steps")  # On the CPU, it returns when the steps have finished.
    add_timer(TrainingLoop, "_score", "validation")
    atexit.register(lambda: print(json.dumps({"compiled": calls["compiling"], **seconds}), file=sys.stderr))
    main(["sweep", JOB, *arguments, "--json"])


def sweep_in_pytorch(mode, trials, overrides):
    import optuna
    import torch

    from benchmarks.rivals import Rival
    from cnnctl.data import load_data
    from cnnctl.job import load_job
    from cnnctl.training.progress import compute_learning_rates, shuffle_epochs
    from tests import peer

    rate = torch.zeros(())  # As a tensor, it does not make torch.compile compile again for each trial.

    class Dropout(torch.nn.Module):
        def forward(self, x):
            return x * (torch.rand_like(x) >= rate) / (1 - rate) if self.training else x

    peer.MODULES["dropout"] = lambda *_: Dropout()
    base = load_job(JOB, overrides)
    if isinstance(base.threads, int):
        torch.set_num_threads(base.threads)
    data, size = load_data(base.data), base.train.batch_size
    start = peer.Peer(base.model.resolved_layers, data.train.x.shape[1:], len(data.classes)).state_dict()
    rival = Rival(base, data, {name: x.numpy() for name, x in start.items()}, f"{mode} channels-last")
    x, y = rival.normalised(data.train.x), torch.tensor(data.train.y).long()
    val_x, val_y = rival.normalised(data.val.x[data.val.rows]), torch.tensor(data.val.y[data.val.rows]).long()

    def train_epoch(job, epoch):
        batches = torch.tensor(shuffle_epochs(job, data, epoch, 1).ravel()).long().split(size)
        rates = compute_learning_rates(job, len(batches), epoch * len(batches), len(batches))
        rival.model.train()
        for rows, lr in zip(batches, rates.tolist()):
            images = x[rows]
            images = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, images.flip(3), images)
            rival.set_rate(lr)
            rival.step(images.contiguous(memory_format=rival.layout), y[rows])

    @torch.no_grad()
    def measure_mean_recall():
        rival.model.eval()
        answers = torch.cat([rival.model(batch).argmax(1) for batch in val_x.split(size)])
        return (val_y.bincount((answers == val_y).double()) / val_y.bincount()).mean().item()

    def run_trial(trial):
        settings = {key: trial.suggest_float(key, **dict(each)) for key, each in base.sweep.space.items()}
        job = load_job(JOB, [*overrides, *(f"{key}={value}" for key, value in settings.items())])
        rival.model.load_state_dict(rival.start)
        rival.optimizer = peer.peer_optimizer(job.optimizer, rival.model, fused=True)
        rate.fill_(settings[DROPOUT])
        scores = []
        for epoch in range(trials[trial.number]["epochs"]):
            train_epoch(job, epoch)
            scores.append(measure_mean_recall())
            trial.report(scores[-1], epoch)
        return max(scores, default=0)

    study = optuna.create_study(direction="maximize")
    for trial in trials:
        study.enqueue_trial(trial["settings"])
    study.optimize(run_trial, n_trials=len(trials))
    print(study.best_value)


def time_process(*arguments):
    command, started = [sys.executable, "-m", "benchmarks.sweeps", *arguments], time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, done


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--modes", default="eager,compiled")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours = ["cnnctl", *options.overrides]
        time_process(*ours, "sweep.trials=1", "--out", Path(folder, "warm"))
        seconds, done = time_process(*ours, "--out", Path(folder, "timed"))
    result, inside = json.loads(done.stdout), json.loads(done.stderr.splitlines()[-1])
    trials, outside = result["trials"], seconds - inside["steps"] - inside["validation"]
    states = ", ".join(f"{count} {state}" for state, count in Counter(t["state"] for t in trials).items())
    print(f"Trials: {states}, with {sum(trial['epochs'] for trial in trials)} epochs in all.")
    print(f"Steps compiled: {inside['compiled']}.")
    print(f"Outside steps and validation: {outside:.2f} s, or {outside / seconds:.1%}.\n")
    print("| Sweep | Seconds | Relative | Best mean recall |\n|---|---|---|---|")
    print(f"| cnnctl | {seconds:.1f} | 1.00 | {result['best']['score']:.2%} |", flush=True)
    for mode in filter(None, options.modes.split(",")):
        time_process("pytorch", mode, json.dumps([trials[0] | {"epochs": 1}]), *options.overrides)
        theirs, done = time_process("pytorch", mode, json.dumps(trials), *options.overrides)
        row = f"{theirs:.1f} | {theirs / seconds:.2f} | {float(done.stdout):.2%}"
        print(f"| Optuna and PyTorch, {mode} | {row} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["cnnctl"]:
        sweep_with_timers(sys.argv[2:])
    elif sys.argv[1:2] == ["pytorch"]:
        sweep_in_pytorch(sys.argv[2], json.loads(sys.argv[3]), sys.argv[4:])
    else:
        main()
