import numpy as np
import pytest
import torch

from cnnctl.compiler.autodiff import differentiate
from cnnctl.errors import InputError
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.dtypes import DType
from cnnctl.layers import CrossEntropy, Loss
from cnnctl.tasks import Classification
from tests.layers.harness import DEVICES, compile_graph, make_buffer
from tests.peer import IGNORED, peer_loss

SCALES = np.array([1, 1, 1, 3, 30, 1000]).reshape(6, 1, 1, 1)  # The last rows have huge logits.


def compare_with_pytorch(case, logits, target, weights, device):
    """Check the mean loss and its gradient. The network may have more outputs than there are weights."""
    spec, graph = Loss.parse(case), Graph(Precision(DType.float64))
    is_soft, outputs = target.ndim == 2, logits.shape[3]
    x, t = make_buffer(logits.shape), make_buffer(target.shape, DType.float64 if is_soft else DType.int32)
    w = None if weights is None else make_buffer(weights.shape)
    total = graph.sum(lambda v: v, spec.compute_losses(graph, x, t, w))
    if shares := spec.compute_sample_weights(graph, t, w):
        loss = graph.map(lambda a, b: a / b, total, graph.sum(lambda v: v, shares))
    else:
        loss = graph.map(lambda a: a / len(logits), total)
    gradient = differentiate(graph, loss, [x])[x]
    runtime, run = compile_graph(graph, [loss, gradient], device)
    for tensor, value in [(x, logits), (t, target), *([(w, weights)] if w else [])]:
        runtime.write(tensor, value)
    run()

    leaf = torch.tensor(logits, requires_grad=True)
    given = leaf.permute(0, 3, 1, 2) if target.ndim == 3 else leaf.flatten(1)
    if is_soft:
        target = np.pad(target, [(0, 0), (0, outputs - target.shape[1])])
    if weights is not None:
        weights = torch.tensor(np.pad(weights, (0, outputs - len(weights)), constant_values=1))
    expected = peer_loss(spec, weights)(given, torch.tensor(np.where(target < 0, IGNORED, target)))
    expected.backward()
    assert runtime.read(loss) == pytest.approx(expected.item(), rel=1e-12)
    np.testing.assert_allclose(runtime.read(gradient), leaf.grad, atol=1e-12)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    "case",
    ["cross_entropy", {"type": "cross_entropy", "smoothing": 0.2}, "focal", {"type": "focal", "gamma": 0.5}],
    ids=str,
)
def test_agrees_with_pytorch_on_huge_logits_and_spare_outputs(case, soft, weighted, device):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((6, 1, 1, 5)) * SCALES
    target = rng.dirichlet(np.ones(4), 6) if soft else rng.integers(0, 4, 6)
    compare_with_pytorch(case, logits, target, rng.uniform(0.5, 3, 4) if weighted else None, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keys", [{}, {"gamma": 0.5, "alpha": 0.9}, {"gamma": 0, "alpha": -1}], ids=str)
def test_sigmoid_focal_agrees_with_pytorch_on_hard_and_soft_targets(keys, device):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((6, 1, 1, 4)) * SCALES
    logits[0, 0, 0, :2] = 0
    target = rng.choice([0, 0.3, 1], (6, 4))
    compare_with_pytorch({"type": "sigmoid_focal", **keys}, logits, target, rng.uniform(0.5, 3, 4), device)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("case", ["focal", "dice", {"type": "dice", "cross_entropy": 2}], ids=str)
def test_mask_losses_agree_with_pytorch_on_ignored_pixels(case, weighted):
    rng = np.random.default_rng(0)
    logits, mask = rng.standard_normal((6, 3, 2, 4)) * SCALES, rng.integers(-1, 3, (6, 3, 2))
    mask[:2] = -1
    mask[1, 0, 0] = 0  # The labelled pixels of this image weigh less than 1 in all.
    compare_with_pytorch(case, logits, mask, np.array([0.1, 1, 4]) if weighted else None, "reference")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 1, 1), "at least two outputs.*units: classes"),
        ((1, 1, 3), "needs 5 outputs for 5 classes, but the model has 3"),
        ((2, 2, 5), "2x2x5 map"),
    ],
)
def test_refuses_an_output_that_cannot_score_the_classes(shape, message):
    with pytest.raises(InputError, match=message):
        Classification(classes=[*"abcde"]).check(shape, (8, 8))


def test_a_loss_of_ones_own_does_not_take_boxes_for_a_mask():
    graph, loss = Graph(Precision()), CrossEntropy()
    boxes, mask = (graph.tensor((2, 7, 5), dtype) for dtype in (DType.float32, DType.int32))
    assert Loss.compute_sample_weights(loss, graph, boxes) is None
    assert Loss.compute_sample_weights(loss, graph, mask).shape == (2,)


def test_class_weights_by_place_by_name_and_balanced():
    def weights(given):
        return CrossEntropy(weights=given).compute_class_weights(["cat", "dog"], lambda: [30, 10], 40)

    assert weights(None) is None
    assert list(weights([1, 2])) == list(weights({"dog": 2})) == [1, 2]
    assert weights("balanced") == pytest.approx([2 / 3, 2])
    with pytest.raises(InputError, match="did you mean 'dog'"):
        weights({"dogs": 2})
    with pytest.raises(InputError, match="has 3 weights, but the data has 2 classes"):
        weights([1, 2, 3])
