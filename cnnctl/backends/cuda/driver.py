"""Finds the NVIDIA cards, and explains why one cannot be used.

This module calls NVIDIA's driver through ctypes, because CuPy may be the very thing that is missing. None
of its calls creates a CUDA context, so looking at a card does not occupy it.
"""

from __future__ import annotations

import os
import sys
from ctypes import CDLL, c_int, create_string_buffer, pointer
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from cnnctl.installation import format_install_command, format_pip_command

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
STUB_LIBRARY, NO_DEVICE = 34, 100  # These are values of CUresult.
MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR = 16, 75, 76  # These are CUdevice_attributes.
NVIDIA_PCI_VENDOR, DISPLAY_PCI_CLASS = "0x10de", "0x03"
MIN_CUDNN_CAPABILITY = 75  # cuDNN 9.11 dropped the cards below compute capability 7.5.


class Minimum(NamedTuple):
    driver: int
    capability: int


CUDA_VERSIONS = {12: Minimum(driver=525, capability=50), 13: Minimum(driver=580, capability=75)}


@dataclass(frozen=True)
class Card:
    description: str
    problem: str | None = None  # This says why the card cannot be used, if it cannot.
    capability: int = 0  # Compute capability 9.0 is written as 90.
    uuid: str = ""  # Unlike the card's number, this is the same in every process.
    pci_address: str = ""  # All MIG instances of one card have the same address.
    cores: int = 132  # These are its multiprocessors, of which an H100 has so many.


@dataclass(frozen=True)
class Machine:
    """The facts about this machine that decide which cards can be used."""

    driver: CDLL | None
    installed_cuda: int | None = None
    is_windows: bool = False
    root: Path = Path("/")  # Linux describes the hardware in the folders `sys` and `dev` under this one.


def inspect_machine() -> Machine:
    try:
        driver = CDLL(DRIVER_LIBRARY)
    except OSError:
        return Machine(None)
    return Machine(driver, find_installed_cuda(), sys.platform == "win32")


def find_installed_cuda() -> int | None:
    """Return the major version of CUDA that the installed CuPy was built for."""
    for version in CUDA_VERSIONS:
        packages = (f"cupy-cuda{version}x", "cuda-bindings")
        if all(any(distributions(name=name)) for name in packages):
            return version
    return None


