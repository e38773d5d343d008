"""The host's cores and memory."""

from __future__ import annotations

import os

import numpy as np
import psutil

from cnnctl.backends.base import ALIGNMENT, Address, Backend, Bytes


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class HostBackend(Backend):
    """Buffers are NumPy byte arrays."""

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def allocate(self, nbytes: int) -> Bytes:
        # NumPy asks the system for huge pages on large arrays, which spares the kernels TLB misses.
        spacious = np.zeros(nbytes + ALIGNMENT, np.uint8)
        start = -spacious.ctypes.data % ALIGNMENT
        return spacious[start : start + nbytes]

    def adopt(self, data: Bytes) -> Bytes:
        return data

    def write(self, address: Address, data: Bytes) -> None:
        address.buffer[address.offset : address.offset + data.size] = data

    def read(self, address: Address, nbytes: int) -> Bytes:
        return np.array(address.buffer[address.offset : address.offset + nbytes])
