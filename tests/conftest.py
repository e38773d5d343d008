import os

import pytest
from hypothesis import settings

# OpenBLAS's threads spin while they wait for each other, which is very slow beside other tests. NumPy reads
# this when it is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Both libraries send usage data, unless these are set before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(request):
    """Kernels that one test run compiles serve the next, but never mix with the user's."""
    os.environ["CNNCTL_CACHE"] = str(request.config.cache.mkdir("cnnctl"))
    os.environ["XDG_CACHE_HOME"] = str(request.config.cache.mkdir("libraries"))  # for PoCL and pyopencl


@pytest.fixture(scope="session")
def problems(private_cache):
    """Maps each device to the reason why it cannot be used here, if there is one."""
    from cnnctl.backends.devices import list_devices

    return {device.name: device.problem for device in list_devices()}


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request, problems):
    """Each device that runs the GPU kernels. With no card, PoCL runs OpenCL's on the CPU."""
    return skip_if_unusable(request.param, problems)


@pytest.fixture(params=["cpu", "opencl", "cuda"])
def device(request, problems):
    """Each device that runs generated kernels."""
    return skip_if_unusable(request.param, problems)


def skip_if_unusable(device, problems):
    if problems[device]:
        pytest.skip(problems[device])
    return device
