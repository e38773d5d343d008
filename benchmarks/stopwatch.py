"""Times a command or a call, for the benchmarks that use cnnctl as a user does."""

import os
import subprocess
import sys
import time


def run_python(arguments, folder="."):
    """Return the seconds and the output of a new process. It caches bytecode, as an installed package has."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, done.stdout


def run_command(command, folder="."):
    return run_python(["-m", "cnnctl", *command.split()], folder)


def time_call(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def choose_names(words, *groups):
    """Return the names of each group that are among the words, or else the whole group."""
    known = [name for group in groups for name in group]
    if unknown := set(words) - set(known):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    return [[name for name in group if name in words] or list(group) for group in groups]


def print_table(titles, rows):
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
