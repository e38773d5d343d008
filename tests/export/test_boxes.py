"""The suppression inside an ONNX model, against the one that `predict` uses."""

import numpy as np
import pytest

from cnnctl.export.onnx.boxes import add_suppression
from cnnctl.export.onnx.builder import GraphBuilder, Port
from cnnctl.export.onnx.operators import Value
from cnnctl.layers import OUTPUT
from cnnctl.tasks import Detection
from cnnctl.tasks.suppression import select_boxes
from tests.export.runtimes import run_in_onnxruntime


@pytest.mark.parametrize(("cells", "max_boxes"), [(1, 300), (200, 300), (200, 7)])
def test_it_keeps_the_boxes_that_predict_keeps(cells, max_boxes):
    rng, task = np.random.default_rng(cells), Detection(classes=("a", "b", "c"), max_boxes=max_boxes)
    centres, halves = rng.uniform(0, 40, (4, cells, 1, 2)), rng.uniform(8, 16, (4, cells, 1, 2))
    logits = rng.normal(-1, 2, (4, cells, 1, 3))
    logits[1] = -9  # This image has no object.
    values = np.concatenate([centres - halves, centres + halves, logits], axis=3, dtype=np.float32)

    graph = GraphBuilder()
    outputs = add_suppression(graph, OUTPUT, Value("x", cells, 1, 7), task)
    model = graph.make_model({"x": Port("x", (7, cells, 1))}, outputs)
    found = run_in_onnxruntime(model.SerializeToString(), {"x": values.transpose(0, 3, 1, 2)})
    rows = np.dstack([found["boxes"], found["classes"], found["scores"]])
    for own, expected in zip(rows, select_boxes(values, task.min_score, task.max_overlap, max_boxes)):
        padding = np.tile([0, 0, 0, 0, -1, 0], (max_boxes - len(expected), 1))
        np.testing.assert_allclose(own, np.concatenate([expected, padding]), atol=1e-6)
