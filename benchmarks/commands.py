"""Every command as a user runs it, start-up, and two runs that share the cores.

python -m benchmarks.commands [sizes] [epochs] [startup] [sharing]
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

SIZES = (1_000, 10_000)
JOB = """
data: {train: photos, size: [32, 32], augment: [{type: crop, padding: 4}, flip]}
model: {zoo: resnet20}
device: cpu
train: {epochs: 2}
"""
COMMANDS = (
    "init photos --out init.yaml",
    "check job.yaml",
    "bench job.yaml --json",
    "train job.yaml --out run",
    "evaluate run",
    "predict run photos --csv answers.csv",
    "inspect run photos/0/0.jpg",
    "export run --to model.safetensors",
    "export run --to model.onnx",
    "compare run",
    "devices",
    "tune job.yaml",
)
FIRST_STEP = """
import os, sys, cnnctl, cnnctl.cli.commands
class Leaver(cnnctl.Watcher):
    def stepped(self, status):
        print(16 / status.images_per_second, flush=True)
        os._exit(0)
cnnctl.train("job.yaml", out=sys.argv[1], watcher=Leaver())
"""


def run(command, folder, *extra):
    """Seconds and output. The folder has a cache of its own."""
    environment, started = os.environ | {"CNNCTL_CACHE": str(folder / "cache")}, time.perf_counter()
    arguments = [sys.executable, *(["-c", command, *extra] if extra else ["-m", "cnnctl", *command.split()])]
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, done.stdout


def write_photos(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((64, 48)).save(folder / str(number % 10) / f"{number}.jpg")


def sizes(folder):
    """Each command runs twice, and the second time counts."""
    columns = []
    for count in SIZES:
        write_photos(folder / "photos", count)
        (folder / "job.yaml").write_text(JOB)
        columns.append({})
        for command in (command for command in COMMANDS for _ in range(2)):
            (folder / "init.yaml").unlink(missing_ok=True)
            if command.startswith("train"):
                shutil.rmtree(folder / "run", ignore_errors=True)
            columns[-1][command] = run(command, folder)[0]
        shutil.rmtree(folder / "cache" / "tuning", ignore_errors=True)
    print(f"| Command | {' | '.join(f'{count:,} images, s' for count in SIZES)} |\n|---|---|---|")
    for command in COMMANDS:
        print(f"| `{command}` | {' | '.join(f'{column[command]:.2f}' for column in columns)} |")


def epochs(folder):
    """A process's speed varies with where its memory lies, so each runs several times, in turns."""
    write_photos(folder / "photos", max(SIZES))
    (folder / "job.yaml").write_text(JOB)
    benches, reals = [], []
    for turn in range(5):
        benches.append(json.loads(run("bench job.yaml --json", folder)[1])["images_per_second"])
        run(f"train job.yaml train.epochs=1 --out {turn}", folder)
        reals.append(json.loads((folder / str(turn) / "metrics.jsonl").read_text())["images_per_second"])
    real, bench = statistics.median(reals), statistics.median(benches)
    print(f"A real epoch: {real:,.0f} images/s. bench: {bench:,.0f}. Ratio {real / bench:.3f}.")


def write_job(folder, network, side, batch):
    pixels = np.random.default_rng(0).integers(0, 256, (batch, side, side, 3), np.uint8)
    np.savez(folder / "data.npz", x=pixels, y=np.arange(batch) % 8)
    settings = {"data": {"train": "data.npz", "val": "none"}, "model": {"zoo": network}, "device": "cpu"}
    (folder / "job.yaml").write_text(json.dumps(settings | {"train": {"batch_size": batch, "epochs": 1}}))


def startup(folder):
    print(f"--help: {min(run('--help', folder)[0] for _ in range(5)):.2f} s")
    write_job(folder, "resnet18", 224, 16)
    for cache in ("cold", "warm"):
        seconds, step = run(FIRST_STEP, folder, cache)
        print(f"ResNet-18, {cache} cache: {seconds:.2f} s to the end of a first step of {float(step):.2f} s")


def sharing(folder):
    for network, side, batch in (("lenet", 28, 64), ("resnet20", 32, 128)):
        write_job(folder, network, side, batch)

        def speed(_=None):
            return json.loads(run("bench job.yaml --json", folder)[1])["images_per_second"]

        alone = max(speed(), speed())
        with ThreadPoolExecutor() as pool:
            shares = [f"{each / alone:.0%}" for each in pool.map(speed, range(2))]
        print(f"{network}: two runs on the same cores keep {' and '.join(shares)} of their speed")


PARTS = {part.__name__: part for part in (sizes, epochs, startup, sharing)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))
