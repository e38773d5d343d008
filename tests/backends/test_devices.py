"""Choosing a device, on machines made up of a stand-in driver and a folder for the PCI bus."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from cnnctl.backends import devices
from cnnctl.backends.cuda import driver
from cnnctl.backends.devices import list_devices, open_backend
from cnnctl.errors import InputError


def answering(answer):
    def function(pointer, *arguments):
        pointer.contents.value = answer(*arguments)

    return function


def nvidia_driver(capabilities, version=13000, status=0):
    return SimpleNamespace(
        cuInit=lambda _: status,
        cuDriverGetVersion=answering(lambda: version),
        cuDeviceGetCount=answering(lambda: len(capabilities)),
        cuDeviceGet=answering(lambda number: number),
        cuDeviceGetAttribute=answering(lambda part, n: divmod(capabilities[n], 10)[part == driver.MINOR]),
        cuDeviceGetName=lambda name, *_: setattr(name, "value", b"Model X"),
    )


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def build(library=None, installed=None, bus=()):
        def load(_):
            if library is None:
                raise OSError
            return library

        for slot, (vendor, kind) in enumerate(bus):
            (tmp_path / str(slot)).mkdir()
            (tmp_path / str(slot) / "vendor").write_text(f"{vendor}\n")
            (tmp_path / str(slot) / "class").write_text(f"{kind}\n")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(driver, "CDLL", load)
        monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr(driver, "installed_cuda", lambda: installed)
        monkeypatch.setattr(devices, "GPU_FILES", [])

    return build


@pytest.mark.parametrize(
    ("parts", "remedy"),
    [
        ({"bus": [("0x10de", "0x030200")]}, "driver is not loaded"),
        ({"library": nvidia_driver([], status=803)}, "error 803"),
        ({"library": nvidia_driver([90])}, r"pip install .*\[cuda13\]"),
        ({"library": nvidia_driver([61])}, r"pip install .*\[cuda12\]"),
        ({"library": nvidia_driver([90], 12040), "installed": 13}, r"uninstall cupy-cuda13x.*\[cuda12\]"),
        ({"library": nvidia_driver([86], 11080), "installed": 12}, "driver 525 or later"),
        ({"library": nvidia_driver([35]), "installed": 12}, "too old"),
    ],
)
@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_an_unusable_card_is_never_hidden(machine, parts, remedy, name):
    machine(**parts)
    with pytest.raises(InputError, match=f"{remedy}.*\n.*device=cpu"):
        open_backend(name)


def test_cards_are_listed_and_auto_takes_the_first_usable(machine):
    machine(nvidia_driver([61, 90]), installed=13)
    old, new = (device for device in list_devices() if device.name.startswith("cuda"))
    assert (old.name, new) == ("cuda", devices.Device("cuda:1", "Model X")) and "cuda12" in old.problem
    assert old.description == "Model X, too old for cuDNN"
    assert devices.automatic_choice() == "cuda:1"
    with pytest.raises(InputError, match="There is no cuda:2"):
        open_backend("cuda:2")


def test_other_chips_and_hidden_cards_leave_the_cpu(machine, monkeypatch):
    machine(bus=[("0x10de", "0x040300"), ("0x8086", "0x030000")])
    assert open_backend("auto").name == "cpu"
    with pytest.raises(InputError, match="no NVIDIA card is visible"):
        open_backend("cuda")
    machine(nvidia_driver([90]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert open_backend("auto").name == "cpu"


@pytest.mark.parametrize(
    ("kinds", "chosen"), [(["CPU"], "cpu"), (["CPU", "integrated"], "cpu"), (["CPU", "GPU"], "opencl")]
)
def test_auto_takes_only_a_discrete_opencl_card(machine, monkeypatch, tmp_path, kinds, chosen):
    cl = pytest.importorskip("pyopencl")
    usable = {"available": True, "compiler_available": True, "version": "OpenCL 3.0"}
    types = {"CPU": cl.device_type.CPU, "integrated": cl.device_type.GPU, "GPU": cl.device_type.GPU}
    found = [SimpleNamespace(type=types[k], host_unified_memory=k != "GPU", **usable) for k in kinds]
    machine()
    monkeypatch.setattr(devices, "GPU_FILES", [tmp_path])
    monkeypatch.setattr(cl, "get_platforms", lambda: [SimpleNamespace(get_devices=lambda: found)])
    assert devices.automatic_choice() == chosen


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(InputError, match=r"pip install .*\[opencl\]"):
        open_backend("opencl")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "opencl:99", "cpu:0"])
def test_names_that_are_no_device(name):
    with pytest.raises(InputError, match=r"[Ss]et device"):
        open_backend(name)


def test_the_cpu_imports_nothing_of_a_gpus():
    script = "import sys, cnnctl.backends.devices as d; d.open_backend('cpu'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "cnnctl.backends.cpu" in modules
    assert not [m for m in modules if re.search(r"cupy|opencl|ml_dtypes|cnnctl.*(gpu|cuda)", m)]
