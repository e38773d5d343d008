"""Models as exporters write them become the layers that a person would write."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cnnctl
from cnnctl.export.onnx import operators
from cnnctl.export.onnx.builder import GraphBuilder, Port
from cnnctl.export.onnx.network import translate
from tests.importer.models import export_from_torch, list_types, read_layers, run_in_pytorch, write_model
from tests.layers.harness import CLASSES, Probe, parse_layers
from tests.layers.test_parity import CASES, SHAPE

RNG = np.random.default_rng(0)


class Block(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.run(self, x)


def squeeze_excite(m, x):
    gate = F.hardsigmoid(m.b(F.silu(m.a(x.mean((2, 3))))))
    return x * gate.view(x.size(0), -1, 1, 1).expand_as(x)


def convnext(m, x):
    y = m.fc(F.gelu(m.norm(m.dw(x).permute(0, 2, 3, 1)))) * m.gamma
    return x + y.permute(0, 3, 1, 2)


def unet(m, x):
    y = F.interpolate(m.a(F.max_pool2d(x, 2)), scale_factor=2, mode="bilinear", align_corners=True)
    y = F.pad(y, [0, x.size(3) - y.size(3), 0, x.size(2) - y.size(2)])
    return torch.cat([x, y], 1)


def swap_halves(m, x):
    a, b = x.chunk(2, 1)
    return torch.cat([F.leaky_relu(b, 0.1), a * F.relu6(a + 3) / 6], 1)


def make_blocks():
    conv, gamma = nn.Conv2d(4, 4, 3, padding=1), nn.Parameter(torch.ones(4))
    flatten = Block(lambda m, x: m.fc(x.view(x.size(0), -1)).relu()[:, :, None, None], fc=nn.Linear(252, 4))
    return {
        "residual conv batch_norm": Block(lambda m, x: m.n(m.a(x)) + x, a=conv, n=nn.BatchNorm2d(4)),
        "global_avg_pool dense silu dense hard_sigmoid multiply": Block(
            squeeze_excite, a=nn.Linear(4, 2), b=nn.Linear(2, 4)
        ),
        "residual conv layer_norm gelu pixel_dense scale": Block(
            convnext, dw=conv, norm=nn.LayerNorm(4, 1e-6), fc=nn.Linear(4, 4), gamma=gamma
        ),
        "max_pool conv upsample pad concat": Block(unet, a=conv),
        "slice leaky_relu slice hard_swish concat": Block(swap_halves),
        "gelu prelu group_norm group_norm": nn.Sequential(
            nn.GELU("tanh"), nn.PReLU(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)
        ),
        "pad conv max_pool avg_pool": nn.Sequential(
            nn.ZeroPad2d((2, 0, 0, 3)), conv, nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 1, 1)
        ),
        "conv_transpose upsample": nn.Sequential(
            nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2), nn.Upsample(scale_factor=3)
        ),
        "dense relu": flatten,
    }


@pytest.mark.parametrize(
    ("expected", "opset"),
    [*((name, 11) for name in make_blocks()), *((name, 17) for name in [*make_blocks()][1:4])],
)
def test_pytorch_exports(expected, opset, tmp_path):
    torch.manual_seed(0)
    block, x = make_blocks()[expected].eval(), torch.randn(3, 3, 9, 7)
    head = nn.Conv2d(block(torch.zeros(1, 4, 9, 7)).shape[1], 5, 1)
    network = nn.Sequential(nn.Conv2d(3, 4, 1), block, head)
    for tensor in network.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    options = {"opset_version": opset, "do_constant_folding": False, "dynamic_axes": {"x": {0: "n"}}}
    result = cnnctl.import_onnx(
        export_from_torch(network, x, tmp_path / "m.onnx", **options), tmp_path / "n.yaml"
    )
    assert list_types(result.path).replace("pad avg_pool", "avg_pool") == f"conv {expected} conv"
    wanted = network(x).detach()
    torch.testing.assert_close(
        run_in_pytorch(result.path, x, 5).reshape(wanted.shape), wanted, atol=1e-4, rtol=1e-4
    )


def test_a_model_in_the_manner_of_tf2onnx(tmp_path):
    """Its input is NHWC bytes, it flattens channels last, and it has `Erfc`, which is not an ONNX op."""
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    nodes = [
        ("Mul", "x scale", "a"),
        ("Sub", "a one", "b"),
        ("Transpose", "b", "c", {"perm": [0, 3, 1, 2]}),
        ("Conv", "c w", "d", {**window, "pads": [0, 0, 1, 1], "name": "model/stem/convolution"}),
        ("MaxPool", "d", "e", {**window, "auto_pad": "SAME_UPPER"}),
        ("AveragePool", "e", "f", {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("Transpose", "f", "g", {"perm": [0, 2, 3, 1]}),
        ("Mul", "f root", "h"),
        ("Transpose", "h", "h2", {"perm": [0, 2, 3, 1]}),
        ("Erfc", "h2", "i"),
        ("Mul", "g half", "j"),
        ("Mul", "i j", "k"),
        ("Reshape", "k flat", "l"),
        ("MatMul", "l matrix", "m"),
        ("Add", "m bias", "n"),
        ("Softmax", "n", "y"),
    ]
    w, matrix, bias = (RNG.normal(size=shape).astype("f") for shape in [(4, 3, 3, 3), (24, 5), 5])
    constants = {"scale": 1 / 127.5, "one": 1.0, "root": -(0.5**0.5), "half": 0.5, "flat": [-1, 24]}
    path = write_model(
        tmp_path / "m.onnx", nodes, ["N", 12, 8, 3], w=w, matrix=matrix, bias=bias, **constants
    )
    result = cnnctl.import_onnx(path, tmp_path / "n.yaml")
    assert list_types(result.path) == "conv max_pool avg_pool slice gelu dense"
    assert read_layers(result.path)[0].name == "stem" and "softmax" in "".join(result.notes)

    x = torch.rand(2, 3, 12, 8, generator=torch.manual_seed(0))
    y = F.conv2d(F.pad(2 * x - 1, [0, 1, 0, 1]), torch.tensor(w), stride=2)
    y = F.max_pool2d(F.pad(y, [0, 1, 0, 1], value=-np.inf), 3, 2)
    y = F.gelu(F.avg_pool2d(y, 2, 1, 1, count_include_pad=False)[:, :, 1:, 1:])
    wanted = y.permute(0, 2, 3, 1).flatten(1) @ torch.tensor(matrix) + torch.tensor(bias)
    torch.testing.assert_close(run_in_pytorch(result.path, x, 5), wanted, atol=1e-3, rtol=1e-4)


def test_random_windows_and_bounds(tmp_path):
    """The import checks itself, and here its files are also run without it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for seed in range(32):
        rng = np.random.default_rng(seed)
        kernel, stride = rng.integers(2, 5, 2), rng.integers(1, 4, 2)
        window = {"kernel_shape": kernel.tolist(), "strides": stride.tolist()}
        pads = {"pads": rng.integers(0, np.tile(kernel, 2)).tolist()}
        same = {"auto_pad": "SAME_UPPER", **window, "strides": np.minimum(stride, kernel).tolist()}
        node = [
            ("Conv", "a w", "b", window | pads),
            ("ConvTranspose", "a w", "b", window | pads),
            ("ConvTranspose", "a w", "b", same),
            ("MaxPool", "a", "b", same),
            ("AveragePool", "a", "b", same),
            ("AveragePool", "a", "b", window | pads | {"count_include_pad": 1}),
            ("HardSigmoid", "a", "b", {"alpha": rng.uniform(0.1, 1)}),
            ("Clip", "a low high", "b"),
        ][seed % 8]
        nodes = [("Conv", "x u", "a"), node, ("Conv", "b u", "y")]
        constants = {"w": rng.normal(size=(2, 2, *kernel)), "u": rng.normal(size=(2, 2, 1, 1)), "low": -1.0}
        path = write_model(tmp_path / "m.onnx", nodes, [1, 2, 8, 9], high=rng.uniform(0, 2), **constants)
        x = rng.standard_normal((1, 2, 8, 9), np.float32)
        (wanted,) = onnxruntime.InferenceSession(path, options).run(None, {"x": x})
        actual = run_in_pytorch(cnnctl.import_onnx(path, tmp_path / "n.yaml").path, torch.tensor(x), 2)
        np.testing.assert_allclose(actual, wanted, atol=1e-4, err_msg=str(node))


