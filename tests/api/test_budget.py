from dataclasses import replace

import numpy as np
import pytest

import cnnctl
from cnnctl.api.starter.budget import draft_job
from cnnctl.api.starter.duration import DeviceSpeed
from cnnctl.api.starter.recipes import list_recipes
from cnnctl.data import Survey, load_data, survey
from cnnctl.job import load_job, parse_job
from cnnctl.layers import Loss
from cnnctl.tasks import Task

SLOW, LAPTOP, FAST = (DeviceSpeed("cpu", flops) for flops in (2e10, 4e11, 1e14))
PHOTOS = Survey(
    Task.parse({"type": "classification", "classes": ["a", "b"]}), 250, {}, (900, 1200), 3, True, (), 100, 0
)
MASKS = replace(PHOTOS, task=Task.parse({"type": "segmentation", "classes": ["a", "b"]}), size=(360, 480))

BOXES = replace(
    PHOTOS,
    task=Task.parse({"type": "detection", "classes": ["a", "b"]}),
    counts={"a": 900, "b": 30},
    small_box_side=70,
)


def draft(found, speed, time=None):
    text, seconds = draft_job(found, ["train: data"], speed, time=time)
    return parse_job(text), seconds


def test_few_photos_get_a_probe_unless_there_is_time_for_more():
    probe, _ = draft(PHOTOS, LAPTOP)
    assert probe.model.lr_mult == {"*": 0, "head": 1} and probe.data.augment == ()
    assert probe.data.size == (192, 256) and probe.train.time_limit is None
    for job, _ in (draft(PHOTOS, FAST), draft(PHOTOS, LAPTOP, time=3600)):
        assert "*" not in job.model.lr_mult and job.data.augment and job.data.size == (192, 256)


def test_small_images_are_enlarged_and_many_get_a_quicker_network():
    assert draft(replace(PHOTOS, samples=2000, size=(32, 32)), LAPTOP)[0].data.size == (128, 128)
    assert "mobilenet" in draft(replace(PHOTOS, samples=10**6), LAPTOP)[0].model.weights


def test_small_grey_images_are_not_mirrored_as_they_may_be_writing():
    def list_augmentations(**changes):
        return [each.type for each in draft(replace(PHOTOS, **changes), FAST)[0].data.augment]

    assert list_augmentations(size=(28, 28), channels=1) == ["crop"]
    assert list_augmentations(size=(28, 28)) == list_augmentations(channels=1) == ["crop", "flip"]


def test_very_thin_images_get_a_size_within_the_limit():
    assert draft(replace(PHOTOS, size=(2, 60_000)), FAST)[0].data.size == (32, 16_384)


def test_masks_get_a_pretrained_encoder_and_large_ones_get_patches():
    whole, _ = draft(MASKS, LAPTOP)
    assert "convnext" in whole.model.weights and whole.model.decoder == "segmentation"
    assert (whole.data.size, whole.data.resize) == ((360, 480), "stretch")
    tiled, _ = draft(replace(MASKS, size=(300, 4000)), FAST)
    assert (tiled.data.size, tiled.data.resize) == ((300, 384), "patch")
    shrunk, _ = draft(MASKS, SLOW)
    assert shrunk.data.size < (360, 480) and shrunk.data.resize == "stretch"


@pytest.mark.parametrize(
    ("size", "small_box_side", "expected"),
    [
        ((900, 1200), 70, (352, 480)),  # The small objects become about 28 pixels across.
        ((900, 1200), 400, (288, 384)),
        ((3000, 4000), 15, (896, 1184)),
        ((192, 256), 4, (384, 512)),
        ((32, 32), 12, (128, 128)),
    ],
)
def test_a_detectors_size_follows_its_small_objects(size, small_box_side, expected):
    best = list_recipes(replace(BOXES, size=size, small_box_side=small_box_side), scratch=False)[0]
    assert tuple(best.size) == expected


def test_a_detector_gets_a_smaller_backbone_before_it_gets_smaller_images():
    best, quick = (draft(BOXES, speed)[0] for speed in (FAST, LAPTOP))
    assert "convnext" in best.model.weights and "mobilenet" in quick.model.weights
    assert best.data.size == quick.data.size and quick.loss.type == "task_aligned"


@pytest.mark.parametrize(
    ("channels", "dtype", "scratch"), [(1, np.uint8, True), (3, np.float32, False), (5, np.uint16, False)]
)
def test_a_detectors_augmentation_suits_any_pixels(tmp_path, channels, dtype, scratch):
    images = np.random.default_rng(0).integers(0, 200, (10, 40, 40, channels)).astype(dtype)
    np.savez(tmp_path / "data.npz", x=images, y=np.tile([4, 4, 20, 30, 0], (10, 1, 1)))
    found = survey(tmp_path / "data.npz", task="detection")
    job = parse_job(draft_job(found, [f"train: {tmp_path / 'data.npz'}"], FAST, scratch).text)
    signature = load_data(job.data, outputs=job.targets).signature
    for augmentation in job.data.augment:
        augmentation.check(signature)
    assert ("color_jitter" in [each.type for each in job.data.augment]) == (dtype != np.float32)


@pytest.mark.parametrize("found", [replace(PHOTOS, samples=3000), MASKS], ids=["photos", "masks"])
@pytest.mark.parametrize("time", [120, 900, 7200])
def test_a_budget_is_kept(found, time):
    job, seconds = draft(found, LAPTOP, time)
    assert time / 10 < seconds <= time == job.train.time_limit


def test_the_command_takes_a_duration_and_says_when_it_is_too_short(job, cli):
    status, _, error = cli("init", "tiny.npz", "--time", "1s", "--out", "short.yaml")
    assert status == 0 and "cut it short" in error and load_job("short.yaml").train.time_limit == 1
    assert load_job(cnnctl.init("tiny.npz", time="1.5m").path).train.time_limit == 90
    for wrong in ("soon", "0", "-5", "inf", "nan"):
        status, _, error = cli("init", "tiny.npz", "--time", wrong)
        assert status == 2 and "--time needs a positive duration" in error


def test_sqrt_balanced_weights_are_the_roots_of_the_balanced_ones():
    loss = Loss.parse({"type": "cross_entropy", "weights": "sqrt_balanced"})
    weights = loss.compute_class_weights(["a", "b"], lambda: [90, 10], 100)
    np.testing.assert_allclose(weights, [(100 / 180) ** 0.5, 5**0.5])
