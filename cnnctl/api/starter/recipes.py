"""Lists the recipes that suit some data, from the most accurate to the quickest.

A recipe is a template in `templates/` with the values to fill it with. docs/init.md has the measurements
behind these rules.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from cnnctl.data import Survey
from cnnctl.data.limits import MAX_SIDE

ACCURATE_WEIGHTS = "hf:timm/convnext_tiny.fb_in22k_ft_in1k"
QUICK_WEIGHTS = "hf:timm/mobilenetv3_large_100.ra_in1k"

SIDES = (224, 160, 128, 96, 64)  # Classifiers see about as many pixels as a square with one of these sides.
LARGEST_WHOLE_IMAGE = 640 * 640  # A segmenter learns from patches of images that have more pixels.
PATCH_SIDE = 384
SMALL_OBJECT_SIDE = 28  # A detector's input is scaled so that its small objects are so many pixels across.


@dataclass(frozen=True)
class Recipe:
    template: str
    rate: str  # This is the learning rate, as it is written in the job.
    batch_size: int
    epochs: int
    least_epochs: int = 1  # If there is no time for so many, the next recipe does better.
    size: list[int] = field(default_factory=list)  # This is the height and width of the network's input.
    patches: bool = False
    weights: str = ""
    lr_mult: str = ""  # This is `model.lr_mult`, as it is written in the job.
    stage_channels: list[int] = field(default_factory=list)
    augment: tuple[str, ...] = ()  # These are the names of the augmentations in job.yaml.j2.


def list_recipes(found: Survey, scratch: bool) -> list[Recipe]:
    """With `scratch`, no recipe uses pretrained weights."""
    if found.size == (1, 1):
        return [Recipe("table", "3e-3", 64, _count_epochs(found, 200_000, least=10, most=100))]
    is_small = min(found.size) < 64
    if found.task.type == "segmentation":
        return [_make_small_unet(found)] if scratch or is_small else list(_list_pretrained_segmenters(found))
    if found.task.type == "detection":
        return list(_list_detectors(found, scratch))
    if scratch or (is_small and not found.from_files):
        return [_make_plain_network(found)]
    return list(_list_pretrained_classifiers(found))


def choose_default_budget(found: Survey) -> float:
    """Return the seconds that training may take if the user names no time. More data deserves more."""
    if found.task.type in ("segmentation", "detection"):
        return min(max(2.5 * found.samples, 300), 1800)
    return min(max(0.2 * found.samples, 60), 1800)


def _list_pretrained_classifiers(found: Survey) -> Iterator[Recipe]:
    """Fine-tune all layers, then only the last stage, then only the head, and last a smaller network.

    These networks halve their input five times, so small images are enlarged. Large ones are shrunk only so
    far for fine-tuning, because beyond that a probe on sharper images does better.
    """
    own_side = math.sqrt(math.prod(found.size))
    sides = [side for side in SIDES if side <= max(own_side, 128)]
    sizes = [_scale_size(found.size, side, multiple=32) for side in sides]
    fine_tuning = Recipe(
        "pretrained",
        "2e-4",
        batch_size=32,
        epochs=_count_epochs(found, 8_000, least=3, most=30),
        least_epochs=_count_epochs(found, 3_000, least=3, most=20),
        weights=ACCURATE_WEIGHTS,
        lr_mult="{head: 10}",
        # Small grey images are often digits or letters, whose meaning changes in a mirror.
        augment=_choose_augmentation(found, flips=found.channels >= 3 or min(found.size) >= 64),
    )
    for side, size in zip(sides, sizes):
        if side >= min(2 * own_side, 160):
            yield replace(fine_tuning, size=size)

    # Without augmentation, the frozen layers run only once for each image.
    frozen = replace(fine_tuning, size=sizes[0], augment=())
    yield replace(frozen, rate="3e-4", lr_mult="{'*': 0, stages.3: 1, head: 10}")
    epochs = _count_epochs(found, 50_000, least=5, most=20)
    probe = replace(frozen, rate="2e-3", lr_mult="{'*': 0, head: 1}", epochs=epochs, least_epochs=5)
    for size in sizes[:3]:
        yield replace(probe, size=size)
    yield replace(probe, size=sizes[:3][-1], weights=QUICK_WEIGHTS)


def _list_pretrained_segmenters(found: Survey) -> Iterator[Recipe]:
    """Fine-tune all layers at full resolution, and then train only the decoder, on ever smaller images."""
    patches = math.prod(found.size) > LARGEST_WHOLE_IMAGE
    fine_tuning = Recipe(
        "pretrained",
        "2e-4",
        batch_size=4,
        epochs=_count_epochs(found, 2_200, least=4, most=100),
        least_epochs=_count_epochs(found, 1_000, least=2, most=40),
        size=[min(side, PATCH_SIDE) if patches else side for side in found.size],
        patches=patches,
        weights=ACCURATE_WEIGHTS,
        lr_mult="{head: 20}",
        augment=("zoom", "flip"),
    )
    yield fine_tuning
    frozen = replace(fine_tuning, rate="4e-3", lr_mult="{'*': 0, head: 1}", augment=())
    yield frozen
    for side in (512, 384, 288, 224, 160, 128):
        if side**2 < math.prod(found.size):
            yield replace(frozen, size=_scale_size(found.size, side, multiple=32), patches=False)


def _list_detectors(found: Survey, scratch: bool) -> Iterator[Recipe]:
    """Fine-tune all of a large backbone, and then all of a small one, on ever smaller images."""
    side = _choose_detector_side(found)
    quick = Recipe(
        "detection",
        "1e-3",
        batch_size=8,
        epochs=_count_epochs(found, 8_000, least=12, most=150),
        least_epochs=_count_epochs(found, 5_000, least=4, most=50),
        size=_scale_size(found.size, side, multiple=32),
        weights="" if scratch else QUICK_WEIGHTS,
        lr_mult="{head: 2}",
    )
    if scratch:
        quick = replace(quick, rate="2e-3", epochs=3 * quick.epochs)
    else:
        yield replace(quick, rate="2e-4", weights=ACCURATE_WEIGHTS, lr_mult="{head: 10}")
    yield quick
    while (side := 0.8 * side) > 240:
        yield replace(quick, size=_scale_size(found.size, side, multiple=32))


def _choose_detector_side(found: Survey) -> float:
    """Return the side of a square with the area at which the small objects can still be found.

    Large objects need some resolution too, for exact boxes. Enlarging an image adds no detail, but it does
    bring tiny objects to the size of a cell.
    """
    own_side = math.sqrt(math.prod(found.size))
    wanted = own_side * SMALL_OBJECT_SIDE / max(found.small_box_side, SMALL_OBJECT_SIDE / 2)
    return min(max(wanted, min(own_side, 320), 128), 1024)


def _make_plain_network(found: Survey) -> Recipe:
    """Train a small VGG-style network, with more stages for larger images."""
    size = _scale_size(found.size, min(math.sqrt(math.prod(found.size)), 64), multiple=1)
    stages = max(1, (min(size) // 3).bit_length() - 1)
    return Recipe(
        "from_scratch",
        "4e-3",
        batch_size=64,
        epochs=_count_epochs(found, 300_000, least=5, most=60),
        size=size,
        stage_channels=[min(32 * 2**stage, 256) for stage in range(stages)],
        # Grey images are often digits or letters, whose meaning changes in a mirror.
        augment=_choose_augmentation(found, flips=found.channels == 3),
    )


def _make_small_unet(found: Survey) -> Recipe:
    """Train a small U-Net. It halves its input three times, so each side is a multiple of 8."""
    return Recipe(
        "segmentation",
        "3e-3",
        batch_size=8,
        epochs=_count_epochs(found, 5_000, least=10, most=100),
        size=[min(max(round(side / 8), 1) * 8, 128) for side in found.size],
        patches=max(found.size) > 160,  # Shrinking the images would lose thin objects.
        stage_channels=[16, 32, 64],
        augment=("shift", "flip"),
    )


def _choose_augmentation(found: Survey, flips: bool) -> tuple[str, ...]:
    """Regression gets none, as its target may be a position or an angle."""
    if found.task.type == "regression":
        return ()
    return ("shift", "flip") if flips else ("shift",)


def _count_epochs(found: Survey, samples_in_all: int, least: int, most: int) -> int:
    """Return how many epochs it takes to see `samples_in_all` samples, within the two limits."""
    return min(max(math.ceil(samples_in_all / found.samples), least), most)


def _scale_size(size: tuple[int, int], side: float, multiple: int) -> list[int]:
    """Scale `size` to about the area of a square with this side, keeping its aspect ratio."""
    factor = side / math.sqrt(math.prod(size))
    return [min(max(1, round(length * factor / multiple)) * multiple, MAX_SIDE) for length in size]
