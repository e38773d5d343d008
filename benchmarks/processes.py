"""What a whole process costs: its start, a real epoch beside `bench`, and sharing the cores.

    python -m benchmarks.processes [startup] [latency] [epochs] [sharing]

Each part starts with an empty cache. `latency` downloads timm's ResNet-18 once.
"""

import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.stopwatch import choose_names, run_command, run_python
from benchmarks.workloads import write_photos

RESNET = """
data: {train: photos, size: [32, 32], augment: [{type: crop, padding: 4}, flip]}
model: {zoo: resnet20}
device: cpu
train: {epochs: 2}
"""
FINE_TUNING = """
data: {train: photos, size: [224, 224]}
model: {weights: hf:timm/resnet18.a1_in1k}
optimizer: adamw
device: cpu
train: {batch_size: 12}
"""
FIRST_STEP = """
import os, sys, cnnctl, cnnctl.cli.commands
class Leaver(cnnctl.Watcher):
    def stepped(self, status):
        print(16 / status.images_per_second, flush=True)
        os._exit(0)
cnnctl.train("job.yaml", out=sys.argv[1], watcher=Leaver())
"""


def epochs(folder):
    """A process's speed varies with where its memory lies, so each runs several times, in turns."""
    write_photos(folder / "photos", 10_000)
    (folder / "job.yaml").write_text(RESNET)
    benches, reals = [], []
    for turn in range(5):
        benches.append(json.loads(run_command("bench job.yaml --json", folder)[1])["images_per_second"])
        run_command(f"train job.yaml train.epochs=1 --out {turn}", folder)
        reals.append(json.loads((folder / str(turn) / "metrics.jsonl").read_text())["images_per_second"])
    real, bench = statistics.median(reals), statistics.median(benches)
    print(f"A real epoch: {real:,.0f} images/s. bench: {bench:,.0f}. Ratio {real / bench:.3f}.")


def write_job(folder, network, side, batch):
    pixels = np.random.default_rng(0).integers(0, 256, (batch, side, side, 3), np.uint8)
    np.savez(folder / "data.npz", x=pixels, y=np.arange(batch) % 8)
    settings = {"data": {"train": "data.npz", "val": "none"}, "model": {"zoo": network}, "device": "cpu"}
    (folder / "job.yaml").write_text(json.dumps(settings | {"train": {"batch_size": batch, "epochs": 1}}))


def startup(folder):
    write_job(folder, "resnet18", 224, 16)
    for cache in ("cold", "warm"):
        seconds, step = run_python(["-c", FIRST_STEP, cache], folder)
        print(f"ResNet-18, {cache} cache: {seconds:.2f} s to the end of a first step of {float(step):.2f} s")


def latency(folder):
    """The commands take turns. Python with NumPy alone is among them, to show how fast the machine is."""
    first, *_ = write_photos(folder / "photos", 40)
    (folder / "resnet18.yaml").write_text(FINE_TUNING)
    run_command("examples quickstart --out .", folder)
    commands = {"import numpy": ["-c", "import numpy"], "--help": ["-m", "cnnctl", "--help"]}
    for name in ("quickstart", "resnet18"):
        run_command(f"train {name}.yaml train.epochs=1 --out {name}", folder)
        commands[f"predict of one image, {name}"] = ["-m", "cnnctl", "predict", name, first]
    _, *turns = ([run_python(each, folder)[0] for each in commands.values()] for _ in range(16))
    for name, seconds in zip(commands, zip(*turns)):
        print(f"{name}: median {statistics.median(seconds):.3f} s, {min(seconds):.3f} to {max(seconds):.3f}")


def sharing(folder):
    for network, side, batch in (("lenet", 28, 64), ("resnet20", 32, 128)):
        write_job(folder, network, side, batch)

        def speed(_=None):
            return json.loads(run_command("bench job.yaml --json", folder)[1])["images_per_second"]

        alone = max(speed(), speed())
        with ThreadPoolExecutor() as pool:
            shares = [f"{each / alone:.0%}" for each in pool.map(speed, range(2))]
        print(f"{network}: two runs on the same cores keep {' and '.join(shares)} of their speed")


PARTS = {part.__name__: part for part in (startup, latency, epochs, sharing)}

if __name__ == "__main__":
    for part in choose_names(sys.argv[1:], PARTS)[0]:
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["CNNCTL_CACHE"] = str(Path(temporary, "cache"))
            PARTS[part](Path(temporary))
