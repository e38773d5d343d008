"""Concatenation in place copies nothing, and changes no result."""

import numpy as np
import pytest

from cnnctl.graph.concatenation import is_concatenation
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Map
from cnnctl.job import parse_job
from tests.synthetic import build_step, random_data, synthetic_trainer

DATA = random_data((5, 4, 3), 3, 5)
HEAD = ["global_avg_pool", {"type": "dense", "units": "classes"}]


def conv(name, channels, source=None, kernel=1):
    return {"type": "conv", "name": name, "from": source, "channels": channels, "kernel": kernel}


def concat(name, *sources):
    return {"type": "concat", "name": name, "from": sources}


def dense_block(is_nested):
    """The zoo extends the last concatenation, and PyTorch joins all the parts again each time."""
    layers, parts = [conv("p0", 6)], ["p0"]
    for i in range(1, 4):
        layers += ["batch_norm", "relu", conv(f"p{i}", 5, kernel=3), concat(f"c{i}", *parts, f"p{i}")]
        parts = [f"c{i}"] if is_nested else [*parts, f"p{i}"]
    return [*layers, "batch_norm", *HEAD]


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_dense_block_has_one_buffer_and_no_copies(is_nested):
    job = parse_job(
        {"device": "cpu", "data": {"train": "unread"}, "model": {"layers": dense_block(is_nested)}}
    )
    planner, stages = build_step(job, DATA)[1], {}
    planner.compilation.trace(planner.default_choices, stages.__setitem__)
    ops = stages["alias_channel_slices"]
    maps = [op for op in ops if isinstance(op, Map) and len(op.shape) == 4 and op.shape[1] > 1]
    assert not any(
        is_concatenation(op) or any(s.value.op == "load" and not s.reduce for s in op.stores) for op in maps
    )
    slices = [tensor for op in ops for tensor in op.writes if tensor.pitch]
    assert [(x.start, x.shape[3], x.pitch) for x in slices] == [
        (0, 6, 21),
        (6, 5, 21),
        (11, 5, 21),
        (16, 5, 21),
    ]
    assert len({x.root for x in slices}) == 1


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_dense_block_sums_each_channel_once_for_all_its_batch_norms(is_nested):
    job = parse_job(
        {"device": "cpu", "data": {"train": "unread"}, "model": {"layers": dense_block(is_nested)}}
    )
    stores = [store for op in build_step(job, DATA)[0].program.ops for store in op.stores]
    totals = [store.target.size for store in stores if store.reduce and store.target.dtype is DType.float64]
    assert totals == [6, 6, 5, 5, 5, 5, 5, 5]


def train(layers, device, level):
    settings = {"precision": "float64", "train": {"batch_size": 3}, "optimizer": {"type": "sgd", "lr": 0.1}}
    trainer = synthetic_trainer(DATA, model={"layers": layers}, device=device, memory=level, **settings)
    trainer.run(np.arange(5), [0.1, 0.1])
    return np.concatenate([[trainer.loss_sum], *(array.ravel() for array in trainer.weights().values())])


def test_shared_reordered_and_reshaped_parts_train_as_on_the_reference_device():
    layers = [
        *(conv("a", 4), conv("b", 3), concat("ab", "a", "b"), "batch_norm", conv("c", 17)),
        *(concat("abc", "ab", "c"), conv("one", 1), concat("reordered", "b", "a", "one")),
        *({"type": "group_norm", "name": "d", "groups": 2}, concat("all", "abc", "d"), "tanh", *HEAD),
    ]
    first, *others = (train(layers, "cpu", level) for level in (1, 2, 3))
    np.testing.assert_allclose(first, train(layers, "reference", 1), rtol=1e-9, atol=1e-12)
    assert all(np.array_equal(first, other) for other in others)
