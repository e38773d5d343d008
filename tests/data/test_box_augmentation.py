"""Boxes follow their images. Each object is a patch in a channel of its own, so pixels show where it went."""

import numpy as np
import pytest

from cnnctl.data import Augmentation, Preprocessing, Signature
from cnnctl.errors import InputError
from cnnctl.tasks import Detection
from cnnctl.tasks.boxes import Objects, Placement, Role
from cnnctl.tasks.targets.boxes import pad_boxes
from tests.data.assembly import run_assembly

ROWS, SIZE = 8, (40, 56)
TASK = Detection(classes=[*map(str, range(ROWS))])
WHOLE = Placement(SIZE, (slice(0, SIZE[0]), slice(0, SIZE[1])))
GEOMETRIC = ["shear_x", "translate_y", "rotate"]


def augment(chain, **options):
    rng, images = np.random.default_rng(0), np.zeros((ROWS, *SIZE, ROWS), np.uint8)
    boxes = np.tile([0.0, 0, 0, 0, -1], (ROWS, 2, 1))
    for row in range(ROWS):
        (x, y), (width, height) = rng.integers(4, 20, 2), rng.integers(10, 18, 2)
        images[row, y : y + height, x : x + width, row] = 255
        boxes[row, 1] = x, y, x + width, y + height, row
    return boxes, *run_assembly(chain, images, masks=boxes, task=TASK, **options)


def measure_patch(plane):
    ys, xs = np.nonzero(plane > 0.5)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])


@pytest.mark.parametrize(
    ("chain", "tolerance"),
    [
        (["flip", {"type": "flip", "direction": "vertical"}, {"type": "crop", "padding": 12}], 1e-9),
        ([{"type": "random_resized_crop", "scale": [0.3, 1]}], 1),
        (["scale_jitter", "flip"], 1),
        ([{"type": "rotate", "degrees": 10}], 1.5),
        ([{"type": "rand_augment", "num_ops": 1, "magnitude": 6, "operations": GEOMETRIC}], 2),
        (["flip", "mosaic"], 1),
        ([{"type": "mosaic", "probability": 0.5}, "scale_jitter"], 1.5),
    ],
)
def test_boxes_enclose_what_is_left_of_their_objects(chain, tolerance):
    before, images, targets = augment(chain)
    kept = 0
    for image, target in zip(images, targets):
        boxes = {int(row[4]): row[:4] for row in target if row[4] >= 0}
        assert not target[target[:, 4] < 0, :4].any()
        for label in range(ROWS):
            if label in boxes:
                np.testing.assert_allclose(boxes[label], measure_patch(image[..., label]), atol=tolerance)
            else:  # A fifth of an object may be left, and it may have been enlarged.
                assert image[..., label].sum() < 0.6 * np.prod(before[label, 1, 2:4] - before[label, 1, :2])
        kept += len(boxes)
    assert kept >= ROWS / 2 and not np.array_equal(before, targets)


def test_a_compiled_mosaic_is_the_reference_and_pads_a_short_batch():
    _, *expected = augment(["mosaic"], valid=5)
    _, images, targets = augment(["mosaic"], valid=5, device="cpu")
    np.testing.assert_allclose(images, expected[0], atol=1e-9)
    np.testing.assert_allclose(targets, expected[1], atol=1e-9)
    assert (targets[5:] == targets[4]).all() and targets[..., 4].max() < 5


def test_a_mosaic_ends_after_its_epochs():
    before, images, targets = augment([{"type": "mosaic", "epochs": 3}], step=3)
    np.testing.assert_allclose(targets[:, :2], before, atol=1e-9)
    assert (targets[:, 2:, 4] == -1).all()
    np.testing.assert_allclose(images, augment([])[1], atol=1e-9)


def test_cutout_drops_the_objects_that_it_hides():
    _, whole, _ = augment([])
    _, images, targets = augment([{"type": "cutout", "size": 40}])
    is_visible = images.sum(axis=(1, 2, 3)) >= 0.2 * whole.sum(axis=(1, 2, 3))
    assert 0 < is_visible.sum() < ROWS and ((targets[:, 1, 4] >= 0) == is_visible).all()


@pytest.mark.parametrize(("name", "task"), [("mixup", TASK), ("cutmix", TASK), ("mosaic", "segmentation")])
def test_an_augmentation_that_the_targets_cannot_follow_is_refused(name, task):
    rule = Preprocessing(size=SIZE, channels=1, mean=[0], std=[1])
    with pytest.raises(InputError, match=f"data.augment: {name}"):
        Augmentation.parse(name).check(Signature(inputs={"x": rule}, outputs={"y": task}))


def test_one_crowded_image_does_not_enlarge_the_step_and_teaches_no_false_background():
    def make(count):
        corners = np.random.default_rng(count).uniform(0, 36, (count, 2))
        roles = np.full(count, Role.ordinary)
        return Objects(np.hstack([corners, corners + 4]), np.zeros(count, np.int32), roles, WHOLE)

    y, rows = np.array([make(count) for count in [3] * 9 + [2000]]), np.arange(10)
    task = TASK.fit_scaling(y, rows)
    assert (task.max_objects, task.max_boxes) == (128, 4000)
    assert "task.max_objects to 2000" in task.list_training_notes(y, rows)[0]
    *objects, region = pad_boxes(y, 128)[-1]
    is_covered = ((y[-1].boxes[:, :2] >= region[:2]) & (y[-1].boxes[:, 2:] <= region[2:4])).all(axis=1)
    is_kept = np.isin(y[-1].boxes[:, 0], np.array(objects)[:, 0])
    assert region[4] == -2 and is_kept.sum() == 127 and (is_covered | is_kept).all()
