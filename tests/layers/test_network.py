import numpy as np
import pytest
import torch

from cnnctl.backends.devices import open_backend
from cnnctl.errors import InputError
from cnnctl.layers import resolve_layers, walk_layers
from cnnctl.layers.initializers import Initializer
from tests.layers.harness import DEVICES, Probe, build_layers, parse_layers
from tests.peer import Peer
from tests.synthetic import plan_ops

CONV = {"type": "conv", "channels": 4}


def test_the_naming_rule_never_changes():
    branches = {"type": "residual", "shortcut": [CONV], "layers": [CONV, "batch_norm"]}
    layers = [CONV, {**CONV, "name": "stem"}, branches, {"type": "relu", "name": "conv1"}, "relu"]
    names = [layer.name for layer in walk_layers(resolve_layers(parse_layers(layers)))]
    assert names == ["conv1_", "stem", "residual1", "conv3", "batch_norm1", "conv4", "conv1", "relu2"]


def test_a_conv_has_a_bias_unless_a_batch_norm_follows():
    network, *_ = build_layers(
        [CONV, "batch_norm", CONV, "relu", {**CONV, "bias": True}, "batch_norm"], (4, 4, 1)
    )
    biased = [p.name for p in network.parameters if p.name.startswith("conv") and p.name.endswith("bias")]
    assert biased == ["conv2.bias", "conv3.bias"]


def test_only_the_weights_of_linear_layers_decay_unless_asked():
    asked = {"type": "batch_norm", "decay_mult": 2, "lr_mult": {"bias": 3}}
    network, *_ = build_layers([CONV, "prelu", "batch_norm", asked], (4, 4, 1))
    multipliers = [(p.lr_mult, p.decay_mult) for p in network.parameters]
    assert multipliers == [(1, 1), (1, 0), (1, 0), (1, 0), (1, 0), (1, 2), (3, 2)]


def test_summary_counts_a_shared_parameter_once_and_its_work_twice():
    network, *_ = build_layers([{**CONV, "name": "a"}, {**CONV, "share": "a"}], (5, 5, 4))
    assert [(row.parameters, row.flops) for row in network.summary] == [(148, 7200), (0, 7200)]


def test_wide_filters_go_to_pytorchs_layout_and_back():
    weight = build_layers([{"type": "conv", "channels": 35, "kernel": [2, 3]}], (4, 4, 19))[0].parameters[0]
    values = weight.initialize(np.random.default_rng(0))
    np.testing.assert_array_equal(weight.to_torch(values), values.transpose(3, 2, 0, 1))
    np.testing.assert_array_equal(weight.from_torch(weight.to_torch(values)), values)


def test_default_initial_values_are_distributed_as_pytorchs():
    layers = [
        {"type": "conv", "channels": 400, "groups": 2},
        {"type": "conv_transpose", "channels": 300, "kernel": 2},
        "batch_norm",
        "prelu",
        {"type": "dense", "units": 300},
    ]
    network, *_ = build_layers(layers, (1, 1, 6))
    torch.manual_seed(0)
    theirs = Peer(parse_layers(layers), (1, 1, 6), 3).state_dict()
    for p in [*network.parameters, *network.statistics]:
        ours = p.initialize(np.random.default_rng(0))
        assert p.torch_shape == theirs[p.name].shape
        np.testing.assert_array_equal(p.from_torch(p.to_torch(ours)), ours)
        np.testing.assert_allclose([ours.min(), ours.max()], theirs[p.name].aminmax(), rtol=0.05)


INITIALIZERS = {
    "constant": ({"value": 2}, {"val": 2}),
    "uniform": ({"low": -1, "high": 3}, {"a": -1, "b": 3}),
    "normal": ({"mean": 1, "std": 0.1}, {"mean": 1, "std": 0.1}),
    "kaiming_normal": ({"mode": "fan_out"}, {"mode": "fan_out"}),
    "kaiming_uniform": ({}, {}),
    "xavier_normal": ({"gain": 2}, {"gain": 2}),
    "xavier_uniform": ({}, {}),
}


@pytest.mark.parametrize(
    "name", [name for name in Initializer.registry if name not in ("dirac", "whitening")]
)
def test_initializers_are_distributed_as_pytorchs(name):
    keys, arguments = INITIALIZERS[name]
    network, *_ = build_layers(
        [{"type": "conv", "channels": 200, "init": {"type": name, **keys}}], (3, 3, 50)
    )
    weight, shares = network.parameters[0], [0.02, 0.3, 0.7, 0.98]
    torch.manual_seed(0)
    theirs = getattr(torch.nn.init, f"{name}_")(torch.empty(weight.torch_shape), **arguments).numpy()
    ours = weight.initialize(np.random.default_rng(0))
    np.testing.assert_allclose(
        np.quantile(ours, shares), np.quantile(theirs, shares), atol=0.03 * theirs.std()
    )


