"""How many swapped labels the audit finds, and how its searches grow with the number of images.

    python -m benchmarks.audit FOLDER [--size 160] [--weights hf:timm/NAME]
    python -m benchmarks.audit --growth

FOLDER holds images in class folders, at any depth. For each of five seeds, 5% of the images get another class
at random, in a CSV list that the audit is given. The first audit computes the features, and the others find
them in the cache. --growth times all that follows the features, on generated images and features.
"""

import argparse
import csv
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import cnnctl
from cnnctl.auditing.findings import AllSamples
from cnnctl.cache import get_cache_folder
from cnnctl.data import DataSpec, load_data
from cnnctl.data.sources.folders import list_images

SHARE, SEEDS, FIRST = 0.05, 5, 100


def measure_swaps(folder, size, weights):
    paths = list_images(str(folder.resolve()))
    names, truth = np.unique([Path(path).parent.name for path in paths], return_inverse=True)
    listing = get_cache_folder("benchmarks") / f"audit-{folder.resolve().name}.csv"
    job = {"data": {"train": listing, "val": "none", "size": size}, "model": "resnet18"}
    for seed in range(SEEDS):
        rng, labels = np.random.default_rng(seed), truth.copy()
        swapped = rng.choice(len(paths), round(SHARE * len(paths)), replace=False)
        labels[swapped] = (truth[swapped] + rng.integers(1, len(names), len(swapped))) % len(names)
        with listing.open("w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *zip(paths, names[labels])])

        started = time.perf_counter()
        listed = cnnctl.audit(job, weights=weights).labels
        seconds = time.perf_counter() - started
        true_names = {paths[index]: names[truth[index]] for index in swapped}
        hits, first = [each.path in true_names for each in listed], min(FIRST, len(swapped))
        mended = sum(true_names.get(each.path) == each.suggested for each in listed)
        print(
            f"seed {seed}: {len(swapped)} swapped; the first {first} hold {sum(hits[:first])}, and all "
            f"{len(listed)} hold {sum(hits)}, {mended} with the true class suggested; {seconds:.1f} s"
        )


def measure_growth(count, classes=100, width=768):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=count)
    features = rng.standard_normal((count, width), np.float32).astype(np.float16)
    features += rng.normal(0, 0.3, (classes, width)).astype(np.float16)[y]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "data.npz"), x=rng.integers(0, 256, (count, 8, 8, 3), np.uint8), y=y)
        samples = AllSamples(load_data(DataSpec(train=Path(folder, "data.npz"), val="none")))
        tracemalloc.start()
        started = time.process_time()
        samples.search(features, seed=0)
        seconds, (_, peak) = time.process_time() - started, tracemalloc.get_traced_memory()
        tracemalloc.stop()
    print(f"{count:>9,} images  {seconds:5.1f} CPU-seconds  {(peak + features.nbytes) / 2**20:,.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("folder", type=Path, nargs="?")
    choice.add_argument("--growth", action="store_true")
    parser.add_argument("--size", type=int)
    parser.add_argument("--weights")
    arguments = parser.parse_args()
    if arguments.growth:
        for count in (10_000, 30_000, 100_000):
            measure_growth(count)
    else:
        measure_swaps(arguments.folder, arguments.size, arguments.weights)
