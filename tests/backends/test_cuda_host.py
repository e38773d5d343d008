"""The CUDA back end's memory, streams and graphs, on a fake card."""

import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import cnnctl
from cnnctl.backends.base import Address, Algorithm, Unsupported
from cnnctl.backends.cuda import driver
from cnnctl.backends.devices import open_backend
from cnnctl.compiler.lowering import lower_with_copies
from cnnctl.errors import InputError, RunError
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry, Map, Store
from cnnctl.graph.tensor import Tensor
from tests.backends import cases
from tests.runs import STEPS, Stopper, outcome, write_job

CONV = cases.convolution("forward", cases.GEOMETRIES["strided"], DType.float32, False)


@pytest.mark.parametrize("count", [1, 2, 9, 20])
def test_a_run_is_repeated_exactly_as_often_as_asked(card, count):
    backend, counter = open_backend("cuda"), Tensor((), DType.int32)
    address = Address(backend.allocate(8), 4)
    launches = backend.lower_map(Map((), (Store(counter, counter.at() + 1),)))
    twice = backend.link(launches * 2, lambda _: address)
    twice.run(count)
    assert [seconds > 0 for seconds in twice.profile()] == [True, True]
    twice.run(count)
    assert backend.read(Address(address.buffer, 0), 8).view(np.int32).tolist() == [0, 4 * count + 2]


def test_a_launch_on_the_side_stream_ends_before_its_bytes_are_reused(card):
    """Its source is overwritten under another name, as happens in a pool, and then its result is read."""
    backend = open_backend("cuda")
    source, result, reused, other = (Tensor((), DType.int32) for _ in range(4))
    steps = [(source, source), (result, source), (other, other), (reused, other), (other, result)]
    launches = [backend.lower_map(Map((), (Store(to, of.at() + 3),)))[0] for to, of in steps]
    buffer, offsets = backend.allocate(12), {source: 0, reused: 0, result: 4, other: 8}
    launches[1] = replace(launches[1], side_stream=True)
    backend.link(launches, lambda tensor: Address(buffer, offsets[tensor])).run(2)
    assert backend.read(Address(buffer, 0), 12).view(np.int32).tolist() == [15, 12, 15]


def test_a_new_buffers_zeros_do_not_overwrite_an_upload_on_another_stream(card):
    backend = open_backend("cuda")
    address, pinned = Address(backend.allocate(5), 0), backend.allocate_pinned(3)
    pinned[:] = 1, 2, 3
    backend.write_concurrently(address, pinned)
    pinned[:] = 0
    assert backend.read(address, 5).tolist() == [1, 2, 3, 0, 0]


@pytest.mark.parametrize("nbytes", [2, 3, 12, 13, 100])
def test_the_card_repeats_a_pattern(card, nbytes):
    backend, pattern = open_backend("cuda"), np.array([1, 2, 3], np.uint8)
    buffer = backend.allocate(nbytes + 2)
    backend.write_repeated(Address(buffer, 1), pattern, nbytes)
    assert backend.read(Address(buffer, 0), nbytes + 2).tolist() == [0, *np.resize(pattern, nbytes), 0]


@pytest.mark.parametrize(
    ("geometry", "present", "absent"),
    [
        (Geometry(64, (1, 1), 500, 10, (1, 1)), {"cudnn_0", "tiled", "tensor"}, set()),
        (Geometry(256, (14, 14), 256, 256, (3, 3)), {"cudnn_0", "tensor"}, {"tiled"}),
        (
            Geometry(256, (58, 58), 144, 144, (3, 3), groups=144),
            {"cudnn_0", "direct", "depthwise"},
            {"tiled"},
        ),
    ],
)
def test_a_brief_search_times_our_own_kernels_unless_they_cannot_win(card, geometry, present, absent):
    backend, conv = open_backend("cuda"), cases.convolution("forward", geometry, DType.bfloat16, False)
    contenders = backend.list_contenders(conv)
    names = {algorithm.name for algorithm in contenders}
    assert present <= names and not absent & names
    assert contenders[0] == backend.list_algorithms(conv)[0]


def test_a_job_on_the_second_card_does_not_occupy_the_first(card):
    open_backend("cuda:1").allocate(1)
    assert card.contexts == {1}


def test_running_out_of_memory_names_a_remedy(card):
    with pytest.raises(RunError, match=r"no memory left for another 954 MiB.*micro_batch"):
        open_backend("cuda").allocate(10**9)


def test_a_name_that_is_no_engine_is_unsupported(card):
    with pytest.raises(Unsupported, match="cuDNN declines"):
        lower_with_copies(open_backend("cuda"), CONV, Algorithm("cudnn_x"))


def test_a_cudnn_that_does_not_load_stops_the_job(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    with pytest.raises(InputError, match=r"(?s)cuDNN does not work.*install.*device=cpu"):
        open_backend("cuda")


def test_a_cudnn_that_declines_everything_stops_the_job(card):
    sys.modules["cudnn"].pygraph = Mock(side_effect=RuntimeError("SUBLIBRARY_LOADING_FAILED"))
    with pytest.raises(InputError, match=r"cuDNN does not work.*SUBLIBRARY_LOADING_FAILED"):
        open_backend("cuda").list_algorithms(CONV)


def test_a_card_too_old_for_cudnn_runs_the_generated_kernels(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    monkeypatch.setattr(driver, "find_cards", lambda machine: [driver.Card("fake card", None, 61)])
    backend = open_backend("cuda")
    assert backend.precisions[0] is DType.float32
    assert cases.check(backend, CONV, DType.float32, backend.list_algorithms(CONV)[:1])


def test_a_copy_to_the_host_need_not_wait_for_the_main_stream(card):
    backend = open_backend("cuda")
    source, target = (Address(backend.allocate(4), 0) for _ in range(2))
    backend.write_repeated(source, np.array([7], np.uint8), 4)
    backend.synchronize()
    backend.write_repeated(target, np.array([1], np.uint8), 4)
    assert backend.read_concurrently(source, 4).tolist() == [7] * 4 and backend.stream.pending


def test_a_run_whose_snapshots_overlap_validation_resumes_exactly(card, tmp_path):
    """It also searches, and its validation has a second batch that runs while the first is scored."""
    settings = ["model.layers=[{type: dense, units: classes}]", "data.augment=[]", "tune.budget=0.1"]
    job, on_card = write_job(tmp_path), [*settings, "device=cuda", "precision=float32"]
    with pytest.raises(cnnctl.Interrupted):
        cnnctl.train(job, on_card, out=tmp_path / "stopped", watcher=Stopper(STEPS))
    resumed = cnnctl.train(job, on_card, out=tmp_path / "stopped", resume=True)
    whole = cnnctl.train(job, on_card, out=tmp_path / "whole")
    assert outcome(resumed.folder) == outcome(whole.folder)
    expected = cnnctl.train(job, [*settings, "device=reference"], out=tmp_path / "reference").history
    assert [line["val_loss"] for line in whole.history] == pytest.approx(
        [line["val_loss"] for line in expected], rel=1e-3
    )
