"""Every layer against PyTorch and against finite differences."""

import numpy as np
import pytest
import torch

from cnnctl.layers import Layer, walk_layers
from tests.layers.harness import CLASSES, DEVICES, ROWS, Probe, parse_layers
from tests.peer import Peer

SHAPE = (5, 6, 4)


def conv(name=None, channels=4, **keys):
    return {"type": "conv", "name": name, "channels": channels, **keys}


def one(kind, **keys):
    return [{"type": kind, **keys}]


PLAIN = "relu relu6 leaky_relu prelu gelu silu hard_swish sigmoid tanh softmax scale layer_norm batch_norm"
CASES = {name: [name] for name in [*PLAIN.split(), "max_pool", "avg_pool", "global_avg_pool"]} | {
    **{name: [name] for name in ("hard_sigmoid", "layer_scale", "global_response_norm")},
    "pixel_dense": one("pixel_dense", units=3),
    "conv as in TensorFlow": [conv(stride=2, padding="tf_same")],
    "max_pool rounded up": one("max_pool", kernel=3, stride=2, ceil_mode=True),
    "avg_pool rounded up": one("avg_pool", ceil_mode=True),
    "upsample_to cuts": [conv("a", stride=4), {"type": "upsample_to", "from": ["a", "input"], "scale": 4}],
    "upsample_to repeats": [
        *one("max_pool", name="a", kernel=4),
        *one("upsample_to", **{"from": ["a", "input"]}),
    ],
    "upsample_to nearest": [
        *one("max_pool", name="a"),
        *one("upsample_to", mode="nearest", **{"from": ["a", "input"]}),
    ],
    "gelu by tanh": one("gelu", approximate="tanh"),
    "prelu per channel": one("prelu", per_channel=True),
    "conv": [conv(channels="classes")],
    "conv strided": [conv(channels=6, kernel=[3, 2], stride=[2, 1], padding=[0, 2], groups=2, bias=False)],
    "conv dilated": [conv(dilation=2, groups=4)],
    "conv even": [conv(kernel=[2, 4])],
    "conv even strided": [conv(kernel=4, stride=2)],
    "conv_transpose": one("conv_transpose", channels=6, stride=2, padding=1, output_padding=[1, 0], groups=2),
    "dense": one("dense", units="classes"),
    "batch_norm after conv": [conv(), *one("batch_norm", momentum=0.3, eps=0.01), "relu"],
    "batch_norm frozen": one("batch_norm", lr_mult=0),
    "batch_norm after dense": [*one("dense", units=5), "batch_norm"],
    "group_norm": one("group_norm", groups=2),
    "local_response_norm": one("local_response_norm", size=3, alpha=0.5),
    "local_response_norm even": one("local_response_norm", size=4, alpha=0.5, k=2),
    "max_pool padded": one("max_pool", kernel=3, stride=2, padding=1),
    "avg_pool wide": one("avg_pool", kernel=5, stride=[1, 2], padding=2),
    "pad": one("pad", padding=[[0, 2], [1, 3]]),
    "slice": one("slice", height=[1, -1], channels=[None, 3]),
    "upsample": one("upsample", scale=3),
    "upsample bilinear": one("upsample", mode="bilinear"),
    "upsample aligned": one("upsample", mode="bilinear", align_corners=True),
    "avg_pool without its padding": one("avg_pool", kernel=3, stride=2, padding=1, count_include_pad=False),
    "upsample bilinear odd": one("upsample", mode="bilinear", scale=3),
    "residual": one("residual", layers=["relu", conv()]),
    "residual projected": one("residual", layers=[conv(stride=2)], shortcut=[conv(kernel=1, stride=2)]),
    "add": [conv("a"), conv("b"), {"type": "add", "from": ["a", "b", "input"]}],
    "multiply": ["global_avg_pool", conv("gate", kernel=1), {"type": "multiply", "from": ["gate", "input"]}],
    "batch norms that share the moments of concatenated parts": [
        *one("batch_norm", name="a"),
        conv("b"),
        {"type": "concat", "name": "c", "from": ["input", "b", "b"]},
        "batch_norm",
        conv("d"),
        {"type": "concat", "from": ["c", "d", "a"]},
        "batch_norm",
    ],
    "concat": [
        conv("a", 3),
        conv("b", 1, **{"from": "input"}),
        {"type": "concat", "from": ["a", "input", "b"]},
    ],
    "distance": [conv("a"), {"type": "distance", "from": ["a", "input"]}],
    "detect": [
        *(
            conv("a", 2),
            conv(),
            *one("tanh", name="b"),
            conv("c", 2, stride=2),
            conv(),
            *one("tanh", name="d"),
        ),
        {"type": "detect", "from": ["a", "b", "c", "d"], "strides": [1, 2]},
    ],
    "shared conv": [conv("a.b"), "tanh", conv(share="a.b", dilation=2)],
    "shared batch_norm": [*one("batch_norm", name="n"), "tanh", *one("batch_norm", share="n")],
    "stop_gradient": one("residual", layers=[conv(), "stop_gradient", conv()]),
    "dropout": one("dropout", rate=0.3),
    "stochastic_depth": one("stochastic_depth", rate=0.3),
}
RANDOM = ("dropout", "stochastic_depth")


