"""Decodes many images, in order, on all cores."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL.Image import Image

from cnnctl.backends.host import usable_cores
from cnnctl.backends.processes import process_pool
from cnnctl.data.decoder import Item, Unreadable, conformed, read_picture
from cnnctl.data.digests import row_digests
from cnnctl.data.preprocessing import Decoding, Native
from cnnctl.data.samples import Array
from cnnctl.errors import RunError

Items: TypeAlias = "Sequence[Item] | Array"

CHUNK_SECONDS = 0.05  # long beside the cost of a message, short beside the whole job
CHUNK_BYTES = 2**24
PYTHON_SECONDS = 2e-4  # about what each image spends in Python, where threads must take turns
PROCESSES_PAY_AFTER = 1.0  # seconds of work: starting one takes a good part of that


class Chunk(NamedTuple):
    pixels: Array  # zeros for an unreadable image
    digests: Array
    natives: set[Native]
    failures: dict[int, str]  # causes, by place among all items


def decode_chunk(items: Items, start: int, decoding: Decoding) -> Chunk:
    pixels, natives, failures = np.zeros((len(items), *decoding.shape), decoding.dtype), set(), {}
    for place, item in enumerate(items):
        try:
            picture = read_picture(item, decoding.pages, decoding.size)
            natives.add(picture.native)
            pixels[place] = conformed(picture, decoding)
        except Unreadable as cause:
            failures[start + place] = str(cause)
    return Chunk(pixels, row_digests(pixels), natives, failures)


def decode_all(items: Items, decoding: Decoding) -> Generator[Chunk, None, None]:
    """Starts on this thread, and calls in workers once the pace shows that they will pay."""
    # A PIL image may be listed twice, and loses its pages and format in a pickle.
    shareable = not any(isinstance(item, Image) for item in items)
    done, step, spent = 0, 1, 0.0
    while done < len(items):
        started = time.perf_counter()
        chunk = decode_chunk(items[done : done + step], done, decoding)
        done, spent = done + step, spent + time.perf_counter() - started + 1e-9
        yield chunk
        step = max(1, min(int(CHUNK_SECONDS * done / spent), 2 * step, CHUNK_BYTES // decoding.nbytes))
        if shareable and spent > CHUNK_SECONDS and (pool := _pool(spent / done, len(items) - done)):
            yield from _in_parallel(pool, items, range(done, len(items), step), decoding)
            return


def _pool(seconds_each: float, count: int) -> Executor | None:
    """Threads start at once and share memory, but only large images keep them out of Python long enough."""
    cores = min(usable_cores(), count)
    if cores <= 1:
        return None
    if seconds_each > 2 * cores * PYTHON_SECONDS:
        return ThreadPoolExecutor(cores)
    if seconds_each * count < PROCESSES_PAY_AFTER:
        return ThreadPoolExecutor(2) if seconds_each > 2 * PYTHON_SECONDS else None
    return process_pool(cores)


def _in_parallel(pool: Executor, items: Items, starts: range, decoding: Decoding) -> Iterator[Chunk]:
    futures = (pool.submit(decode_chunk, items[at : at + starts.step], at, decoding) for at in starts)
    try:
        pending = deque(itertools.islice(futures, 4 * usable_cores()))  # bounds the results that wait
        while pending:
            yield pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
    except BrokenExecutor:
        raise RunError("a process that was decoding images was killed, perhaps for lack of memory.") from None
    finally:
        pool.shutdown()