def test_batch_norm_keeps_what_too_few_values_cannot_estimate():
    probe = Probe(["batch_norm"], (1, 1, 3))
    mean, variance = (s.tensor for s in probe.network.statistics)
    assert np.isfinite(probe.run(valid=1))
    np.testing.assert_array_equal(probe.read(variance), probe.values[variance])
    np.testing.assert_allclose(
        probe.read(mean), 0.9 * probe.values[mean] + 0.1 * probe.values[probe.x][0, 0, 0]
    )
    probe.run(valid=0, changed={probe.x: np.full(probe.x.shape, np.nan)})
    for tensor in (mean, variance):
        np.testing.assert_array_equal(probe.read(tensor), probe.values[tensor])


def draw_masks(probe, steps):
    for step in steps:
        probe.run(changed={probe.x: np.ones(probe.x.shape)}, step=step)
        yield probe.read(probe.y)


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_keeps_the_mean_and_replays_by_step(device):
    first, second, again = draw_masks(
        Probe([{"type": "dropout", "rate": 0.2}], (16, 16, 8), device), [0, 1, 0]
    )
    assert set(np.unique(first)) == {0, 1.25}
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert (first == second).mean() == pytest.approx(0.68, abs=0.02)
    np.testing.assert_array_equal(first, again)


def test_the_random_stream_never_changes():
    layers = ["dropout", {"type": "dropout", "name": "again"}, {"type": "stochastic_depth", "rate": 0.3}]
    (mask,) = draw_masks(Probe(layers, (1, 1, 8)), [3])
    assert np.flatnonzero(mask).tolist() == [4, 5, 9, 17, 22, 24, 27, 29]


def test_equal_dropout_layers_share_their_kernels():
    def kernels(depth):
        network, graph, _, _ = build_layers([CONV, "dropout"] * depth, (4, 4, 4))
        outputs = [*network.outputs.values()]
        planned = plan_ops(graph.ops, outputs, open_backend("cpu", 1))
        return len({launch.kernel.key for launch in planned.launches})

    assert kernels(3) == kernels(9)


def test_stochastic_depth_drops_whole_samples():
    probe = Probe([{"type": "stochastic_depth", "rate": 0.2}], (2, 2, 2))
    samples = np.concatenate([*draw_masks(probe, range(100))]).reshape(-1, 8)
    assert (samples == samples[:, :1]).all()
    assert samples.mean() == pytest.approx(1, abs=0.08)


A, B = {**CONV, "name": "a"}, {**CONV, "name": "b"}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{**A, "kernel": 9, "padding": 0}], r"'a' \(conv\): on input 8x8x3, the 9x9 kernel is larger"),
        (["max_pool"] * 4, r"'max_pool4'.* 1x1x3, the 2x2 kernel is larger"),
        (
            [{"type": "residual", "layers": [A]}],
            "'residual1'.*layers give 8x8x4 but its shortcut gives 8x8x3",
        ),
        ([A, {"type": "add", "from": ["a", "input"]}], "'add1'.*8x8x4 and 8x8x3.*a and input"),
        ([A, {"type": "multiply", "from": ["a", "input"]}], "8x8x4 and 8x8x3"),
        ([{**A, "stride": 2}, {"type": "concat", "from": ["a", "input"]}], "4x4x4 and 8x8x3"),
        ([{**A, "from": "b"}, B], "'a'.*uses 'b'.*cycle"),
        ([{**A, "from": "a"}], "'a'.*uses 'a'.*cycle"),
        ([{"type": "residual", "name": "r", "layers": [{**A, "from": "r"}]}], "uses 'r'.*cycle"),
        ([A, {**B, "from": "inptu"}], "did you mean 'input'"),
        ([A, {**B, "from": "input"}], "'a'.*nothing reads its output"),
        ([A, A], "an earlier layer has this name"),
        ([{**A, "name": "input"}], "the data has this name"),
        ([{**A, "groups": 2}], r"groups \(2\) must divide both the 3 input channels and the 4 output"),
        ([{"type": "group_norm", "groups": 2}], r"groups \(2\) must divide the 3"),
        ([A, {**B, "share": "a"}], "needs a 3x3x4x4 parameter, but the shared a.weight is 3x3x3x4"),
        ([A, {"type": "batch_norm", "share": "a"}], "only share with another batch_norm"),
        ([A, {**B, "share": "a", "bias": False}], "only one of them has a bias"),
        ([{**A, "bias_init": "normal"}, "batch_norm"], "has no bias for bias_init"),
        ([{"type": "slice", "channels": [0, 4]}], r"channels \[0, 4\] is empty or reaches past"),
        ([{"type": "dense", "units": 2**20}] * 2, "'dense2'.*over the limit"),
        ([{"type": "upsample", "scale": 32}] * 3, "'upsample3'.*over the limit"),
    ],
)
def test_refusals_name_the_layer_and_shapes(layers, message):
    with pytest.raises(InputError, match=message):
        build_layers(layers, (8, 8, 3))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "layer_scale", "lr_mult": {"weight": 0}}, "has no weight for lr_mult.*It has gamma"),
        ({**A, "decay_mult": {"gamma": 0}}, "has no gamma for decay_mult.*It has weight and bias"),
    ],
)
def test_a_multiplier_must_name_a_parameter_of_its_layer(layer, message):
    with pytest.raises(ValueError, match=message):
        build_layers([layer], (8, 8, 3))
