"""The host's cores and memory, and the base class of the back ends that compute in that memory."""

from __future__ import annotations

import math
import os

import numpy as np
import psutil

from cnnctl.backends.base import ALIGNMENT, Address, Backend, Bytes
from cnnctl.backends.quotas import read_core_quota, read_memory_left


def count_usable_cores() -> int:
    """Count the cores that this process's CPU affinity and its container's quota allow it to use."""
    process = psutil.Process()
    has_affinity = hasattr(process, "cpu_affinity")  # macOS cannot confine a process to some cores.
    cores = len(process.cpu_affinity()) if has_affinity else os.cpu_count() or 1
    return math.ceil(min(cores, read_core_quota()))


def allocate_aligned(nbytes: int) -> Bytes:
    """Return zeros in the host's memory, which kernels can use in place."""
    # NumPy asks the system for huge pages on large arrays, which spares the kernels TLB misses.
    unaligned = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -unaligned.ctypes.data % ALIGNMENT
    return unaligned[start : start + nbytes]


class HostBackend(Backend):
    """A back end whose buffers are NumPy byte arrays."""

    local_workers = 1  # The workers on this machine divide its free memory equally.

    def free_bytes(self) -> int:
        return int(min(psutil.virtual_memory().available, read_memory_left())) // self.local_workers

    def count_room_for_data(self) -> float:
        return math.inf  # Kernels read the data set in place, so it takes no more memory.

    def allocate(self, nbytes: int) -> Bytes:
        return allocate_aligned(nbytes)

    def adopt(self, data: Bytes) -> Bytes:
        return data

    def write(self, address: Address, data: Bytes) -> None:
        address.buffer[address.offset : address.offset + data.size] = data

    def read(self, address: Address, nbytes: int) -> Bytes:
        return np.array(address.buffer[address.offset : address.offset + nbytes])
