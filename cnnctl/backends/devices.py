"""From a device's name to its back end."""

from __future__ import annotations

from dataclasses import dataclass

from cnnctl.backends.base import Backend
from cnnctl.backends.cpu import CpuBackend
from cnnctl.backends.reference import ReferenceBackend
from cnnctl.errors import InputError


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    problem: str | None = None  # why it cannot be used


def list_devices() -> list[Device]:
    return [Device(backend.name, backend.description) for backend in (CpuBackend(), ReferenceBackend())]


def open_backend(device: str = "auto", threads: int | None = None) -> Backend:
    """`threads` is for the CPU, and defaults to the cores that this process may use."""
    if device in ("auto", "cpu"):
        return CpuBackend(threads)
    if device == "reference":
        return ReferenceBackend()
    raise InputError(f"unknown device {device!r}")
