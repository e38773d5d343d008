"""Links plans that have exchanges: with NCCL between cards, and otherwise with MPI on the host."""

from __future__ import annotations

import functools
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from mpi4py import MPI

from cnnctl.backends.base import Address, Backend, Bytes, Launch
from cnnctl.backends.host import HostBackend
from cnnctl.compiler.runtime import Linker
from cnnctl.graph.ops import Exchange
from cnnctl.graph.tensor import Tensor
from cnnctl.training.parallel.crew import Crew

Locate = Callable[[Tensor], Address]


def linker_for(crew: Crew, backend: Backend, own_card: bool) -> Linker:
    """NCCL needs a card for each worker."""
    if backend.name.startswith("cuda"):
        from cnnctl.backends.cuda import nccl
        from cnnctl.backends.cuda.backend import CudaBackend

        assert isinstance(backend, CudaBackend)
        if all(crew.all_of(own_card and nccl.is_available())):
            return nccl.Nccl(backend, crew.rank, crew.size, crew.broadcast).link
    return functools.partial(Stretches, crew, backend)


class Stretches:
    """The back end's executables, with exchanges between them."""

    def __init__(self, crew: Crew, backend: Backend, launches: Sequence[Launch], address: Locate) -> None:
        if kernels := [launch for launch in launches if not isinstance(launch.kernel, Exchange)]:
            backend.link(kernels, address)  # compiles them all at once, which is quicker
        self._crew, self._pending = crew, list[Transfer]()
        self._calls: list[Callable[[], None]] = []
        self._profiles: list[Callable[[], list[float]]] = []
        for exchanges, run in itertools.groupby(launches, lambda x: isinstance(x.kernel, Exchange)):
            if exchanges:
                for launch in run:
                    transfer = Transfer(crew.world, backend, launch.kernel, address)
                    self._calls.append(functools.partial(self._exchange, transfer))
                    self._profiles.append(functools.partial(_timed, self._calls[-1]))
            else:
                executable = backend.link(list(run), address)
                self._calls.append(executable.run)
                self._profiles.append(executable.profile)

    def run(self, count: int = 1) -> None:
        for _ in range(count):
            for call in self._calls:
                call()

    def profile(self) -> list[float]:
        return [seconds for profile in self._profiles for seconds in profile()]

    def _exchange(self, transfer: Transfer) -> None:
        """MPI moves messages only while it is called, so even an exchange that does not wait looks once."""
        transfer.start()
        self._pending.append(transfer)
        arrived = functools.partial(MPI.Request.Testall, [r for t in self._pending for r in t.requests])
        if not arrived() and transfer.waits:
            with self._crew.watched():
                self._crew.poll(arrived)
        while transfer.waits and self._pending:
            self._pending.pop().finish()


class Transfer:
    """An exchange as persistent requests. A card's tensors pass through copies on the host."""

    def __init__(self, world: MPI.Comm, backend: Backend, exchange: Exchange, address: Locate) -> None:
        self._backend, self.waits = backend, exchange.waits
        outgoing = {t: (address(t), self._memory(t, address(t))) for t in exchange.reads}
        incoming = {t: (address(t), self._memory(t, address(t))) for t in exchange.writes}
        self.requests = [
            *(world.Recv_init(incoming[t][1], worker, tag) for worker, tag, t in _tagged(exchange.receives)),
            *(world.Send_init(outgoing[t][1], worker, tag) for worker, tag, t in _tagged(exchange.sends)),
        ]
        for request in self.requests:
            weakref.finalize(self, request.free)
        staged = not isinstance(backend, HostBackend)
        self._fetched, self._stored = (list(each.values()) if staged else [] for each in (outgoing, incoming))

    def _memory(self, tensor: Tensor, address: Address) -> Bytes:
        if isinstance(self._backend, HostBackend):
            return np.asarray(address.buffer[address.offset : address.offset + tensor.nbytes])
        return np.empty(tensor.nbytes, np.uint8)

    def start(self) -> None:
        for address, copy in self._fetched:
            copy[:] = self._backend.read(address, copy.size)
        MPI.Prequest.Startall(self.requests)

    def finish(self) -> None:
        for address, copy in self._stored:
            self._backend.write(address, copy)


def _tagged(messages: Sequence[tuple[int, Tensor]]) -> Iterator[tuple[int, int, Tensor]]:
    """Startall may start requests in any order, so each pair of workers numbers its messages."""
    counts: Counter[int] = Counter()
    for worker, tensor in messages:
        counts[worker] += 1
        yield worker, counts[worker], tensor


def _timed(call: Callable[[], None]) -> list[float]:
    started = time.perf_counter()
    call()
    return [time.perf_counter() - started]