def test_every_layer_has_a_case():
    ours = {name for name, kind in Layer.registry.items() if kind.__module__.startswith("cnnctl.")}
    assert {layer.type for case in CASES.values() for layer in walk_layers(parse_layers(case))} == ours


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-9, atol=1e-10)


def compare(probe, layers, valid, training):
    held = [*probe.network.parameters, *probe.network.statistics]
    peer = Peer(parse_layers(layers), SHAPE, CLASSES).double().train(training).requires_grad_()
    peer.load_state_dict({p.name: torch.tensor(p.to_torch(probe.values[p.tensor])) for p in held})
    x = torch.tensor(probe.values[probe.x][:valid], requires_grad=True)
    y = peer(x.permute(0, 3, 1, 2))
    y = y.reshape(valid, -1, *probe.y.shape[1:3]).permute(0, 2, 3, 1)
    (y * torch.tensor(probe.values[probe.direction][:valid])).sum().backward()

    probe.run(valid)
    close(probe.read(probe.y)[:valid], y)
    close(probe.read(probe.gradients[probe.x])[:valid], x.grad)
    assert not probe.read(probe.gradients[probe.x])[valid:].any()
    for p in probe.network.parameters:
        theirs = peer.get_parameter(p.name)
        expected = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
        close(p.to_torch(probe.read(probe.gradients[p.tensor])), expected)
    for statistic in probe.network.statistics:
        close(probe.read(statistic.tensor), peer.get_buffer(statistic.name))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_pytorch_on_full_and_short_batches(case, device):
    training = case not in RANDOM
    probe = Probe(CASES[case], SHAPE, device, training)
    for valid in (ROWS, ROWS - 1):
        compare(probe, CASES[case], valid, training)


def test_evaluation_uses_and_keeps_running_statistics():
    layers = CASES["batch_norm after conv"]
    compare(Probe(layers, SHAPE, training=False), layers, ROWS, training=False)


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"stop_gradient"}))
def test_gradients_match_finite_differences(case):
    probe, rng, h = Probe(CASES[case], SHAPE), np.random.default_rng(1), 1e-6
    probe.run()
    for tensor, gradient in {t: probe.read(g) for t, g in probe.gradients.items()}.items():
        direction = rng.standard_normal(tensor.shape)
        above, below = (probe.run(changed={tensor: probe.values[tensor] + d * direction}) for d in (h, -h))
        assert (above - below) / (2 * h) == pytest.approx((gradient * direction).sum(), rel=1e-5, abs=1e-6)
