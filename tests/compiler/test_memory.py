import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnnctl.backends.base import ALIGNMENT, Address
from cnnctl.backends.reference import ReferenceBackend
from cnnctl.compiler.lowering import Lowering
from cnnctl.compiler.memory.in_place import reuse_in_place
from cnnctl.compiler.memory.liveness import Lifetime, find_lifetimes, sum_live
from cnnctl.compiler.memory.pool import allocate_by_lifetime
from cnnctl.compiler.planner import ProgramPlanner
from cnnctl.compiler.program import Program
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.convolution import convolve
from cnnctl.graph.dtypes import DType
from cnnctl.graph.ops import Geometry
from cnnctl.graph.tensor import Tensor
from cnnctl.job import parse_job
from cnnctl.job.zoo import zoo_entry
from tests.compiler.declarations import declare_fusion
from tests.synthetic import build_step, random_data, start_trainer

GUARD = 256


def build(model, shape=(8, 8, 3), rows=6, **settings):
    job = {"data": {"train": "unread"}, "model": model, "train": {"batch_size": rows}, "device": "reference"}
    job = parse_job(job | settings)
    return build_step(job, random_data(shape, 3, 2 * rows))


def plan(*arguments, **settings):
    return build(*arguments, **settings)[1].plan()


def describe_shortage(model, **settings):
    _, planner = build(model, **settings)
    return planner.describe_shortage(planner.plan())


def random_layers(seed, blocks):
    """Each block comes twice, so that there is much to drop and little to compile."""
    rng = np.random.default_rng(seed)
    channels = int(rng.choice([4, 6, 10]))

    def pick(*options):
        return options[rng.integers(len(options))]

    def unit():
        conv = {"type": "conv", "channels": channels, "kernel": pick(1, 3), "groups": pick(1, 1, 2, channels)}
        norm = pick("batch_norm", "batch_norm", "layer_norm")
        return [conv, norm, pick("relu", "gelu", "silu")]

    layers = [{"type": "conv", "channels": channels, "stride": pick(1, 2)}, "batch_norm"]
    for _ in range(blocks):
        block = [{"type": "residual", "layers": unit()}, {"type": "dropout", "rate": 0.2}]
        layers += 2 * pick(block, block, [*unit(), *block])
    return [*layers, pick("max_pool", "avg_pool"), {"type": "dense", "units": "classes"}]


def guarded(backend, plan, runtime, apart, monkeypatch):
    """Links a plan whose pool is all NaN, with every buffer between guard bytes. Returns their check.

    If `apart`, each tensor of the pool is a buffer of its own.
    """
    fences = []

    def fenced(nbytes, content):
        buffer = backend.allocate(nbytes + 2 * GUARD)
        backend.write(Address(buffer, 0), np.full(nbytes + 2 * GUARD, 255, np.uint8))
        if content is not None:
            backend.write(Address(buffer, GUARD), content)
        fences.extend([Address(buffer, 0), Address(buffer, GUARD + nbytes)])
        return buffer

    pool = fenced(plan.pool_bytes, None)
    homes = {t: fenced(t.nbytes, backend.read(runtime.address(t), t.nbytes)) for t in plan.persistent}
    homes |= {t: fenced(t.nbytes, None) for t in plan.offsets if apart}

    def address(t):
        buffer, start = (homes[t.root], 0) if t.root in homes else (pool, plan.offsets[t.root])
        return Address(buffer, GUARD + start + t.byte_offset)

    monkeypatch.setattr(runtime, "address", address)
    executable = backend.link(plan.launches, address)
    return executable, lambda: all((backend.read(fence, GUARD) == 255).all() for fence in fences)


def trained_bits(layers, level, monkeypatch, **settings):
    """After a full batch and a short one."""
    step, planner = build({"layers": layers}, memory=level, **settings)
    plans = planner.plan()
    trainer = start_trainer(step, plans)
    trainer.executor.executable, intact = guarded(
        plans.backend, plans.step, trainer.executor.runtime, level == 1, monkeypatch
    )
    trainer.run(np.arange(10), [0.01, 0.01])
    snapshot = trainer.snapshot()
    assert intact() and snapshot.is_finite() and trainer.loss_sum > 0
    return plans.step, {name: array.tobytes() for name, array in snapshot.tensors().items()}


def assert_levels_agree(layers, monkeypatch, **settings):
    plans, bits = zip(*(trained_bits(layers, level, monkeypatch, **settings) for level in (1, 2, 3)))
    assert bits[0] == bits[1] == bits[2]
    assert plans[0].pool_bytes > plans[1].pool_bytes > plans[2].pool_bytes
    assert len(plans[0].launches) == len(plans[1].launches) < len(plans[2].launches)


def test_levels_give_the_same_bits_and_stay_inside_their_tensors(device, monkeypatch):
    assert_levels_agree(random_layers(0, 1), monkeypatch, device=device, shape=(19, 17, 3))


@pytest.mark.parametrize("seed", range(10))
def test_levels_agree_on_random_networks(seed, monkeypatch):
    declare_fusion(monkeypatch, seed)
    train = {"batch_size": 6, "micro_batch": 4 if seed % 2 else None}
    assert_levels_agree(random_layers(seed, 2), monkeypatch, train=train)


