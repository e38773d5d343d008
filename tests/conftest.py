import os

import pytest
from hypothesis import settings

from cnnctl.backends.devices import list_devices

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(request):
    """Kernels compiled by one test run serve the next, but never mix with the user's."""
    os.environ["CNNCTL_CACHE"] = str(request.config.cache.mkdir("cnnctl"))
    os.environ["XDG_CACHE_HOME"] = str(request.config.cache.mkdir("libraries"))  # PoCL's and pyopencl's


@pytest.fixture(scope="session")
def problems(private_cache):
    """Why each device cannot be used here, if it cannot."""
    return {device.name: device.problem for device in list_devices()}


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request, problems):
    """Each device that runs the GPU kernels. With no card, PoCL runs OpenCL's on the CPU."""
    return usable(request.param, problems)


@pytest.fixture(params=["cpu", "opencl", "cuda"])
def device(request, problems):
    """Each device that runs generated kernels."""
    return usable(request.param, problems)


def usable(device, problems):
    if problems[device]:
        pytest.skip(problems[device])
    return device
