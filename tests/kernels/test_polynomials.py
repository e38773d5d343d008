import math

import numpy as np
import pytest

from cnnctl.backends.cpu import CpuBackend
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import apply
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Tensor
from tests.backends.cases import execute

MAGNITUDES = np.concatenate([np.geomspace(1e-30, 80, 20_000), np.linspace(0, 10, 20_000)])


def evaluate(name, x):
    source = Tensor(x.shape, DType.float32)
    op = Map(x.shape, (Store(Tensor(x.shape, DType.float32), apply(name, source.over(x.shape))),))
    return execute(CpuBackend(), op, {source: x})[0]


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
    with np.errstate(all="ignore"):
        actual, expected = evaluate(name, x), exact(x.astype(np.float64))
    np.testing.assert_allclose(actual, expected, rtol=tolerance)
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=1e-7)


def test_gelu_and_its_derivative_stay_close_far_into_their_tails():
    x = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan, 1e30, -1e30]]).astype(np.float32)
    exact = x.astype(np.float64)
    cdf = np.vectorize(math.erfc)(-exact / math.sqrt(2)) / 2
    density = np.exp(-exact * exact / 2) / math.sqrt(2 * math.pi)
    np.testing.assert_allclose(evaluate("gelu", x), exact * cdf, rtol=5e-7, atol=1.5e-6)
    np.testing.assert_allclose(evaluate("gelu_derivative", x), cdf + exact * density, rtol=0, atol=3e-7)