def find_cards(machine: Machine) -> list[Card]:
    """List the cards that this process is allowed to use, in CUDA's order.

    A card that needs a driver or a library is listed with its problem. A card that is withheld from the
    process, by CUDA_VISIBLE_DEVICES, a container or a scheduler, is not listed.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return []
    status = machine.driver.cuInit(0) if machine.driver else STUB_LIBRARY
    if machine.driver and status == 0:
        count = _query(machine.driver, "cuDeviceGetCount")
        return [_describe_card(machine.driver, number, machine) for number in range(count)]
    if status == NO_DEVICE and visible is not None:
        return []
    problem = _diagnose_driver(machine, status)
    return [Card("NVIDIA card", problem)] if problem else []


def explain_no_cards(machine: Machine) -> str:
    """Say why `find_cards` found nothing."""
    if "nvidia" not in _list_kernel_drivers(machine):
        return "no NVIDIA card is visible"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "NVIDIA's driver works, but CUDA_VISIBLE_DEVICES names no card that this process may use"
    return (
        "NVIDIA's driver works, but this process may not use any card. Ask your scheduler for one (Slurm: "
        "--gpus=1), give one to the container (Docker: --gpus all), or check the permissions of /dev/nvidia*"
    )


def _diagnose_driver(machine: Machine, status: int) -> str | None:
    """Explain why cuInit failed. Return None if the only cause is that no card is there for this process."""
    if status not in (STUB_LIBRARY, NO_DEVICE):
        return f"NVIDIA's driver did not start (error {status}). If it was just updated, restart the machine"
    kernel_drivers = _list_kernel_drivers(machine) - {"vfio-pci"}  # It lends a card to a virtual machine.
    if kernel_drivers and "nvidia" not in kernel_drivers:
        return f"NVIDIA's driver is not loaded. Install it, and then run {format_install_command('cuda12')}"
    if kernel_drivers and status == STUB_LIBRARY and (machine.root / "dev/nvidiactl").exists():
        return (
            f"NVIDIA's driver is loaded, but its library {DRIVER_LIBRARY} is missing or is only a stub. "
            "Install the driver's libraries, and take CUDA's stubs folder out of LD_LIBRARY_PATH"
        )
    return None


def _list_kernel_drivers(machine: Machine) -> set[str]:
    """Name the Linux drivers that control the NVIDIA cards on the PCI bus. A card without one gives ""."""
    names = set()
    for device in (machine.root / "sys/bus/pci/devices").glob("*"):
        vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
        if vendor.startswith(NVIDIA_PCI_VENDOR) and kind.startswith(DISPLAY_PCI_CLASS):
            link = device / "driver"
            names.add(link.readlink().name if link.is_symlink() else "")
    return names


def _query(driver: CDLL, function: str, *arguments: int) -> int:
    """Call a function of the driver that returns an integer through its first argument."""
    answer = c_int()
    getattr(driver, function)(pointer(answer), *arguments)
    return answer.value


def _describe_card(driver: CDLL, number: int, machine: Machine) -> Card:
    device = _query(driver, "cuDeviceGet", number)
    major = _query(driver, "cuDeviceGetAttribute", CAPABILITY_MAJOR, device)
    minor = _query(driver, "cuDeviceGetAttribute", CAPABILITY_MINOR, device)
    capability = 10 * major + minor

    name = create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    description = name.value.decode()
    if capability < MIN_CUDNN_CAPABILITY:
        description += ", too old for cuDNN"

    driver_cuda = _query(driver, "cuDriverGetVersion") // 1000
    if problem := _find_version_problem(capability, driver_cuda, machine):
        return Card(description, problem, capability)

    uuid, pci_address = create_string_buffer(16), create_string_buffer(32)
    driver.cuDeviceGetUuid_v2(uuid, device)  # Version 2 tells the MIG instances of one card apart.
    driver.cuDeviceGetPCIBusId(pci_address, len(pci_address), device)
    cores = _query(driver, "cuDeviceGetAttribute", MULTIPROCESSOR_COUNT, device)
    return Card(description, None, capability, uuid.raw.hex(), pci_address.value.decode(), cores)


def _find_version_problem(capability: int, driver_cuda: int, machine: Machine) -> str | None:
    """Check that the card, its driver and the installed libraries agree on a version of CUDA.

    `driver_cuda` is the newest version that the driver can run.
    """
    for_card = [version for version, minimum in CUDA_VERSIONS.items() if capability >= minimum.capability]
    if not for_card:
        return f"it is too old for CUDA {min(CUDA_VERSIONS)}. Try device=opencl"
    reason = ""
    if machine.is_windows and capability >= MIN_CUDNN_CAPABILITY:
        for_card, reason = [13], "on Windows, cuDNN's Python package needs CUDA 13, and "

    suitable = [version for version in for_card if version <= driver_cuda]
    installed = machine.installed_cuda
    if installed in suitable:
        return None
    if not suitable:
        needed = CUDA_VERSIONS[for_card[0]].driver
        return (
            f"{reason}its driver runs CUDA {driver_cuda} at most. Install NVIDIA's driver {needed} or later"
        )
    install = format_install_command(f"cuda{suitable[-1]}")
    if installed is None:
        return f"cnnctl's CUDA libraries are not installed. Run {install}"
    uninstall = format_pip_command("uninstall", f"cupy-cuda{installed}x", f"nvidia-cudnn-cu{installed}")
    return (
        f"{reason}the installed libraries are for CUDA {installed}, which cannot be used with this card and "
        f"driver. Run {uninstall} and then {install}"
    )


def explain_broken_cudnn(cause: Exception) -> str:
    install = format_install_command(f"cuda{find_installed_cuda() or min(CUDA_VERSIONS)}")
    return (
        f"cuDNN does not work, and convolutions would be many times slower without it: {cause}\n"
        f"Take any other cuDNN out of the library path, and run {install}\n"
        "Or set device=opencl or device=cpu."
    )
