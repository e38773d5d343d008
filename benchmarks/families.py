"""The commands that a user waits for, on one member of each of the zoo's families.

    python -m benchmarks.families [NETWORK ...]

Each network starts from random weights and an empty cache. It trains for one epoch on 40 photos at 64x64, so
the times are mostly those of compiling, loading and saving. A cell is "first / warm", in seconds.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.stopwatch import choose_names, print_table, run_command
from benchmarks.workloads import write_photos

FAMILIES = (
    "resnet50",
    "convnext_tiny",
    "efficientnet_b0",
    "mobilenetv3_large_100",
    "regnety_008",
    "densenet121",
)
JOB = {
    "data": {"train": "photos", "size": [64, 64]},
    "device": "cpu",
    "optimizer": "adamw",
    "train": {"epochs": 1, "batch_size": 12},
}
COMMANDS = {
    "train": "train job.yaml",
    "predict, one": "predict runs/job photos/0/0.jpg",
    "predict, 400": "predict runs/job others --csv answers.csv",
    "export, ONNX": "export runs/job --to model.onnx",
}


def time_network(network):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["CNNCTL_CACHE"] = str(folder / "cache")
        write_photos(folder / "photos", 40, classes=4)
        write_photos(folder / "others", 400)
        (folder / "job.yaml").write_text(json.dumps(JOB | {"model": {"zoo": network}}))
        return [
            " / ".join(f"{run_command(command, folder)[0]:.1f}" for _ in ("first", "warm"))
            for command in COMMANDS.values()
        ]


if __name__ == "__main__":
    [networks] = choose_names(sys.argv[1:], FAMILIES)
    print_table(["Network", *COMMANDS], ([f"`{network}`", *time_network(network)] for network in networks))
