"""Mean average precision, against pycocotools and against cases that are worked out by hand."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cnnctl.tasks import Detection
from cnnctl.tasks.box_metrics import Matches, find_best_threshold
from cnnctl.tasks.boxes import ANY_CLASS, Objects, Placement, Role

TASK, SIDE = Detection(classes=("a", "b", "c", "absent")), 64
# The input shows the image at half its width and a quarter of its height, with padding around it.
PLACEMENT = Placement((SIDE, SIDE), (slice(8, 24), slice(2, 34)))


def make_objects(rows):
    rows = np.array(rows, float).reshape(-1, 6)
    return Objects(rows[:, :4], rows[:, 4].astype(np.int32), rows[:, 5].astype(np.uint8), PLACEMENT)


def score(truths, detections, passes=1):
    """A truth is a row of corners, class and role. A detection is a row of corners, class and score."""
    tally, answers = TASK.kind.start_tally(len(TASK.classes), passes), []
    for rows in detections:
        rows = np.array(rows, float).reshape(-1, 6)
        answers.append(np.column_stack([PLACEMENT.to_input(rows[:, :4]), rows[:, 4:]]))
    tally.add(answers, [*map(make_objects, truths)])
    summary = TASK.summarise(tally)
    return TASK.measure(summary), TASK.score_classes(summary)


def run_pycocotools(truths, detections):
    def load(images, describe):
        rows = [(image, row) for image, own in enumerate(images) for row in own.tolist()]
        coco, annotations = COCO(), []
        for number, (image, (x0, y0, x1, y1, label, last)) in enumerate(rows, 1):
            place = {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            annotations.append(
                {"id": number, "image_id": image, "category_id": label, **place, **describe(last)}
            )
        coco.dataset = {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": label} for label in range(len(TASK.classes))],
            "annotations": annotations,
        }
        coco.createIndex()
        return coco

    ours = load(detections, lambda score: {"score": score})
    peer = COCOeval(load(truths, lambda role: {"iscrowd": int(role == Role.crowd)}), ours, "bbox")
    peer.params.areaRng, peer.params.maxDets = peer.params.areaRng[:1], [100]
    peer.evaluate(), peer.accumulate()
    return peer.eval["precision"][:, :, :, 0, 0].mean(axis=1)


def draw_image(rng, clutter):
    """Coarse corners and scores make many ties, and overlaps that are exactly at a threshold."""

    def draw_boxes(count):
        corners = rng.integers(1, 8, (count, 2)) * 4
        return np.column_stack(
            [corners, corners + rng.integers(2, 6, (count, 2)) * 4, rng.integers(0, 3, count)]
        )

    objects = draw_boxes(rng.choice([0, 3, 12]))
    near = np.repeat(objects, rng.integers(0, 4, len(objects)), axis=0)
    near[:, :4] += rng.choice([-2, 0, 0, 0, 1], (len(near), 4))
    found = np.vstack([near, draw_boxes(rng.choice([0, clutter]))])
    scores = np.sort(rng.integers(1, 9, len(found)))[::-1] / 8
    roles = rng.choice([Role.ordinary, Role.crowd], len(objects), p=[0.8, 0.2])
    return np.column_stack([objects, roles]), np.column_stack([rng.permutation(found), scores])


@pytest.mark.parametrize("seed", range(8))
def test_map_is_that_of_pycocotools(seed, monkeypatch):
    monkeypatch.setattr("cnnctl.tasks.box_metrics.MATCHED_AT_ONCE", (300, 3)[seed % 2])
    rng = np.random.default_rng(seed)
    truths, detections = zip(*(draw_image(rng, 340 if seed == 0 else 6) for _ in range(12)))
    (metrics, classes), expected = score(truths, detections), run_pycocotools(truths, detections)
    present = expected[:, expected[0] >= 0]
    wanted = {"map": present.mean(), "map_50": present[0].mean(), "map_75": present[5].mean()}
    assert {name: values.item() for name, values in metrics.items()} == pytest.approx(wanted, abs=1e-12)
    assert [each.ap for each in classes.values()] == pytest.approx([*present.mean(axis=0), None], abs=1e-12)


def test_a_difficult_object_is_neither_missed_nor_a_false_alarm():
    truths = [[0, 0, 8, 8, 0, 0], [20, 20, 40, 40, 0, Role.difficult], [50, 50, 60, 60, 0, Role.difficult]]
    twice, found = [[20, 20, 40, 40, 0, 0.9]] * 2, [0, 0, 8, 8, 0, 0.5]
    assert score([truths], [[*twice, found]])[0]["map"] == 1
    # Unlike a crowd, it does not excuse a small box inside it.
    assert score([truths], [[[22, 22, 26, 26, 0, 0.9], found]])[0]["map"] == 0.5


def test_a_region_without_a_class_excuses_every_class():
    truths = [[0, 0, 8, 8, 1, 0], [20, 20, 40, 40, ANY_CLASS, Role.crowd]]
    assert score([truths], [[[22, 22, 26, 26, 1, 0.9], [0, 0, 8, 8, 1, 0.5]]])[0]["map"] == 1


def test_an_image_with_hundreds_of_objects_can_score_in_full():
    boxes = [[x, y, x + 3, y + 3, 0] for x in range(0, 60, 3) for y in range(0, 60, 3)]
    metrics, classes = score([[[*box, 0] for box in boxes]], [[[*box, 0.5] for box in boxes]])
    assert (metrics["map"], classes["a"].count, classes["a"].recall) == (1, 400, 1)


def test_passes_are_scored_apart():
    truth, found = [[0, 0, 8, 8, 0, 0]], [[0, 0, 8, 8, 0, 0.5]]
    assert score([truth] * 4, [[], [], found, found], passes=2)[0]["map"].tolist() == [0, 1]


def test_the_best_threshold_has_the_highest_f1_and_parts_no_equal_scores():
    scores, outcomes = np.array([0.9, 0.8, 0.7, 0.5, 0.5, 0.5, 0.5]), np.array([0, -2, 1, 2, -1, -1, -1])
    assert find_best_threshold(Matches(np.zeros(7), scores, outcomes[:, None]), 3) == (0.7, 0.8)
