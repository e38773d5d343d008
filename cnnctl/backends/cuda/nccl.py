"""Exchanges between cards, as groups of NCCL's sends and receives on a stream beside the step's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cupy
from cupy.cuda import nccl

from cnnctl.backends.base import Address, Executable, Launch
from cnnctl.backends.cuda.backend import CudaBackend
from cnnctl.graph.ops import Exchange
from cnnctl.graph.tensor import Tensor


def is_available() -> bool:
    return bool(nccl.available)


@dataclass(frozen=True)
class _Call:
    """What the back end takes for a library's kernel."""

    run: Callable[..., None]


class Nccl:
    def __init__(
        self, backend: CudaBackend, rank: int, workers: int, broadcast: Callable[[Any], Any]
    ) -> None:
        name = broadcast(nccl.get_unique_id() if rank == 0 else None)
        self._backend = backend
        with backend.reporting():
            self._communicator = nccl.NcclCommunicator(workers, name, rank)
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def link(self, launches: Sequence[Launch], address: Callable[[Tensor], Address]) -> Executable:
        """The exchanges become part of the step's CUDA graph."""
        calls = {
            x: replace(x, kernel=_Call(functools.partial(self._queue, x.kernel)))
            for x in launches
            if isinstance(x.kernel, Exchange)
        }
        return self._backend.link([calls.get(launch, launch) for launch in launches], address)

    def _queue(self, exchange: Exchange, pointers: Sequence[int], step: Any) -> None:
        own, communicator = self._stream, self._communicator
        calls = [communicator.send] * len(exchange.sends) + [communicator.recv] * len(exchange.receives)
        own.wait_event(step.record())
        nccl.groupStart()
        for call, pointer, (worker, tensor) in zip(calls, pointers, exchange.sends + exchange.receives):
            call(pointer, tensor.nbytes, nccl.NCCL_UINT8, worker, own.ptr)
        nccl.groupEnd()
        if exchange.waits:
            step.wait_event(own.record())
