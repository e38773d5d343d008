"""A job's accuracy in bfloat16 beside float32.

    python -m benchmarks.precision JOB [key=value ...] [--seeds N]

Both precisions train with each seed, so they share the first weights, the order of the samples and the
augmentation. The scores are those of the last epoch. A difference below the spread over seeds is no evidence.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import cnnctl

PRECISIONS = ("float32", "bfloat16")


def train(job, overrides):
    """Return the last epoch's metrics."""
    with tempfile.TemporaryDirectory() as folder:
        return cnnctl.train(job, overrides, out=Path(folder, "run")).history[-1]


def summarize(values):
    return f"{statistics.mean(values):.4f} ({min(values):.4f} to {max(values):.4f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    runs = {}
    for precision in PRECISIONS:
        overrides = [*options.overrides, f"precision={precision}"]
        runs[precision] = [train(options.job, [*overrides, f"seed={seed}"]) for seed in range(options.seeds)]
    print(f"| Mean (least to most) | {' | '.join(PRECISIONS)} |\n|---|---|---|")
    for metric, value in runs["float32"][0].items():
        if metric.startswith(("train_", "val_")) and value is not None:
            cells = [summarize([run[metric] for run in runs[precision]]) for precision in PRECISIONS]
            print(f"| {metric} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
