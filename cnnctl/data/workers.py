"""Decodes many images, in order, on all cores."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL.Image import Image

from cnnctl.data.decoder import Item, Unreadable, conformed, read_picture
from cnnctl.data.preprocessing import Decoding, Native
from cnnctl.data.samples import Array
from cnnctl.errors import RunError

Items: TypeAlias = "Sequence[Item] | Array"

CHUNK_SECONDS = 0.05  # long beside the cost of a message, short beside the whole job
CHUNK_BYTES = 2**24
WORKERS_PAY_AFTER = 1.0  # seconds of work: starting a process takes a good part of that


class Chunk(NamedTuple):
    pixels: Array  # zeros for an unreadable image
    natives: set[Native]
    failures: dict[int, str]  # causes, by place among all items


def decode_chunk(items: Items, start: int, decoding: Decoding) -> Chunk:
    chunk = Chunk(np.zeros((len(items), *decoding.shape), decoding.dtype), set(), {})
    for place, item in enumerate(items):
        try:
            picture = read_picture(item, decoding.pages, decoding.size)
            chunk.natives.add(picture.native)
            chunk.pixels[place] = conformed(picture, decoding)
        except Unreadable as cause:
            chunk.failures[start + place] = str(cause)
    return chunk


def decode_all(items: Items, decoding: Decoding) -> Generator[Chunk, None, None]:
    """Starts here, and calls in other processes once the pace shows that they will pay."""
    most = max(1, CHUNK_BYTES // decoding.nbytes)
    portable = not any(isinstance(item, Image) for item in items)  # pickling one loses its pages and format
    done, step, started = 0, 1, time.perf_counter()
    while done < len(items):
        yield decode_chunk(items[done : done + step], done, decoding)
        done += step
        elapsed = time.perf_counter() - started
        step = min(max(1, int(CHUNK_SECONDS * done / elapsed)), 2 * step, most)
        if (
            portable
            and elapsed > 2 * CHUNK_SECONDS
            and (len(items) - done) * elapsed / done > WORKERS_PAY_AFTER
        ):
            yield from _in_parallel(items, range(done, len(items), step), decoding)
            return


def _in_parallel(items: Items, starts: range, decoding: Decoding) -> Iterator[Chunk]:
    """Processes, as small images spend most of their time in Python.

    Those of loky neither fork our threads nor import the user's script again.
    """
    import loky

    cores = min(loky.cpu_count(), len(starts))
    with loky.ProcessPoolExecutor(cores, env={"OPENBLAS_NUM_THREADS": "1"}) as pool:
        futures = (pool.submit(decode_chunk, items[at : at + starts.step], at, decoding) for at in starts)
        pending = deque(itertools.islice(futures, 4 * cores))  # bounds the memory that results wait in
        try:
            while pending:
                yield pending.popleft().result()
                pending.extend(itertools.islice(futures, 1))
        except BrokenExecutor:
            raise RunError(
                "a process that was decoding images was killed, perhaps for lack of memory."
            ) from None
