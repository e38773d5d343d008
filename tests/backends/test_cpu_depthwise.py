import random
from dataclasses import replace

import numpy as np
import pytest

from cnnctl.backends.base import Algorithm
from cnnctl.backends.cpu import CpuBackend
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry
from tests.backends import cases
from tests.backends.test_cpu import TARGETS


def draw_geometry(rng):
    """Strides may exceed the kernel, and the padding may exceed it too."""

    def pair(*options):
        return rng.choice(options), rng.choice(options)

    kernel, dilation, channels = pair(1, 2, 3, 3, 5, 7), pair(1, 1, 1, 2, 3), rng.choice([2, 19, 32, 150])
    size = tuple(d * (k - 1) + rng.choice([1, 2, 7, 30]) for k, d in zip(kernel, dilation))
    window = (kernel, pair(1, 1, 2, 2, 3), pair(0, 1, 2, 3), dilation)
    return Geometry(rng.randint(1, 3), size, channels, channels, *window, groups=channels)


def between_norms(kind, geometry):
    """Build a pass with all that training fuses. The data gradient also computes the filter gradient."""
    return cases.between_norms(kind, geometry, DType.float32, extra=kind == "backward_data")


@pytest.mark.parametrize("seed", range(16))
def test_random_layers_at_each_vector_width(seed):
    rng = random.Random(seed)
    backend = CpuBackend(threads=3, target=rng.choice(list(TARGETS.values())))
    conv = between_norms((*cases.PASSES, "backward_data")[seed % 4], draw_geometry(rng))
    algorithm = Algorithm("depthwise", (("cells", rng.choice([1, 4, 9, 40])),))
    assert cases.check(backend, conv, DType.float32, [algorithm])


def test_a_large_layer_gives_the_same_bits_on_any_number_of_threads_and_when_unpaired():
    """It is large enough to be prefetched, and to be cut along its rows, its columns and its channels."""
    conv = between_norms("backward_data", Geometry(2, (45, 41), 80, 80, (3, 3), padding=(1, 1), groups=80))
    inputs, algorithm = cases.random_inputs(conv), Algorithm("depthwise")
    one, many = (cases.execute(CpuBackend(threads), conv, inputs, algorithm) for threads in (1, 16))
    alone = cases.execute(CpuBackend(), replace(conv, filter_gradient=None), inputs, algorithm)
    assert all(map(np.array_equal, one, many)) and np.array_equal(one[0], alone[0])
    assert cases.check(CpuBackend(), conv, DType.float32, [algorithm])
