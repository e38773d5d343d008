import os
import random
from dataclasses import replace

import numpy as np
import pytest

from cnnctl.backends.base import Address, Algorithm, Unsupported
from cnnctl.backends.cpu import CpuBackend
from cnnctl.backends.cpu.codegen import compile_object, detect_host_target
from cnnctl.backends.cpu.heuristics import can_pair
from cnnctl.backends.cpu.library import KernelLibrary
from cnnctl.backends.cpu.scheduler import print_scheduler
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import indices
from cnnctl.graph.maths import maximum, minimum, where
from cnnctl.graph.ops import Geometry, Map, Store
from cnnctl.graph.tensor import Tensor
from cnnctl.kernels.cpu.prefetch import MIN_PREFETCHED_BYTES
from cnnctl.kernels.cpu.stores import MIN_NONTEMPORAL_BYTES
from cnnctl.kernels.cpu.target import Target
from cnnctl.kernels.llvm import print_llvm
from tests.backends import cases

TARGETS = {
    "avx512": Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+fma,+avx512f"),
    "avx2": Target("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma"),
    "sse": Target("x86_64-unknown-linux-gnu", "x86-64", "+sse2"),
    "neon": Target("arm64-apple-darwin", "apple-m1", "+neon"),
}


def random_geometry(rng):
    def pair(*options):
        return rng.choice(options), rng.choice(options)

    kernel, dilation = pair(1, 2, 3, 3, 3, 5, 9), pair(1, 1, 1, 2, 5)
    size = tuple(d * (k - 1) + rng.randint(1, 14) for k, d in zip(kernel, dilation))
    groups, channels = rng.choice([(1, pair(1, 3, 10, 16, 50, 70)), (3, pair(4, 5, 17)), (19, (1, 1))])
    padded = (kernel, pair(1, 1, 1, 2, 3), pair(0, 1, 2), dilation, groups)
    return Geometry(rng.randint(1, 5), size, *(groups * each for each in channels), *padded)


def random_case(seed, backend):
    """Draw a convolution and an algorithm for it. Small knobs make every loop run several times."""
    rng = random.Random(seed)
    conv = cases.convolution(cases.PASSES[seed % 3], random_geometry(rng), DType.float32, rng.random() < 0.7)
    supported = [algorithm for algorithm in backend.list_algorithms(conv) if algorithm.knobs]
    algorithm = rng.choice([supported[0], rng.choice(supported)])
    knobs = dict(algorithm.knobs, cells=rng.choice([3, 7, 20, 64]))
    if algorithm.name != "depthwise":
        knobs |= {"vectors": rng.randint(1, 3), "repack": rng.randint(0, 1)}
    if algorithm.name not in ("depthwise", "im2col"):
        knobs["depth"] = rng.choice([16, 32])
    knobs["paired"] = int(can_pair(conv, algorithm.name) and rng.random() < 0.5)
    return conv, replace(algorithm, knobs=tuple(knobs.items()))


@pytest.mark.parametrize("seed", range(32))
def test_random_convolutions_at_each_vector_width(seed):
    backend = CpuBackend(threads=5, target=list(TARGETS.values())[seed % 4])
    conv, algorithm = random_case(seed, backend)
    assert cases.check(backend, conv, DType.float32, [algorithm])


@pytest.mark.parametrize("kind", cases.PASSES)
@pytest.mark.parametrize(
    ("geometry", "name"),
    [
        (Geometry(3, (23, 17), 16, 24, (3, 3), padding=(5, 1), dilation=(5, 3)), "winograd"),
        (Geometry(2, (1, 90), 16, 24, (1, 15), padding=(0, 7)), "winograd"),
        (Geometry(2, (14, 15), 12, 12, (13, 13), padding=(6, 6), groups=12), "depthwise"),
    ],
    ids=["dilated", "long", "large depthwise"],
)
def test_wide_windows_get_a_fast_algorithm(geometry, name, kind):
    backend, conv = CpuBackend(), cases.convolution(kind, geometry, DType.float32, fused=True)
    first = backend.list_algorithms(conv)[0]
    assert first.name.startswith(name) and cases.check(backend, conv, DType.float32, [first])