@pytest.mark.parametrize("groups", [1, 20])
def test_a_kernel_for_both_backward_passes_stores_dx_over_x(groups, monkeypatch):
    layers = [
        *({"type": "conv", "channels": 20, "kernel": 1}, "relu"),
        *({"type": "conv", "name": "both", "channels": 20, "groups": groups}, "global_avg_pool"),
        {"type": "dense", "units": "classes"},
    ]
    settings = {"device": "cpu", "shape": (21, 19, 3)}
    (apart, expected), (pooled, bits) = (trained_bits(layers, n, monkeypatch, **settings) for n in (1, 2))
    assert bits == expected

    def count_feature_maps(step):
        return sum(tensor.shape == (6, 21, 19, 20) for tensor in step.offsets)

    assert count_feature_maps(pooled) < count_feature_maps(apart)


def test_level_3_stores_a_dense_blocks_gradient_over_the_wider_one_before_it(monkeypatch):
    layers = [{"type": "conv", "name": "c0", "channels": 20, "kernel": 1}]
    for i in range(1, 4):
        layers += ["batch_norm", "relu", {"type": "conv", "channels": 20, "kernel": 1}]
        layers += ["relu", {"type": "conv", "name": f"p{i}", "channels": 4, "kernel": 1}]
        layers.append({"type": "concat", "name": f"c{i}", "from": [f"c{i - 1}", f"p{i}"]})
    layers += ["relu", "global_avg_pool", {"type": "dense", "units": "classes"}]
    settings = {"device": "cpu", "shape": (24, 24, 3)}
    (pooled, expected), (smallest, bits) = (trained_bits(layers, n, monkeypatch, **settings) for n in (2, 3))
    assert bits == expected

    def count_sliced_buffers(step):
        return len({tensor.root for launch in step.launches for tensor in launch.writes if tensor.pitch})

    assert count_sliced_buffers(pooled) == 1 < count_sliced_buffers(smallest)


def test_a_limit_buys_as_little_recomputation_as_it_needs():
    model = {"layers": random_layers(1, 4)}
    _, unlimited = build(model)
    high, low = unlimited.count_bytes_at(2), unlimited.count_bytes_at(3)
    launches = []
    for limit in (high, (high + low) // 2, low):
        limited = plan(model, memory={"limit": limit})
        assert limited.device_bytes <= limit and limited.memory_level == (2 if limit == high else 3)
        launches.append(len(limited.step.launches))
    assert launches[0] < launches[1] < launches[2]
    assert "micro_batch" in describe_shortage(model, memory={"limit": low * 0.9 // 1})
    assert "memory.level=3" in describe_shortage(model, memory={"level": 2, "limit": low})


def test_auto_recomputes_where_the_device_is_short(monkeypatch):
    model = {"layers": random_layers(1, 4)}
    needed = plan(model).device_bytes
    monkeypatch.setattr(ReferenceBackend, "free_bytes", lambda _: needed - 1)
    assert plan(model).memory_level == 3 and not describe_shortage(model)


@pytest.mark.parametrize("name", ["lenet", "alexnet", "resnet18", "mobilenet_v2"])
def test_the_pool_is_near_the_peak_of_live_bytes(name):
    step = plan(name, zoo_entry(name).input, 16, device="cpu").step
    assert step.pool_bytes <= 1.05 * sum_live(find_lifetimes(step.launches, ()), len(step.launches)).max()


def test_inference_takes_two_maps():
    layers = 6 * [{"type": "conv", "channels": 16}, "batch_norm", "relu"]
    plans = plan({"layers": [*layers, "global_avg_pool", {"type": "dense", "units": 3}]}, (32, 32, 3))
    assert plans.validation.pool_bytes < 2.05 * max(tensor.nbytes for tensor in plans.validation.offsets)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 6), st.integers(1, 5000)), max_size=25))
def test_tensors_that_coexist_never_overlap(spans):
    lives = [Lifetime(Tensor((size,), DType.uint8), first, first + length) for first, length, size in spans]
    offsets = allocate_by_lifetime(lives)
    assert all(offsets[life.tensor] % ALIGNMENT == 0 for life in lives)
    for a, b in itertools.permutations(lives, 2):
        if a.first <= b.last and b.first <= a.last and offsets[a.tensor] <= offsets[b.tensor]:
            assert offsets[a.tensor] + a.nbytes <= offsets[b.tensor]


def test_only_an_operand_read_at_its_own_position_is_overwritten():
    graph, shape = Graph(Precision()), (2, 4, 4, 4)
    x = graph.map(abs, Tensor(shape, DType.float32, persistent=True))
    doubled = graph.map(lambda v: v * 2, x)
    mirrored = graph.compute(shape, lambda n, h, w, c: doubled.at(n, h, w, c) + doubled.at(n, w, h, c))
    weight = Tensor((1, 1, 4, 4), DType.float32, persistent=True)
    y = convolve(graph, mirrored, weight, Geometry(2, (4, 4), 4, 4, (1, 1)))
    z = graph.map(abs, y)
    assert [op.writes[0] for op in reuse_in_place(graph.ops, [z], ReferenceBackend())] == [
        x,
        x,
        mirrored,
        y,
        z,
    ]


def test_state_is_written_once_and_a_map_of_changed_state_is_kept():
    graph, shape = Graph(Precision()), (64, 64)
    state, total = (Tensor(shape, DType.float32, persistent=True) for _ in range(2))
    maps = [graph.map(abs, state)]
    graph.assign({state: state.over(shape) + 1})
    for _ in range(12):
        maps.append(graph.map(lambda v: v * 2, maps[-1]))
    for each in reversed(maps):
        graph.assign({total: total.over(shape) + each.over(shape)})
    planner = ProgramPlanner(Program(graph.ops), Lowering(ReferenceBackend(), None))
    ops = [launch.kernel for launch in planner.smallest.launches]
    assert len(ops) > len(graph.ops)
    assert sum(state in op.reads for op in ops) == 2 and sum(state in op.writes for op in ops) == 1
