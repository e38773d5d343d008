"""The CPU's kernels that compute a layer's data gradient and filter gradient together."""

import numpy as np
import pytest

import cnnctl
from cnnctl.backends.base import Algorithm
from cnnctl.backends.cpu import CpuBackend
from cnnctl.graph.dtypes import DType
from cnnctl.graph.fusion import Fusion
from cnnctl.graph.ops import Geometry
from cnnctl.kernels.cpu.target import Target
from tests.backends import cases
from tests.backends.test_cpu import TARGETS
from tests.runs import Stopper, outcome

PAIRED = Algorithm("1x1", (("cells", 100), ("vectors", 2), ("depth", 64), ("paired", 1)))
CASES = {
    "1x1": (Geometry(3, (27, 29), 150, 21, (1, 1)), Algorithm("1x1")),
    "paired": (Geometry(3, (27, 29), 150, 70, (1, 1)), PAIRED),
    "strided 1x1": (Geometry(3, (53, 58), 5, 19, (1, 1), (2, 2)), Algorithm("1x1")),
    "direct": (Geometry(3, (57, 90), 3, 18, (3, 2), (2, 3), (4, 0), (2, 1)), Algorithm("direct")),
    "grouped": (Geometry(3, (53, 58), 48, 96, (3, 3), (2, 2), (1, 1), groups=6), Algorithm("direct")),
    "winograd": (Geometry(3, (27, 29), 70, 21, (3, 3), padding=(1, 0)), Algorithm("winograd_4x4")),
    "strided winograd": (
        Geometry(3, (53, 31), 9, 20, (5, 3), (2, 1), (2, 2), (1, 2)),
        Algorithm("winograd_3x3"),
    ),
    "grouped winograd": (
        Geometry(3, (27, 29), 40, 48, (3, 3), padding=(1, 1), groups=4),
        Algorithm("winograd_4x4"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_both_gradients_are_right_and_do_not_depend_on_threads(name):
    geometry, algorithm = CASES[name]
    target = list(TARGETS.values())[list(CASES).index(name) % 2]
    conv = cases.between_norms("backward_data", geometry, DType.float32, extra=True)
    assert cases.check(CpuBackend(48, target), conv, DType.float32, [algorithm])
    inputs = cases.random_inputs(conv)
    one, many = (cases.execute(CpuBackend(threads, target), conv, inputs, algorithm) for threads in (1, 48))
    assert all(map(np.array_equal, one, many))


@pytest.mark.parametrize(("size", "channels", "is_fused"), [(56, 64, True), (56, 512, False), (4, 64, False)])
def test_only_large_feature_maps_with_small_filters_are_fused(size, channels, is_fused):
    conv = cases.mixed("backward_data", Geometry(8, (size, size), channels, channels, (1, 1)), DType.float32)
    assert (Fusion.FILTER_GRADIENT in CpuBackend().declare_fusion(conv)["1x1"]) == is_fused


JOB = """\
device: cpu
threads: 1
data: {train: images.npz, val: none}
model:
  layers:
    - {type: conv, channels: 96, kernel: 1}
    - batch_norm
    - relu
    - {type: conv, name: wide, channels: 96, kernel: 1}
    - relu
    - {type: conv, channels: 16}
    - global_avg_pool
    - {type: dense, units: classes}
optimizer: adamw
train: {epochs: 2, batch_size: 8, checkpoint_every: 1.0e-9}
"""


def test_a_paired_and_fused_run_has_the_same_bits_at_any_level_and_after_a_stop(tmp_path, monkeypatch):
    """Each epoch ends with a short batch."""
    monkeypatch.setattr(Target, "has_separate_adders", True)
    images = np.random.default_rng(0).integers(0, 256, (11, 16, 16, 3), np.uint8)
    np.savez(tmp_path / "images.npz", x=images, y=np.arange(11) % 2)
    (job := tmp_path / "job.yaml").write_text(JOB)
    first = cnnctl.train(job, ["memory.level=1"], out=tmp_path / "first").folder
    record = (first / "algorithms.json").read_text()
    assert "paired" in record and "filter_gradient" in record
    with pytest.raises(cnnctl.Interrupted):
        cnnctl.train(job, ["memory.level=3"], out=tmp_path / "second", watcher=Stopper(1))
    second = cnnctl.train(job, ["memory.level=2", "threads=5"], out=tmp_path / "second", resume=True).folder
    assert outcome(second) == outcome(first)
