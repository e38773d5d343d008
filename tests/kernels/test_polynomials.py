import math

import numpy as np
import pytest

from cnnctl.backends.cpu import CpuBackend
from cnnctl.graph import maths
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Tensor
from tests.backends.cases import execute

MAGNITUDES = np.concatenate([np.geomspace(1e-30, 80, 20_000), np.linspace(0, 10, 20_000)])


@pytest.mark.parametrize(
    ("name", "exact", "tolerance"),
    [
        ("exp", np.exp, 5e-7),
        ("log", np.log, 5e-7),
        ("tanh", np.tanh, 5e-7),
        ("erf", np.vectorize(math.erf), 5e-7),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 5e-6),
    ],
)
def test_relative_error_and_special_values(name, exact, tolerance):
    x = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.inf, -np.inf, np.nan, 1e30, -1e30]]).astype(np.float32)
    source = Tensor(x.shape, DType.float32)
    op = Map(x.shape, (Store(Tensor(x.shape, DType.float32), getattr(maths, name)(source.over(x.shape))),))
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
    (actual,) = execute(CpuBackend(), op, {source: x})
    np.testing.assert_allclose(actual, expected, rtol=tolerance)
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=1e-7)