IMPORTABLE = [name for name in CASES if name != "detect"]  # The decoding of boxes has no translation.
SIZE_DEPENDENT = [name for name in CASES if name.startswith(("upsample_to", "group_norm", "conv as in"))]


@pytest.mark.parametrize(
    ("case", "free_size"),
    [*((name, False) for name in IMPORTABLE), *((name, True) for name in SIZE_DEPENDENT)],
)
def test_cnnctls_own_export_of_every_layer(case, free_size, tmp_path):
    layers = [*CASES[case], {"type": "conv", "channels": 2, "kernel": 1}]
    probe, graph = Probe(layers, SHAPE, training=False), GraphBuilder()
    weights = {
        p.name: p.to_torch(probe.values[p.tensor])
        for p in (*probe.network.parameters, *probe.network.statistics)
    }
    given = {"input": operators.Value("x", *SHAPE)}
    (y,) = translate(graph, parse_layers(layers), given, {"output": CLASSES}, weights, free_size).values()
    ports = {"x": Port("x", (SHAPE[2], *SHAPE[:2]))}, {"y": Port(y.name, (y.channels, y.height, y.width))}
    onnx.save(graph.make_model(*ports), tmp_path / "m.onnx")
    result = cnnctl.import_onnx(tmp_path / "m.onnx", tmp_path / "n.yaml")
    probe.run()
    x = torch.tensor(probe.values[probe.x].transpose(0, 3, 1, 2)).float()
    wanted = probe.read(probe.y).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(
        run_in_pytorch(result.path, x, 2).reshape(wanted.shape), wanted, rtol=1e-3, atol=1e-3
    )
