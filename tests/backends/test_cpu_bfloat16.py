"""bfloat16 on the CPU: its rounding, its convolutions, and whole runs."""

from dataclasses import replace

import numpy as np
import pytest

import cnnctl
from cnnctl.backends.cpu import CpuBackend
from cnnctl.backends.cpu.codegen import detect_host_target
from cnnctl.backends.cpu.library import KernelLibrary
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Tensor
from cnnctl.training.storage.checkpoint import read_checkpoint
from tests.backends import cases
from tests.runs import STEPS, Stopper, outcome, write_job

BF16, F32 = DType.bfloat16, DType.float32
HOST = detect_host_target()
WITHOUT_BF16 = replace(HOST, features=HOST.features.replace("+avx512bf16", "-avx512bf16"))


@pytest.fixture(scope="module")
def libraries():
    """The first uses the host's bfloat16 instructions, if it has any. The second emulates them."""
    return [KernelLibrary(HOST), KernelLibrary(WITHOUT_BF16)]


def test_stores_round_to_nearest_even_and_keep_nan(libraries):
    edges = [0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7F800000, 0xFF800000, 0x7F800001, 0xFFFFFFFF]
    bits = np.append(edges, np.random.default_rng(0).integers(1 << 32, size=995)).astype(np.uint32)
    values = (bits | 0x00800000).view(np.float32)  # A kernel may flush denormal numbers, so there are none.
    with np.errstate(all="ignore"):
        wanted = values.astype("bfloat16").astype(np.float32)

    def convert(backend, array, to):
        x = Tensor(array.shape, DType[array.dtype.name])
        op = Map(x.shape, (Store(Tensor(x.shape, to), x.over(x.shape)),))
        return cases.execute(backend, op, {x: array})[0]

    for library in libraries:
        backend = CpuBackend(1, library=library)
        np.testing.assert_array_equal(convert(backend, convert(backend, values, BF16), F32), wanted)


@pytest.mark.parametrize("kind", cases.PASSES)
@pytest.mark.parametrize("name", ["3x3", "depthwise"])
def test_the_first_algorithm_reads_and_writes_bfloat16(name, kind):
    backend, conv = CpuBackend(), cases.between_norms(kind, cases.GEOMETRIES[name], BF16)
    assert cases.check(backend, conv, BF16, backend.list_algorithms(conv)[:1])


def test_a_run_follows_float32_and_repeats_its_bits_after_a_resume_at_another_level(tmp_path):
    def train(folder, *overrides, **settings):
        cnnctl.train(job, ["device=cpu", *overrides], out=tmp_path / folder, **settings)
        return outcome(tmp_path / folder)

    job = write_job(tmp_path)
    narrow, wide = train("narrow", "precision=bfloat16"), train("wide")
    losses = [[line["train_loss"] for line in run[0]] for run in (narrow, wide)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05) and losses[0] != losses[1]
    weight = read_checkpoint(tmp_path / "narrow" / "last.safetensors").tensors["stem.weight"]
    assert weight.dtype == np.float32 and (weight.view(np.uint32) & 0xFFFF).any()

    with pytest.raises(cnnctl.Interrupted):
        train("stopped", "precision=bfloat16", "memory.level=1", watcher=Stopper(STEPS + 1))
    assert train("stopped", "precision=bfloat16", "memory.level=3", resume=True) == narrow
