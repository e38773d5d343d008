"""Times contestants in turns, so that a change in the machine's speed falls on all alike."""

import statistics
import time

TURNS, TURN_SECONDS, MOST_REPEATS = 7, 0.5, 200


def race(timers, turn_seconds=TURN_SECONDS, count=TURNS):
    """Each timer takes a count and gives seconds per repeat. Returns each one's median, in milliseconds."""
    counts = {name: int(turn_seconds / min(timer(1), timer(1))) for name, timer in timers.items()}
    turns = {name: [] for name in timers}
    for _ in range(count):
        for name, timer in timers.items():
            time.sleep(0.1)  # until the last one's threads have stopped spinning
            turns[name].append(timer(max(1, min(counts[name], MOST_REPEATS))))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in turns.items()}
