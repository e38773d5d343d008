"""A worker that `Launcher` has started. Its argument is the address at which the leader listens."""

import contextlib
import os
import sys
from multiprocessing.connection import Client

from cnnctl.training.parallel.crew import Crew
from cnnctl.training.parallel.launching import KEY
from cnnctl.training.parallel.worker import Worker
from cnnctl.training.signals import on_stop_signal


def relay(worker: Worker, address: str) -> None:
    """Until the leader hangs up, or dies."""
    with contextlib.suppress(EOFError, OSError), Client(address, authkey=os.environ[KEY].encode()) as leader:
        while True:
            leader.send(worker.lead(leader.recv()))
    worker.dismiss()


if __name__ == "__main__":
    crew = Crew()
    worker = Worker(crew)
    with crew.together(), on_stop_signal(worker.hear):
        relay(worker, sys.argv[1]) if crew.rank == 0 else worker.follow()
