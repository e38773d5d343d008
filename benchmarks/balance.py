"""How evenly each launch of a training step divides among many threads, found with a single core.

    python -m benchmarks.balance [NETWORK ... | families] [--threads 16] [--batch 16] [--worst 5]

The step is compiled for so many threads, and every chunk is timed alone. The chunks of each launch are then
dealt to whichever thread is free first. Balance is the share of the threads' time that they spend working,
so each launch counts by its time. A launch's first chunk also pays for cold caches, which lowers the figure.
It says nothing about memory bandwidth, or about the cost of synchronising.
"""

import argparse
import heapq
import time

import numpy as np

from benchmarks.families import FAMILIES
from benchmarks.steps import STANDARD, settings_of
from cnnctl.backends.cpu.executable import KERNEL_SIGNATURE
from tests.synthetic import synthetic_trainer

ROUNDS = 3


def time_chunks(call, scratch):
    """Run a launch on this thread, and return the seconds of each chunk."""
    kernel = KERNEL_SIGNATURE(call.kernel.address)
    arguments = np.array([view.ctypes.data for view in call.arguments], np.int64)
    pointers, clock = (arguments.ctypes.data, scratch.ctypes.data), [time.perf_counter()]
    for chunk in range(call.kernel.chunks):
        kernel(*pointers, chunk)
        clock.append(time.perf_counter())
    return np.diff(clock)


def find_makespan(seconds, threads):
    """Return when the last of the threads finishes, if each takes the next chunk as soon as it is free."""
    finished = [0.0] * threads
    for chunk in seconds:
        heapq.heapreplace(finished, finished[0] + chunk)
    return max(finished)


def report(name, options):
    data, settings = settings_of(name, "cpu", options.batch)
    trainer = synthetic_trainer(data, **settings, threads=options.threads, precision="float32")
    executor, calls = trainer.executor, trainer.executor.executable.calls
    scratch = executor.plans.backend.allocate(max(call.kernel.scratch_bytes for call in calls))
    rounds = []
    for _ in range(ROUNDS):
        trainer.feed.fill(executor.write, data.train.rows[: options.batch], np.zeros(1))
        rounds.append([time_chunks(call, scratch) for call in calls])
    chunks = [np.min(times, axis=0) for times in zip(*rounds)]
    work = np.array([1000 * seconds.sum() for seconds in chunks])
    spans = np.array([1000 * find_makespan(seconds, options.threads) for seconds in chunks])
    shares = work / options.threads
    print(
        f"| {name} | {len(calls)} | {work.sum():.1f} | {spans.sum():.2f} | {shares.sum() / spans.sum():.0%} |"
    )
    for i in np.argsort(shares - spans)[: options.worst]:
        launch = f"{executor.plans.step.launches[i].layer}, in {len(chunks[i])} chunks"
        print(f"| - {launch} | 1 | {work[i]:.2f} | {spans[i]:.2f} | {shares[i] / spans[i]:.0%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(STANDARD), help="any of the zoo, or `families`")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--worst", type=int, default=0, help="list so many launches that waste the most time")
    options = parser.parse_args()
    print(f"| Network | Launches | Work, ms | On {options.threads} threads, ms | Balance |\n{'|---' * 5}|")
    for name in FAMILIES if options.networks == ["families"] else options.networks:
        report(name, options)


if __name__ == "__main__":
    main()
