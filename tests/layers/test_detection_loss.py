"""The detect layer and its loss, against an independent version in PyTorch."""

import numpy as np
import pytest
import torch

from cnnctl.compiler.autodiff import differentiate
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.dtypes import DType
from cnnctl.layers import OUTPUT, Layer, Loss, build_network
from cnnctl.tasks.suppression import select_boxes
from cnnctl.training.step.feed import make_batch
from tests.layers.harness import compile_graph, make_buffer
from tests.peer_detection import Detect, compute_detection_loss
from tests.synthetic import plan_ops

ROWS, CLASSES, STRIDES, SIZE = 3, 3, (8, 16, 32), (52, 70)


class Detector:
    """The loss of a detect layer whose maps are given, and its gradient for each map."""

    def __init__(self, boxes, size=SIZE, **settings):
        self.spec, self.graph = (
            Loss.parse({"type": "task_aligned", **settings}),
            Graph(Precision(DType.float64)),
        )
        self.maps = {
            f"{kind}{stride}": make_buffer((ROWS, -(-size[0] // stride), -(-size[1] // stride), channels))
            for stride in STRIDES
            for kind, channels in (("scores", CLASSES), ("boxes", 4))
        }
        graph, self.target = self.graph, make_buffer((ROWS, boxes, 5))
        layer = Layer.parse({"type": "detect", "from": list(self.maps), "strides": STRIDES})
        network = build_network(graph, make_batch(), [layer], self.maps, {OUTPUT: CLASSES}, training=True)
        total = graph.sum(lambda x: x, self.spec.compute_losses(graph, network.outputs[OUTPUT], self.target))
        shares = graph.sum(lambda x: x, self.spec.compute_sample_weights(graph, self.target))
        self.loss = graph.map(lambda a, b: a / b, total, shares)
        self.gradients = list(differentiate(graph, self.loss, list(self.maps.values())).values())

    def draw_maps(self, rng):
        return [rng.normal(0, 0.6 if "boxes" in name else 3, x.shape) for name, x in self.maps.items()]

    def run(self, device, maps, target):
        runtime, run = compile_graph(self.graph, [self.loss, *self.gradients], device)
        for tensor, values in zip([*self.maps.values(), self.target], [*maps, target]):
            runtime.write(tensor, values)
        run()
        return float(runtime.read(self.loss)), [runtime.read(x).copy() for x in self.gradients]


def draw_target(rng, boxes):
    """The first image is full, the second has padding and ignored regions, and the third is background."""
    centres = rng.uniform(0, SIZE[::-1], (ROWS, boxes, 2))
    halves = np.exp(rng.uniform(-0.5, 3.5, (ROWS, boxes, 2)))
    labels = rng.integers([[0], [-2], [-1]], [[CLASSES], [CLASSES], [0]], (ROWS, boxes))
    return np.dstack([(centres - halves).clip(0), np.minimum(centres + halves, SIZE[::-1]), labels])


def compare_with_pytorch(device, boxes, seed=0, **settings):
    rng, detector = np.random.default_rng(seed), Detector(boxes, **settings)
    maps, target = detector.draw_maps(rng), draw_target(rng, boxes)
    loss, gradients = detector.run(device, maps, target)

    leaves, detect = [torch.tensor(x, requires_grad=True) for x in maps], Detect(STRIDES)
    output = detect(*(x.permute(0, 3, 1, 2) for x in leaves))
    expected = compute_detection_loss(detector.spec, output, torch.tensor(target), detect.grid)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-11)
    for gradient, leaf in zip(gradients, leaves):
        np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("boxes", "settings"), [(1, {}), (9, {"top_k": 3, "alpha": 0.5, "beta": 2, "box_weight": 5}), (300, {})]
)
def test_loss_and_gradients_agree_with_pytorch(boxes, settings):
    compare_with_pytorch("reference", boxes, seed=boxes, **settings)


def test_every_device_agrees_with_pytorch(device):
    compare_with_pytorch(device, boxes=12)


def test_its_kernels_compile_for_cuda():
    from tests.backends.test_cuda import Compiler  # Without NVRTC, this import skips the test.

    detector, compiler = Detector(boxes=12), Compiler()
    plan = plan_ops(detector.graph.ops, [detector.loss, *detector.gradients], compiler)
    compiler.assert_compiles(plan.launches)


def test_an_object_between_the_anchor_points_is_learned():
    detector = Detector(boxes=1)
    maps = [np.full(x.shape, -4.6 if "scores" in name else 0.0) for name, x in detector.maps.items()]
    target = np.array([[[15, 23, 17, 25, 2]]] * ROWS)  # The nearest anchor points are 3 pixels outside it.
    for box_rate in np.geomspace(0.4, 0.002, 60):
        gradients = detector.run("reference", maps, target)[1]
        maps = [x - rate * np.sign(dx) for x, dx, rate in zip(maps, gradients, [0.2, box_rate] * 3)]
    output = Detect(STRIDES)(*(torch.tensor(x).permute(0, 3, 1, 2) for x in maps)).permute(0, 2, 3, 1)
    ((*corners, label, score),) = select_boxes(output.numpy(), 0.25, 0.6, 10)[0]
    assert label == 2 and score > 0.8 and corners == pytest.approx([15, 23, 17, 25], abs=0.2)


def test_no_tensor_grows_with_the_product_of_objects_and_cells():
    boxes, cells = 1000, 80 * 80 + 40 * 40 + 20 * 20
    ops = Detector(boxes, size=(640, 640)).graph.ops
    assert max(tensor.size for op in ops for tensor in op.writes) < ROWS * boxes * cells / 100
