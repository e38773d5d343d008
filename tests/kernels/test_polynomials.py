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
    ("name", "exact"), [("exp", np.exp), ("log", np.log), ("tanh", np.tanh), ("erf", np.vectorize(math.erf))]
)
def test_relative_error_and_special_values(name, exact):
    x = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.inf, -np.inf, np.nan, 1e30, -1e30]]).astype(np.float32)
    source = Tensor(x.shape, DType.float32)
    op = Map(x.shape, (Store(Tensor(x.shape, DType.float32), getattr(maths, name)(source.over(x.shape))),))
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
    np.testing.assert_allclose(execute(CpuBackend(), op, {source: x})[0], expected, rtol=5e-7)