@pytest.mark.parametrize("kind", ["forward", "backward_filter"])
@pytest.mark.parametrize(
    ("geometry", "target"),
    [
        (Geometry(2, (45, 40), 4, 40, (7, 6), (2, 2), (3, 1)), "avx2"),
        (Geometry(3, (9, 21), 1, 5, (2, 5), (1, 2)), "avx512"),
    ],
)
def test_winograd_folds_a_strided_first_layer(geometry, target, kind):
    backend, conv = CpuBackend(16, TARGETS[target]), cases.convolution(kind, geometry, DType.float32, True)
    (algorithm,) = (each for each in backend.list_algorithms(conv) if each.name == "winograd_4x4")
    assert dict(algorithm.knobs)["folded"] and cases.check(backend, conv, DType.float32, [algorithm])


@pytest.mark.parametrize("seed", range(16))
def test_random_reductions_at_each_vector_width(seed):
    rng = random.Random(seed)
    outer = [rng.choice([1, 2, 7, 19, 40]) for _ in range(rng.randint(0, 2))]
    shape = (*outer, rng.choice([3, 301, 1]))
    x, to = Tensor(shape, DType.float32).over(shape), tuple(rng.choice([1, size]) for size in shape)
    stores = (Store(Tensor(to, DType.float32), x * x, "sum"), Store(Tensor(to, DType.float32), x - 9, "max"))
    backend = CpuBackend(target=list(TARGETS.values())[seed % 4])
    assert cases.check(backend, Map(shape, stores), DType.float32)


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_compile_for_other_processors(name):
    target = TARGETS[name]
    backend = CpuBackend(target=target)
    conv = cases.convolution("forward", cases.GEOMETRIES["3x3"], DType.float32, fused=True)
    launches = backend.lower_conv(conv, Algorithm("winograd_4x4"))
    launches += backend.lower_map(cases.MAPS["erf"](DType.float32))
    sources = [print_llvm(launch.kernel.trace(), "kernel") for launch in launches]
    assert f"<{target.count_lanes(DType.float32)} x float>" in sources[1]
    for source in [*sources, print_scheduler(target, "kernel")]:
        assert b"kernel" in compile_object(source, target)


@pytest.mark.parametrize("kind", cases.PASSES)
@pytest.mark.parametrize(("kernel", "groups"), [((1, 1), 1), ((3, 1), 8)])
def test_bits_do_not_depend_on_threads(kernel, groups, kind):
    """The case is large enough to prefetch, and for the two thread counts to cut the channels differently."""
    channels = 120 if groups == 1 else 128
    geometry = Geometry(4, (34, 34), channels, channels, kernel, groups=groups)
    conv = cases.convolution(kind, geometry, DType.float32, fused=True)
    assert conv.reads[0].nbytes >= MIN_PREFETCHED_BYTES
    inputs, algorithm = cases.random_inputs(conv), CpuBackend().list_algorithms(conv)[0]
    one, many = (cases.execute(CpuBackend(threads), conv, inputs, algorithm) for threads in (1, 48))
    assert all(map(np.array_equal, one, many))
    assert cases.check(CpuBackend(1), conv, DType.float32, [algorithm])


@pytest.mark.parametrize(("left", "right"), [(32, 32), (11, 53), (16, 45), (8, 24), (3, 13)])
def test_large_maps_use_nontemporal_stores_only_where_aligned(left, right):
    """With AVX-512 or AVX2, the last cases have a part with one whole vector, and so no loop over it."""
    rows = MIN_NONTEMPORAL_BYTES // (4 * (left + right)) + 1
    a, b = Tensor((rows, left), DType.float32), Tensor((rows, right), DType.float32)
    shape = (rows, left + right)
    n, c = indices(shape)
    value = where(c < left, a.at(n, minimum(c, left - 1)), b.at(n, maximum(c - left, 0)))
    assert cases.check(CpuBackend(), Map(shape, (Store(Tensor(shape, DType.float32), value),)), DType.float32)


