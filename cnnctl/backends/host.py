"""The host's cores and memory."""

from __future__ import annotations

import math
import os

import numpy as np
import psutil

from cnnctl.backends.base import ALIGNMENT, Address, Backend, Bytes
from cnnctl.backends.quotas import core_quota, memory_left


def usable_cores() -> int:
    process = psutil.Process()  # on macOS it cannot be confined to some cores
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    return math.ceil(min(cores, core_quota()))


class HostBackend(Backend):
    """Buffers are NumPy byte arrays."""

    tenants = 1  # the workers on this machine, which each count on as much of its memory

    def free_bytes(self) -> int:
        return int(min(psutil.virtual_memory().available, memory_left())) // self.tenants

    def room_for_data(self) -> float:
        return math.inf  # it is used where it lies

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
