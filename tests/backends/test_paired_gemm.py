"""The GEMM with Winograd's inner product. Its kernels run on any processor, whichever they are chosen for."""

import numpy as np
import pytest

from cnnctl.backends.base import Algorithm, Unsupported
from cnnctl.backends.cpu import CpuBackend
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry
from cnnctl.kernels.cpu.target import Target
from tests.backends import cases

ZEN_5 = Target("x86_64-unknown-linux-gnu", "znver5", "+avx,+fma,+avx512f,+sse4a,+avx512vp2intersect")
SKYLAKE = Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+fma,+avx512f")
KNOBS = (("cells", 70), ("vectors", 2), ("depth", 64), ("paired", 1))
PIXELS, SOURCES, RESULTS = 70, 115, 53


def multiply(kind, a, b):
    """Return a @ b from the paired kernel of one pass of a 1x1 convolution."""
    channels = (RESULTS, SOURCES) if kind == "backward_data" else (SOURCES, RESULTS)
    conv = cases.convolution(kind, Geometry(1, (1, PIXELS), *channels, (1, 1)), DType.float32, fused=False)
    operands = {"forward": (a, b), "backward_data": (a, b.T), "backward_filter": (a.T, b)}[kind]
    inputs = {tensor: operand.astype(np.float32) for tensor, operand in zip(conv.reads, operands)}
    return cases.execute(CpuBackend(), conv, inputs, Algorithm("1x1", KNOBS))[0].reshape(len(a), -1)


def draw_operands(kind):
    """Draw a sparse positive A, as after a ReLU. Each row of A and each column of B has its own magnitude."""
    rng = np.random.default_rng(0)
    rows, depth = (SOURCES, PIXELS) if kind == "backward_filter" else (PIXELS, SOURCES)
    a = np.maximum(rng.normal(size=(rows, depth)), 0) * 10 ** rng.uniform(-14, 8, (rows, 1))
    return a, rng.normal(size=(depth, RESULTS)) * 10 ** rng.uniform(-14, 8, RESULTS)


def bound_errors(a, b):
    return 2e-6 * np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))


@pytest.mark.parametrize("kind", cases.PASSES)
def test_each_result_is_accurate_at_the_scale_of_its_own_row_and_column(kind):
    a, b = draw_operands(kind)
    a[3], b[:, 5] = 0, 0  # The bound is zero for these, so their results must be exact.
    assert (abs(multiply(kind, a, b) - a @ b) <= bound_errors(a, b)).all()


@pytest.mark.parametrize("kind", ["forward", "backward_data"])
def test_scaling_a_channel_up_and_its_weights_down_costs_no_accuracy(kind):
    a, b = draw_operands(kind)
    scales = np.logspace(-8, 8, SOURCES)
    assert (abs(multiply(kind, a * scales, b / scales[:, None]) - a @ b) <= bound_errors(a, b)).all()


def test_masked_samples_cost_the_filter_gradient_no_accuracy():
    """A short batch is padded with copies of its last sample, whose gradients are zero."""
    x, dy = draw_operands("backward_filter")
    x[:, 10:], dy[10:] = np.tile(x[:, :10], 6), 0
    assert (abs(multiply("backward_filter", x, dy) - x @ dy) <= bound_errors(x[:, :10], dy)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows_in_its_row_and_changes_no_other(value):
    a, b = draw_operands("forward")
    before = multiply("forward", a, b)
    a[7, 20] = value
    after = multiply("forward", a, b)
    assert not np.isfinite(after[7]).any()
    assert np.array_equal(np.delete(after, 7, axis=0), np.delete(before, 7, axis=0))


@pytest.mark.parametrize("kind", cases.PASSES)
def test_a_strided_dilated_convolution_can_be_paired(kind):
    geometry = Geometry(2, (17, 15), 70, 52, (3, 2), (2, 3), (1, 1), (1, 2))
    conv = cases.convolution(kind, geometry, DType.float32, fused=True)
    assert cases.check(CpuBackend(), conv, DType.float32, [Algorithm("direct", KNOBS)])


@pytest.mark.parametrize("kind", cases.PASSES)
@pytest.mark.parametrize(
    ("target", "channels", "paired"), [(ZEN_5, 256, 1), (ZEN_5, 16, 0), (SKYLAKE, 256, 0)]
)
def test_pairing_is_the_default_only_for_long_sums_on_separate_adders(target, channels, paired, kind):
    conv = cases.convolution(kind, Geometry(8, (14, 14), channels, channels, (1, 1)), DType.float32, False)
    first = CpuBackend(target=target).list_algorithms(conv)[0]
    assert dict(first.knobs).get("paired", 0) == paired


@pytest.mark.parametrize("kind", cases.PASSES)
def test_a_dense_layer_is_not_paired_by_default(kind):
    conv = cases.convolution(kind, Geometry(512, (1, 1), 512, 512, (1, 1)), DType.float32, False)
    assert "paired" not in dict(CpuBackend(target=ZEN_5).list_algorithms(conv)[0].knobs)


def test_pinning_direct_gives_a_1x1_convolution_the_plain_gemm():
    conv = cases.convolution("forward", Geometry(8, (14, 14), 256, 256, (1, 1)), DType.float32, False)
    backend = CpuBackend(target=ZEN_5)
    (direct,) = (algorithm for algorithm in backend.list_algorithms(conv) if algorithm.name == "direct")
    assert direct.knobs and "paired" not in dict(direct.knobs)
    with pytest.raises(Unsupported, match="cannot be paired"):
        backend.lower_conv(conv, Algorithm("direct", KNOBS))
