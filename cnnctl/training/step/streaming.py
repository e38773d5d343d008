"""Data that is too large for the device stays on the host, and is sent a batch at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cnnctl.backends.base import Executable
from cnnctl.compiler.runtime import Runtime
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import Expr
from cnnctl.graph.tensor import Tensor
from cnnctl.training.step.feed import Feed

SLOTS = 2  # one batch is read while the next is written


class Stream:
    """For each array of the data set, a window with room for this worker's part of two batches."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.rows = feed, feed.batching.slices * feed.batching.rows
        self.sources: dict[Tensor, NDArray[Any]] = {}

    def window(self, values: NDArray[Any]) -> Tensor:
        shape = (SLOTS * self.rows, *values.shape[1:])
        tensor = Tensor(shape, DType[values.dtype.name], "window", persistent=True)
        self.sources[tensor] = np.ascontiguousarray(values)
        return tensor

    def sample_of_row(self, row: Expr) -> Expr:
        """Its place in the windows."""
        feed, batching = self.feed, self.feed.batching
        earlier = feed.batch.first_row.at() // batching.stride * batching.rows
        return feed.line.at() % SLOTS * self.rows + earlier + row


class Streaming:
    """A linked step, which gathers and sends the samples that the feed names while the step before runs."""

    def __init__(self, stream: Stream, step: Executable, runtime: Runtime) -> None:
        self._stream, self._step, self._runtime = stream, step, runtime
        self._staging = {w: runtime.backend.staging(w.nbytes // SLOTS) for w in stream.sources}

    def run(self, count: int = 1) -> None:
        for line, samples in self._upcoming(count):
            self._send(line, samples)
            self._runtime.backend.synchronize()  # which frees the other slot for the next line
            self._step.run()

    def profile(self) -> list[float]:
        self._send(*self._upcoming(1)[0])
        return self._step.profile()

    def _upcoming(self, count: int) -> list[tuple[int, NDArray[Any]]]:
        """The next lines of the feed, each with this worker's samples. Reading waits for earlier steps."""
        feed, batching, read = self._stream.feed, self._stream.feed.batching, self._runtime.read
        first, first_row, width = int(read(feed.line)), int(read(feed.batch.first_row)), feed.samples.shape[1]
        lines = read(feed.samples.view((count, batching.slices, batching.stride), first * width))
        return list(enumerate(lines[..., first_row : first_row + batching.rows].reshape(count, -1), first))

    def _send(self, line: int, samples: NDArray[Any]) -> None:
        for window, values in self._stream.sources.items():
            staged = self._staging[window]
            batch = staged.view(values.dtype).reshape(len(samples), *values.shape[1:])
            values.take(samples, axis=0, out=batch, mode="clip")  # NumPy's default mode would copy twice
            slot = window.view(batch.shape, line % SLOTS * batch.size)
            self._runtime.backend.write_beside(self._runtime.address(slot), staged)
