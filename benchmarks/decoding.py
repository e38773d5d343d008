"""Building the image cache, against one pass of a PyTorch DataLoader on the same cores; and its memory.

    python benchmarks/decoding.py speed     # images per second
    python benchmarks/decoding.py small     # the same, for only the smallest images
    python benchmarks/decoding.py split     # 100,000 distinct images, with the default validation split
    python benchmarks/decoding.py memory    # Linux only

Each measurement runs in a fresh process, on generated JPEGs that are in the system's file cache.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import loky
import numpy as np
import psutil
from PIL import Image

# Files, their width and height, and the size to train at.
WORKLOADS = [(30_000, (32, 32), 32), (2_000, (500, 375), 224), (48, (4000, 3000), 224)]


def write_photos(folder, count, size, distinct=4):
    """Write smooth colours with grain, which compress about as photos do. Later files repeat the first."""
    rng, originals = np.random.default_rng(0), []
    for number in range(count):
        path = folder / f"class{number % 10}" / f"{number:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < distinct:
            smooth = Image.fromarray(rng.integers(0, 230, (8, 8, 3), np.uint8)).resize(size)
            grain = rng.integers(0, 16, (*size[::-1], 1), np.uint8)
            Image.fromarray(np.minimum(smooth, 239) + grain).save(path, quality=90)
            originals.append(path)
        else:
            shutil.copyfile(originals[number % distinct], path)


def cnnctl_seconds(folder, size):
    """All of loading: listing, decoding, writing, hashing and the statistics."""
    from cnnctl.data import DataSpec, load_data

    with tempfile.TemporaryDirectory() as os.environ["CNNCTL_CACHE"]:
        started = time.perf_counter()
        load_data(DataSpec(train=folder, val="none", size=size))
        return time.perf_counter() - started


def time_split(folder):
    """Return the seconds to load and split the images with an empty cache, and then with a full one."""
    from cnnctl.data import DataSpec, load_data

    seconds = []
    with tempfile.TemporaryDirectory() as os.environ["CNNCTL_CACHE"]:
        for _ in range(2):
            started = time.perf_counter()
            load_data(DataSpec(train=folder))
            seconds.append(time.perf_counter() - started)
    return seconds


def pytorch_seconds(folder, size, floats):
    """What ImageFolder does with Resize and ToTensor, or else PILToTensor, with a worker for each core."""
    import torch

    class Photos(torch.utils.data.Dataset):
        def __init__(self):
            self.paths = [entry.path for name in os.scandir(folder) for entry in os.scandir(name)]

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            with Image.open(self.paths[index]) as image:
                resized = image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
            pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1)
            return pixels.contiguous().float().div(255) if floats else pixels, 0

    started, photos = time.perf_counter(), Photos()
    batch = max(1, min(256, len(photos) // (8 * loky.cpu_count())))
    for _ in torch.utils.data.DataLoader(
        photos, batch, num_workers=loky.cpu_count(), multiprocessing_context="fork"
    ):
        pass
    return time.perf_counter() - started


def resident_bytes(folder):
    """Memory that no file backs: its peak while the cache is built, and what stays."""
    from cnnctl.data import DataSpec, load_data

    def own():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch():
        while not finished.wait(0.005):
            readings.append(own())

    readings, finished = [], threading.Event()
    threading.Thread(target=watch).start()
    with tempfile.TemporaryDirectory() as os.environ["CNNCTL_CACHE"]:
        data = load_data(DataSpec(train=folder))
        finished.set()
        return max(readings), own(), data.train.x.nbytes


def fresh(function, *arguments):
    with loky.ProcessPoolExecutor(1) as process:
        return process.submit(function, *arguments).result()


def speed(scratch, repeats, workloads=WORKLOADS):
    print("| Files | Stored as | cnnctl | DataLoader, floats | DataLoader, bytes |\n|---|---|---|---|---|")
    sides = [cnnctl_seconds, partial(pytorch_seconds, floats=True), partial(pytorch_seconds, floats=False)]
    for count, (width, height), size in workloads:
        write_photos(folder := scratch / str(width), count, (width, height))
        runs = [[fresh(side, folder, size) for side in sides] for _ in range(repeats)]
        rates = " | ".join(f"{count / statistics.median(seconds):,.0f}" for seconds in zip(*runs))
        print(f"| {count:,} of {width}x{height} | {size}x{size} | {rates} |")


def split(scratch, repeats):
    write_photos(scratch, 100_000, (32, 32), distinct=100_000)
    cold, warm = np.median([fresh(time_split, scratch) for _ in range(repeats)], axis=0)
    print(f"100,000 images of 32x32: {cold:.2f} s with an empty cache, and {warm:.2f} s with a full one")


def memory(scratch):
    print("| Images | Peak, MB | After loading, MB | Mapped file, MB |\n|---|---|---|---|")
    for count in (10_000, 100_000):
        write_photos(folder := scratch / str(count), count, (32, 32))
        print(
            f"| {count:,} |",
            " | ".join(f"{nbytes / 1e6:.0f}" for nbytes in fresh(resident_bytes, folder)),
            "|",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "small", "split", "memory"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "memory":
            memory(Path(scratch))
        elif options.what == "small":
            speed(Path(scratch), options.repeats, WORKLOADS[:1])
        else:
            {"speed": speed, "split": split}[options.what](Path(scratch), options.repeats)
