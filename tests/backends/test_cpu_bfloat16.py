"""bfloat16 on the CPU: its rounding, its convolutions, and whole runs."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

import cnnctl
from cnnctl.backends.base import Algorithm
from cnnctl.backends.cpu import CpuBackend, codegen
from cnnctl.backends.cpu.codegen import compile_object, detect_host_target
from cnnctl.backends.cpu.library import KernelLibrary
from cnnctl.compiler.autotune.problems import Pin, ProblemSet
from cnnctl.compiler.autotune.selection import AlgorithmLimits, AlgorithmSelector
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry, Map, Store
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.llvm import print_llvm
from cnnctl.training.storage.checkpoint import read_checkpoint
from tests.backends import cases
from tests.backends.test_cpu import TARGETS, random_geometry
from tests.runs import STEPS, Stopper, outcome, write_job

BF16, F32 = DType.bfloat16, DType.float32
HOST = detect_host_target()
ZEN = Target("x86_64-unknown-linux-gnu", "znver4", "+avx,+fma,+sse4a,+avx512f,+avx512bf16")
XEON = Target(ZEN.triple, "sapphirerapids", "+avx,+fma,+avx512f,+avx512bf16,+amx-tile,+amx-bf16")
TILERELEASE = bytes.fromhex("c4e27849c0")  # This is the machine code of that instruction.
WITHOUT_BF16 = replace(HOST, features=re.sub(r"\+(avx512bf16|amx-bf16)", r"-\1", HOST.features))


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


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("name", ["direct_bf16", "amx"])
def test_random_convolutions_of_pairs_are_exact(libraries, name, seed):
    """The inputs are small whole numbers, so that no rounding hides a term that is missing or misplaced."""
    rng, kind = random.Random(seed), cases.PASSES[seed % 3]
    g = replace(random_geometry(rng), groups=1)
    if name == "amx":
        g = replace(g, in_channels=g.in_channels + 4, out_channels=g.out_channels + 4)
    conv = cases.mixed(kind, g, BF16)
    conv = conv.retarget({conv.writes[0]: Tensor(conv.shape, F32)})
    inputs = {tensor: np.round(2 * values) for tensor, values in cases.random_inputs(conv).items()}
    (expected,) = cases.execute(cases.Reference(), conv, inputs, Algorithm("direct"))
    knobs = {"cells": rng.choice([7, 64]), "vectors": rng.randint(1, 3), "depth": 16, "repack": seed % 2}
    algorithm = Algorithm(name, tuple(knobs.items()))
    (result,) = cases.execute(CpuBackend(3, XEON, libraries[seed // 3 % 2]), conv, inputs, algorithm)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("kind", cases.PASSES)
def test_the_emulation_gives_the_bits_of_the_instructions(libraries, kind):
    conv = cases.between_norms(kind, Geometry(3, (5, 6), 35, 37, (1, 1)), BF16)
    native, emulated = (CpuBackend(1, ZEN, library) for library in libraries)
    algorithm, inputs = native.list_algorithms(conv)[0], cases.random_inputs(conv)
    assert algorithm.name == "direct_bf16" and cases.check(emulated, conv, BF16, [algorithm])
    results = [cases.execute(backend, conv, inputs, algorithm) for backend in (native, emulated)]
    assert all(map(np.array_equal, *results))


@pytest.mark.parametrize("kind", cases.PASSES)
def test_amx_fuses_and_compiles_to_its_instructions(kind):
    backend, conv = CpuBackend(1, XEON), cases.between_norms(kind, Geometry(3, (5, 7), 35, 37, (1, 1)), BF16)
    (algorithm,) = (each for each in backend.list_algorithms(conv) if each.name == "amx")
    assert cases.check(backend, conv, BF16, [algorithm])
    sources = [print_llvm(each.kernel.trace(), "k", XEON) for each in backend.lower_conv(conv, algorithm)]
    (source,) = (source for source in sources if "tdpbf16ps" in source)
    assert TILERELEASE in compile_object(source, XEON)


@pytest.mark.parametrize("is_allowed", [True, False])
def test_amx_counts_only_if_the_system_allows_it(monkeypatch, is_allowed):
    monkeypatch.setattr(codegen, "Target", lambda *_: XEON)
    monkeypatch.setattr(codegen, "_request_amx", lambda: is_allowed)
    assert detect_host_target().has_amx == is_allowed


def test_amx_is_chosen_only_by_a_pin_even_if_nothing_else_fits(monkeypatch):
    def select(pins):
        (problem,) = ProblemSet([conv], pins, list).problems
        return selector.select(problem).algorithm.name

    conv = cases.mixed("forward", Geometry(2, (5, 5), 32, 32, (1, 1)), BF16)
    selector = AlgorithmSelector(CpuBackend(1, XEON), BF16, AlgorithmLimits(workspace=1))
    monkeypatch.setattr(selector, "count_workspace", lambda _, choice: 2 * (choice.algorithm.name != "amx"))
    assert select({("", "forward"): Pin("amx")}) == "amx"
    with pytest.raises(cnnctl.InputError, match="no algorithm may run"):
        select({})


def test_pairs_are_the_default_only_where_they_are_faster():
    def choose(target, geometry, dtype=BF16):
        return CpuBackend(target=target).list_algorithms(cases.mixed("forward", geometry, dtype))[0].name

    pointwise = Geometry(16, (28, 28), 128, 128, (1, 1))
    assert choose(ZEN, pointwise) == "direct_bf16"
    assert choose(ZEN, pointwise, F32) == choose(XEON, pointwise) == "1x1"
    assert choose(ZEN, replace(pointwise, kernel=(3, 3))).startswith("winograd")


@pytest.mark.parametrize("target", [ZEN, *TARGETS.values()], ids=lambda target: target.cpu)
def test_kernels_compile_for_other_processors(target):
    backend = CpuBackend(target=target)
    conv = cases.mixed("backward_filter", cases.GEOMETRIES["strided 1x1"], BF16)
    launches = backend.lower_conv(conv, backend.list_algorithms(conv)[0])
    launches += backend.lower_map(cases.MAPS["steps"](BF16))
    sources = [print_llvm(launch.kernel.trace(), "kernel", target) for launch in launches]
    assert ("dpbf16ps" in sources[0]) == (target is ZEN)
    assert not any(b"bf2" in compile_object(source, target) for source in sources)  # as in __truncsfbf2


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
    assert train("stopped", "memory.level=3", resume=True) == narrow  # `auto` keeps the run's precision.
