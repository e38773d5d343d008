import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(request):
    """Kernels compiled by one test run serve the next, but never mix with the user's."""
    os.environ["CNNCTL_CACHE"] = str(request.config.cache.mkdir("cnnctl"))


@pytest.fixture(params=["cpu"])
def device(request):
    """Each device that runs generated kernels."""
    return request.param
