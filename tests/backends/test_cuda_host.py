"""The CUDA back end's memory, launches, graphs and cuDNN plans, run against stand-ins for its libraries."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from cnnctl.backends.base import Address, Algorithm, Unsupported
from cnnctl.backends.devices import open_backend
from cnnctl.errors import InputError, RunError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Map, Store
from cnnctl.graph.tensor import Tensor
from tests.backends import cases

stand_ins = pytest.importorskip("tests.backends.stand_ins")
BF16, F32 = DType.bfloat16, DType.float32


def strided(dtype=BF16):
    return cases.convolution("forward", cases.GEOMETRIES["strided"], dtype, False)


def test_runs_replay_graphs_and_a_profile_is_one_of_them(card):
    backend, counter = open_backend("cuda"), Tensor((), DType.int32)
    address = Address(backend.allocate(8), 4)
    launches = backend.lower_map(Map((), (Store(counter, counter.at() + 1),)))
    twice = backend.link(launches * 2, lambda _: address)
    twice.run(20)
    assert card.replays == 2 + 3  # of eight runs, and of one
    assert [seconds > 0 for seconds in twice.profile()] == [True, True]
    assert backend.read(Address(address.buffer, 0), 8).view(np.int32).tolist() == [0, 42]


def test_what_runs_aside_ends_before_its_bytes_are_reused(card):
    """Its source is overwritten under another name, as in a pool, and then its result is read."""
    backend, (source, result, reused, other) = (
        open_backend("cuda"),
        (Tensor((), DType.int32) for _ in range(4)),
    )
    steps = [(source, source), (result, source), (other, other), (reused, other), (other, result)]
    launches = [backend.lower_map(Map((), (Store(to, of.at() + 3),)))[0] for to, of in steps]
    buffer, offsets = backend.allocate(12), {source: 0, reused: 0, result: 4, other: 8}
    launches[1] = replace(launches[1], aside=True)
    backend.link(launches, lambda tensor: Address(buffer, offsets[tensor])).run(2)
    assert backend.read(Address(buffer, 0), 12).view(np.int32).tolist() == [15, 12, 15]


def test_an_upload_beside_the_runs_is_not_overtaken_by_a_new_buffers_zeros(card):
    backend = open_backend("cuda")
    address, staged = Address(backend.allocate(5), 0), backend.staging(3)
    staged[:] = 1, 2, 3
    backend.write_beside(address, staged)
    staged[:] = 0
    assert backend.read(address, 5).tolist() == [1, 2, 3, 0, 0]


def test_a_job_on_the_second_card_leaves_the_first_alone(card):
    open_backend("cuda:1").allocate(1)
    assert card.contexts == {1}


def test_too_large_a_buffer_names_a_remedy(card):
    with pytest.raises(RunError, match=r"no memory left for another 1,000,000,000 bytes.*micro_batch"):
        open_backend("cuda").allocate(10**9)


def test_plans_are_deterministic_and_float32_stays_exact_unless_allowed(card):
    backend = open_backend("cuda")
    narrow, wide = ([(a.name, a.math_type) for a in backend.algorithms(strided(t))[:2]] for t in (BF16, F32))
    assert narrow == [("cudnn_7", "tensor_core"), ("cudnn_0", "fma")]
    assert wide == [("cudnn_0", "fma"), ("cudnn_7", "tensor_core_converted")]
    assert backend.algorithms(strided(DType.float64))[0].name == "tiled"
    for refused in (
        Algorithm("cudnn_5", math_type="tensor_core"),
        Algorithm("cudnn_9"),
        Algorithm("cudnn_x"),
    ):
        with pytest.raises(Unsupported, match="cuDNN declines"):
            backend.lower_conv(strided(), refused)


def test_a_recorded_plan_is_rebuilt_from_its_engine_and_knobs(card):
    backend, conv = open_backend("cuda"), strided()
    (variant,) = backend.variants(conv, backend.algorithms(conv)[0])
    assert str(variant) == "cudnn_7 tile_size=1"
    assert cases.check(open_backend("cuda"), conv, BF16, [variant])


def test_a_cudnn_that_does_not_load_stops_the_job(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.raises(InputError, match=r"(?s)cuDNN does not work.*install.*device=cpu"):
        open_backend("cuda")


def test_so_does_one_that_declines_everything(card, monkeypatch):
    def decline(*_):
        raise stand_ins.Declined("SUBLIBRARY_LOADING_FAILED")

    monkeypatch.setattr(stand_ins.Graph, "create_execution_plans", decline)
    with pytest.raises(InputError, match=r"cuDNN does not work.*SUBLIBRARY_LOADING_FAILED"):
        open_backend("cuda").algorithms(strided())


def test_a_card_too_old_for_cudnn_has_the_generated_kernels(card, monkeypatch):
    monkeypatch.setattr(stand_ins.Device, "compute_capability", "61")
    backend = open_backend("cuda")
    assert backend.precisions[0] is F32 and backend.algorithms(strided(F32))[0].name == "tiled"
