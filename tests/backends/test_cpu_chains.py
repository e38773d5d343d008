"""The kernels that predict with constant filters, on seeded networks, against the reference back end."""

import random

import numpy as np
import pytest

from cnnctl.backends.cpu import CpuBackend, chains
from cnnctl.backends.reference import ReferenceBackend
from cnnctl.compiler.program import UnfusedProgram
from cnnctl.compiler.runtime import Runtime
from cnnctl.data import Preprocessing, Signature
from cnnctl.graph.builder import Precision
from cnnctl.graph.dtypes import DType
from cnnctl.job import parse_job
from cnnctl.kernels.cpu.target import Target
from cnnctl.layers import INPUT, OUTPUT
from cnnctl.tasks import Classification
from cnnctl.training.step.inference import Inference
from cnnctl.training.step.planner import plan_inference
from tests.backends.test_cpu import TARGETS

ZEN5 = Target("x86_64-unknown-linux-gnu", "znver5", "+avx,+fma,+avx512f,+sse4a,+avx512vp2intersect")


@pytest.fixture(autouse=True)
def chain_small_networks(monkeypatch):
    monkeypatch.setattr(chains, "MIN_IMAGE_FLOPS", 0)


def conv(channels, kernel=1, **more):
    return {"type": "conv", "channels": channels, "kernel": kernel, **more}


def predict(layers, x, backend, dtype=DType.float32, change=lambda name, values: values):
    """Return the last layer's map and its mean, for seeded weights, and then the number of chains."""
    head = [{"type": "global_avg_pool"}, {"type": "dense", "units": 2}]
    job = parse_job({"data": {"train": "unread"}, "model": {"layers": [*layers, *head]}})
    rule = Preprocessing(size=x.shape[1:3], channels=x.shape[3], dtype="float32", mean=(0,), std=(1,))
    signature = Signature(inputs={INPUT: rule}, outputs={OUTPUT: Classification(classes=("a", "b"))})
    inference = Inference(job, signature, len(x), Precision(dtype))
    results = [layer.output for layer in inference.layers[-3:-1]]
    program = UnfusedProgram(inference.program.ops, [*results, *inference.program.outputs])
    plan = plan_inference(program, job, backend, Precision(dtype))
    runtime, rng = Runtime(backend, [plan]), np.random.default_rng(0)
    for parameter in inference.layout.parameters:
        shape = parameter.tensor.shape
        values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))
        runtime.write(parameter.tensor, change(parameter.name, values).astype(np.float32))
    executable = runtime.link(plan)
    runtime.write(inference.stored.inputs[INPUT], x)
    runtime.write(inference.batch.valid, len(x))
    executable.run()
    pixels = [runtime.read(result).reshape(len(x), -1) for result in results]
    return np.hstack(pixels), sum("\nchain " in getattr(each.kernel, "key", "") for each in plan.launches)


def check(layers, x, backend, **more):
    expected, _ = predict(layers, x, ReferenceBackend(), DType.float64, **more)
    found, count = predict(layers, x, backend, **more)
    errors = abs(found - expected).max(axis=1) / abs(expected).max(axis=1)
    assert count and errors.max() < 2e-5


def draw_images(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def draw_block(rng, channels):
    """Draw an inverted bottleneck that may lack any part, and may have squeeze-excite or a residual."""
    wide, activation = rng.choice([24, 70, 150]), rng.choice(["relu6", "silu", "gelu"])
    layers = [conv(wide, rng.choice([1, 1, 3]), stride=rng.choice([1, 1, 2]), name="wide"), activation]
    if rng.random() < 0.75:
        sizes = {"stride": rng.choice([1, 1, 2, 3]), "dilation": rng.choice([1, 1, 2])}
        depthwise = conv(wide, rng.choice([3, 3, 5, [1, 7]]), groups=wide, **sizes)
        layers += [depthwise, {"type": activation, "name": "mixed"}]
        if rng.random() < 0.3:
            gate = ["global_avg_pool", conv(wide), {"type": "sigmoid", "name": "gate"}]
            layers += [*gate, {"type": "multiply", "from": ["mixed", "gate"]}]
    layers.append(conv(channels, name="narrow"))
    if all(layer.get("stride", 1) == 1 for layer in layers if isinstance(layer, dict)):
        layers.append({"type": "add", "from": ["narrow", "start"]})
    return layers


@pytest.mark.parametrize("seed", range(10))
def test_random_blocks_at_each_vector_width(seed):
    rng = random.Random(seed)
    channels, target = rng.choice([3, 20, 64, 100]), [ZEN5, *TARGETS.values(), ZEN5][seed % 6]
    x = draw_images(rng.randint(1, 3), rng.randint(4, 20), rng.randint(4, 40), channels)
    layers = [{"type": "tanh", "name": "start"}, *draw_block(rng, channels)]
    check(layers, x, CpuBackend(rng.choice([1, 2, 7]), target))


def test_the_units_of_a_channel_or_of_another_sample_cost_no_digits():
    """Winograd's inner product adds pixels to weights. The depth is long enough to be cut into slices."""
    units = np.logspace(-6, 6, 400)
    x = draw_images(3, 3, 3, 400) * units * np.array([1e-9, 1, 1e9])[:, None, None, None]

    def change(name, values):
        return values / units[:, None] if name == "wide.weight" else values

    check([conv(96, name="wide", bias=False)], x.astype("f"), CpuBackend(2, ZEN5), change=change)


def test_bits_do_not_depend_on_threads():
    layers, x = [conv(200), "relu", conv(200, 3, groups=200), "relu", conv(64)], draw_images(1, 7, 7, 64)
    one, many = (predict(layers, x, CpuBackend(threads, ZEN5))[0] for threads in (1, 6))
    assert np.array_equal(one, many)


def test_one_image_streams_large_winograd_filters():
    layers, x = [conv(256), conv(260, 3)], draw_images(1, 13, 14, 4)
    check(layers, x, CpuBackend(2, ZEN5))
