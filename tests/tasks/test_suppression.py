import numpy as np
import pytest
import torch

from cnnctl.tasks.suppression import select_boxes
from tests.peer_detection import measure_overlap


@pytest.mark.parametrize(
    ("cells", "min_score", "max_overlap", "max_boxes"),
    [
        (1, 0.0, 0.5, 5),
        (50, 1.0, 0.5, 5),
        (300, 0.25, 0.6, 1000),
        (300, 0.001, 0.3, 40),
        (2000, 0.0, 0.05, 1000),
    ],
)
def test_agrees_with_taking_one_box_after_another(cells, min_score, max_overlap, max_boxes):
    rng = np.random.default_rng(cells)
    corners = rng.uniform(0, 100, (cells, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 40, (cells, 2))]).astype(np.float32)
    logits = rng.normal(0, 2, (cells, 3)).round(2).astype(np.float32)  # Rounding makes ties.
    scores = 1 / (1 + np.exp(-logits))

    expected, is_dropped = [], scores <= min_score
    for cell, label in zip(*np.divmod(np.argsort(-scores, axis=None, kind="stable"), 3)):
        if not is_dropped[cell, label]:
            expected.append([*boxes[cell], label, scores[cell, label]])
            overlaps, _ = measure_overlap(torch.tensor(boxes[cell]), torch.tensor(boxes))
            is_dropped[:, label] |= overlaps.numpy() > max_overlap
    (kept,) = select_boxes(np.hstack([boxes, logits])[None, :, None], min_score, max_overlap, max_boxes)
    assert kept.tolist() == expected[:max_boxes]