def test_a_large_map_may_store_while_it_reduces_over_fewer_channels_than_a_vector():
    shape = (MIN_NONTEMPORAL_BYTES // 12 + 1, 3)
    value = Tensor(shape, DType.float32).over(shape) * 2
    stores = (
        Store(Tensor(shape, DType.float32), value),
        Store(Tensor((shape[0], 1), DType.float32), value, "sum"),
    )
    assert cases.check(CpuBackend(), Map(shape, stores), DType.float32)


def test_each_launch_waits_for_the_one_before_over_many_steps():
    backend, shape = CpuBackend(threads=8), (40, 1000)
    a, b = Tensor(shape, DType.int32), Tensor(shape, DType.int32)
    n, i = a.over(shape).args
    ops = [Map(shape, (Store(to, source.at(39 - n, i) + 1),)) for source, to in ((a, b), (b, a))]
    buffers = {tensor: backend.allocate(tensor.nbytes) for tensor in (a, b)}
    launches = [launch for op in ops for launch in backend.lower_map(op)]
    executable = backend.link(launches, lambda tensor: Address(buffers[tensor], 0))
    for count in (1, 0, 300, 2):
        executable.run(count)
    assert len(executable.profile()) == 2
    assert (buffers[a].view(np.int32) == 2 * 304).all()


def test_denormals_are_flushed_in_kernels_only():
    x, tiny = Tensor((9,), DType.float32), np.full(9, 1e-30, np.float32)
    op = Map((9,), (Store(Tensor((9,), DType.float32), x.over((9,)) * 1e-10),))
    assert not cases.execute(CpuBackend(), op, {x: tiny})[0].any()
    assert (tiny * np.float32(1e-10)).all()


def test_a_damaged_or_unwritable_cache_does_no_harm(tmp_path, monkeypatch):
    spec = CpuBackend().lower_map(cases.MAPS["scalar"](DType.float32))[0].kernel
    monkeypatch.setenv("CNNCTL_CACHE", str(tmp_path))
    KernelLibrary(detect_host_target()).load_kernels([spec], 1)
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    KernelLibrary(detect_host_target()).load_kernels([spec], 1)
    assert path.read_bytes() == whole
    monkeypatch.setenv("CNNCTL_CACHE", os.fspath(path / "below a file"))
    assert KernelLibrary(detect_host_target()).load_kernels([spec], 1)[0].address


@pytest.mark.parametrize(
    ("algorithm", "cause"),
    [
        (Algorithm("fft"), "algorithms are direct"),
        (Algorithm("depthwise"), "one filter per channel"),
        (Algorithm("direct", (("cells", 9), ("colour", 1))), "no knob colour"),
        (Algorithm("winograd_4x4", (("cells", 9), ("rows", 8))), "larger tile"),
    ],
)
def test_unsupported_algorithms_say_why(algorithm, cause):
    conv = cases.convolution("forward", cases.GEOMETRIES["3x3"], DType.float32, fused=False)
    with pytest.raises(Unsupported, match=cause):
        CpuBackend().lower_conv(conv, algorithm)


def test_an_algorithm_that_is_pinned_by_name_has_the_variants_of_its_default_knobs():
    backend = CpuBackend(target=TARGETS["avx2"])
    conv = cases.convolution("forward", Geometry(2, (5, 5), 8, 40, (1, 1)), DType.float32, fused=False)
    listed = backend.list_algorithms(conv)[0]
    variants = backend.list_variants(conv, Algorithm("direct"))
    assert listed.name == "1x1" and variants
    assert [each.knobs for each in variants] == [each.knobs for each in backend.list_variants(conv, listed)]
