"""Peak memory and time of training at levels 2 and 3, beside PyTorch's.

    python -m benchmarks.memory [NETWORK:BATCH ...] [--precisions float32 bfloat16]
    python -m benchmarks.memory --pools

Each peak is the resident set of a process of its own that takes two steps of SGD with momentum on the CPU.
"Idle" is what that process held before it allocated anything for the network. PyTorch runs in float32.
Our precisions and levels are timed in turns. --pools only plans: it sets each zoo network's pools beside the
peak of their live bytes.
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import psutil

from cnnctl.compiler.memory.liveness import find_lifetimes, sum_live
from cnnctl.job import parse_job
from cnnctl.job.zoo import list_featured_names, zoo_entry
from cnnctl.layers import Layer
from cnnctl.training.step.timing import time_steps
from tests.synthetic import build_step, random_data, start_trainer

TURNS = 4


def layers_of(name):
    """A network that scores every pixel gets a head, to be trained as a classifier."""
    return [*zoo_entry(name).layers, *[Layer.parse("global_avg_pool")] * (name == "unet")]


def planned(name, batch, level, precision="float32"):
    entry = zoo_entry(name)
    settings = {"data": {"train": "unread"}, "model": {"layers": layers_of(name)}, "device": "cpu"}
    training = {"train": {"batch_size": batch}, "optimizer": {"type": "sgd", "momentum": 0.9}}
    job = parse_job(settings | training | {"memory": level, "precision": precision})
    step, planner = build_step(job, random_data(entry.input, entry.classes, batch))
    return step, planner.plan()


def peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts kibibytes


def ours(name, batch, level, precision):
    step, plans = planned(name, batch, level, precision)
    predicted, idle = plans.device_bytes, psutil.Process().memory_info().rss
    time_steps(start_trainer(step, plans), 2)
    return peak_bytes(), idle, predicted


def theirs(name, batch):
    import torch

    from tests.peer import Peer

    entry, idle = zoo_entry(name), psutil.Process().memory_info().rss
    model = Peer(layers_of(name), entry.input, entry.classes)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    x, y = torch.randn(batch, entry.input[2], *entry.input[:2]), torch.zeros(batch, dtype=torch.long)
    for _ in range(2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return peak_bytes(), idle


def alone(function, *arguments):
    """A child's peak starts from that of its parent, so children come from a server that stays small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def least_seconds(name, batch, settings):
    trainers = [start_trainer(*planned(name, batch, *each)) for each in settings]
    turns = [[time_steps(trainer, 1) for trainer in trainers] for _ in range(TURNS)]
    return [min(times) for times in zip(*turns)]


def compare(name, batch, precisions):
    settings = [(level, precision) for precision in precisions for level in (2, 3)]
    seconds = least_seconds(name, batch, settings)  # This also leaves the kernels compiled.
    rival, idle = alone(theirs, name, batch)
    print(f"| {name}, {batch} | PyTorch | {rival / 1e6:,.0f} | 100% | {(rival - idle) / 1e6:,.0f} | | |")
    for (level, precision), taken in zip(settings, seconds):
        peak, idle, predicted = alone(ours, name, batch, level, precision)
        sizes = (
            f"{peak / 1e6:,.0f} | {peak / rival:.1%} | {(peak - idle) / 1e6:,.0f} | {predicted / 1e6:,.0f}"
        )
        print(f"| | {precision}, level {level} | {sizes} | {taken / seconds[0]:.2f} |", flush=True)


def pools(name, batch=32):
    plans = [planned(name, batch, level)[1] for level in (1, 2, 3)]
    step, inference = plans[1].step, plans[1].validation
    live = sum_live(find_lifetimes(step.launches, ()), len(step.launches)).max()
    levels = " | ".join(f"{each.device_bytes / 1e6:,.0f}" for each in plans)
    maps = inference.pool_bytes / max(tensor.nbytes for tensor in inference.offsets)
    print(f"| {name} | {levels} | {step.pool_bytes / live:.3f} | {maps:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet50:64"])
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--pools", action="store_true")
    options = parser.parse_args()
    if options.pools:
        print("| Network | Level 1, MB | Level 2 | Level 3 | Pool / live | Inference pool / largest tensor |")
        print("|---" * 6 + "|")
        for name in list_featured_names():
            pools(name)
        return
    print(
        "| Network, batch | | Peak, MB | Of PyTorch's | Less idle | Predicted | Time |\n" + "|---" * 7 + "|"
    )
    for name, _, batch in (network.partition(":") for network in options.networks):
        compare(name, int(batch or 32), options.precisions)


if __name__ == "__main__":
    main()
