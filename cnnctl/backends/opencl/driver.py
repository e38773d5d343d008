"""Finds OpenCL's devices, and what they lack."""

from __future__ import annotations

import contextlib
from typing import Any

import pyopencl as cl


def opencl_devices() -> list[Any]:
    """In the order of their numbers: discrete GPUs, integrated ones, and then the rest."""
    devices: list[Any] = []
    with contextlib.suppress(cl.Error):  # OpenCL reports having no platform, or no device, as an error
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += platform.get_devices()
    return sorted(devices, key=lambda device: (not is_discrete(device), not device.type & cl.device_type.GPU))


def is_discrete(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU) and not device.host_unified_memory


def describe(device: Any) -> str:
    kind = (
        "GPU" if is_discrete(device) else "integrated GPU" if device.type & cl.device_type.GPU else "no GPU"
    )
    return f"{device.name.strip()}, {kind}, {device.platform.name.strip()}"


def objection(device: Any) -> str | None:
    if not device.available or not device.compiler_available:
        return "its driver reports it busy, or has no compiler"
    if device.version.startswith(("OpenCL 1.0", "OpenCL 1.1")):
        return "its driver is older than OpenCL 1.2. Install a newer one"
    return None
