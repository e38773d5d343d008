"""SIGKILL at random moments. For a longer trial: python -m tests.training.test_kills 50"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import cnnctl
from tests.runs import outcome, start, write_job


def kill_and_resume(folder, kills, seed=0):
    """Returns how many kills met a running process."""
    job, rng = write_job(folder), np.random.default_rng(seed)
    settings = [f"train.epochs={10 * kills}", "train.checkpoint_every=0.0001"]
    unbroken = cnnctl.train(job, settings, out=folder / "unbroken")
    epoch_seconds = np.median([line["seconds"] for line in unbroken.history])
    landed = 0
    for _ in range(kills):
        with start("train", job, *settings, "--out", folder / "broken", "--resume") as process:
            # Keyed to the run's progress, so that the kills land in training and saving at any speed.
            moments = (line for line in process.stdout if line.startswith(("Writing", "epoch")))
            for _ in range(rng.integers(1, 8)):
                next(moments, None)
            time.sleep(rng.uniform(0, 2 * epoch_seconds))
            process.kill()
            assert process.wait() <= 0, process.stdout.read()
            landed += process.returncode < 0
    cnnctl.train(job, settings, out=folder / "broken", resume=True)
    assert outcome(folder / "broken") == outcome(folder / "unbroken")
    return landed


def test_killed_runs_resume_to_the_same_bits(tmp_path):
    assert kill_and_resume(tmp_path, 4) > 0


if __name__ == "__main__":
    # A run may finish before all of its kills, so as many runs are made as it takes.
    wanted, landed, runs = int(sys.argv[1]), 0, 0
    while landed < wanted:
        with tempfile.TemporaryDirectory() as scratch:
            landed, runs = landed + kill_and_resume(Path(scratch), 25, runs), runs + 1
    print(f"The same bits after {landed} kills in {runs} runs.")
