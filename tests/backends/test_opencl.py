from dataclasses import replace

import pytest

from cnnctl.backends.devices import open_backend
from cnnctl.errors import InputError, RunError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry
from cnnctl.units import format_bytes
from tests.backends import cases

cl = pytest.importorskip("pyopencl")
executable = pytest.importorskip("cnnctl.backends.opencl.executable")
pytestmark = pytest.mark.parametrize("gpu", ["opencl"], indirect=True)


def test_a_launch_that_is_split_gives_the_same_results(gpu):
    backend, op = open_backend(gpu), cases.MAPS["long"](DType.float32)
    (launch,) = backend.lower_map(op)
    costly = replace(launch.kernel, operations=4 * executable.MAX_BATCH_OPERATIONS)
    backend.lower_map = lambda op: [replace(launch, kernel=costly)]
    assert len(executable.split_launch(None, costly)) > 3
    assert cases.check(backend, op, DType.float32)


@pytest.mark.parametrize("kind", cases.PASSES)
def test_no_dispatch_of_a_huge_convolution_is_long(gpu, kind):
    geometry = Geometry(256, (224, 224), 256, 256, (3, 3), padding=(1, 1))
    backend, conv = open_backend(gpu), cases.convolution(kind, geometry, DType.float32, False)
    spec = backend.lower_conv(conv, backend.list_algorithms(conv)[0])[0].kernel
    dispatches = executable.split_launch(None, spec)
    assert len(dispatches) >= geometry.flops / 2 / executable.MAX_BATCH_OPERATIONS
    assert sum(dispatch.arguments[1][0] for dispatch in dispatches) == spec.groups * spec.threads


def test_a_buffer_above_the_devices_limit_is_refused(gpu):
    backend = open_backend(gpu)
    with pytest.raises(
        InputError, match=rf"one buffer.*allows {format_bytes(backend.largest_buffer)}.*micro_batch"
    ):
        backend.allocate(backend.largest_buffer + 1)


def test_running_out_of_memory_names_a_remedy(gpu, monkeypatch):
    def full(*_):
        code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
        raise cl.MemoryError(cl._cl._ErrorRecord(routine="clEnqueueFillBuffer", code=code, msg=""))

    monkeypatch.setattr(cl, "enqueue_fill_buffer", full)
    with pytest.raises(RunError, match=r"no memory left for another 1000 bytes.*micro_batch"):
        open_backend(gpu).allocate(1000)
