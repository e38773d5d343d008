"""The network and settings of a starter job, chosen from its data to train well as they stand."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cnnctl.data import Survey

IMBALANCE = 3  # the ratio of the largest class to the smallest from which classes are weighted


@dataclass(frozen=True)
class Recipe:
    """`data` and `model` are lines of those sections."""

    data: list[str]
    model: list[str]
    rate: str
    batch_size: int
    samples: int  # to see in all, which sets the epochs
    epochs: range


def job_text(found: Survey, sources: list[str], scratch: bool) -> str:
    """`sources` are the first lines of its `data` section."""
    recipe = _recipe(found, scratch)
    epochs = min(max(math.ceil(recipe.samples / found.samples), recipe.epochs[0]), recipe.epochs[-1])
    shape = "x".join(map(str, (*found.size, found.channels)))
    each = f"of {found.channels:,} feature(s)" if found.size == (1, 1) else f"of about {shape}"
    lines = [
        f"# For {found.samples:,} samples {each}, and {len(found.task.names):,} output(s).",
        "data:",
        *(f"  {line}" for line in (*sources, *recipe.data)),
        "model:",
        *(f"  {line}" for line in recipe.model),
        f"task: {found.task.type}",
        f"loss: {_loss(found)}",
        f"optimizer: {{type: adamw, lr: {recipe.rate}, weight_decay: 0.05}}",
        "schedule: {type: cosine, warmup: 0.5}  # the rate rises for half an epoch, then falls to zero",
        f"train: {{epochs: {epochs}, batch_size: {recipe.batch_size}}}  # the best epoch is kept",
    ]
    return "\n".join(lines) + "\n"


def _recipe(found: Survey, scratch: bool) -> Recipe:
    if found.size == (1, 1):
        hidden = ["  - {type: dense, units: 128}", "  - relu"]
        layers = ["layers:", *hidden, *hidden, "  - {type: dense, units: classes}"]
        return Recipe([], layers, "3e-3", 64, 200_000, range(10, 101))
    if found.task.per_pixel:
        return _segmenting(found)
    like_photos = found.channels in (1, 3) and (found.from_files or min(found.size) >= 64)
    return _fine_tuning(found) if like_photos and not scratch else _from_scratch(found)


def _fine_tuning(found: Survey) -> Recipe:
    """The network halves its input five times, so even tiny images gain from being enlarged."""
    size = _scaled(found.size, min(max(math.sqrt(math.prod(found.size)), 128), 224), step=32)
    data = [f"size: {size}  # height, width; smaller trains faster", *_moves(found, size, flip=True)]
    model = ["zoo: resnet18", "weights: hf:timm/resnet18.a1_in1k  # learned on ImageNet; 47 MB, fetched once"]
    model.append("lr_mult: {fc: 5}  # the new head learns faster than the rest; 0 would freeze a layer")
    return Recipe(data, model, "1.5e-3", 32, 14_000, range(5, 31))


def _from_scratch(found: Survey) -> Recipe:
    size = _scaled(found.size, min(math.sqrt(math.prod(found.size)), 64), step=1)
    stages = [min(32 << stage, 256) for stage in range(max(1, (min(size) // 3).bit_length() - 1))]
    units = [f"  - {{type: unit, channels: {channels}, repeat: 2}}" for channels in stages]
    model = [
        "blocks:",
        "  unit: {args: {channels: null}, layers: [{type: conv, channels: $channels}, batch_norm, relu]}",
        "layers:",
        *"\n  - max_pool\n".join(units).splitlines(),
        "  - global_avg_pool",
        "  - {type: dense, units: classes}",
    ]
    resized = [f"size: {size}  # height, width"] * (found.from_files or tuple(size) != found.size)
    # Grey images are often digits or letters, which a mirror changes.
    return Recipe(
        [*resized, *_moves(found, size, flip=found.channels == 3)], model, "4e-3", 64, 300_000, range(5, 61)
    )


def _segmenting(found: Survey) -> Recipe:
    """A small U-Net. Large images are cut into patches, as shrinking them would lose thin objects."""
    size = [min(max(round(side / 8), 1) * 8, 128) for side in found.size]
    data = [f"size: {size}  # height, width"]
    if max(found.size) > 160:
        data.append("resize: patch  # pieces at full resolution; stretch shows whole images")
    unit = "[{type: conv, channels: $channels}, batch_norm, {type: relu, name: $name}]"
    model = ["blocks:", f"  unit: {{args: {{name: null, channels: null}}, layers: {unit}}}", "layers:"]

    def twice(name: str, channels: int) -> str:
        return f"  - {{type: unit, name: {name}.$i, channels: {channels}, repeat: 2}}"

    for level in (1, 2, 3):
        model += [twice(f"down{level}", 8 << level), "  - max_pool"]
    model.append(twice("bottom", 128))
    for level in (3, 2, 1):
        model.append(
            f"  - {{type: conv_transpose, name: wide{level}, channels: {8 << level}, kernel: 2, stride: 2}}"
        )
        model += [
            f"  - {{type: concat, from: [down{level}.1, wide{level}]}}",
            twice(f"up{level}", 8 << level),
        ]
    model.append("  - {type: conv, channels: classes, kernel: 1}")
    return Recipe([*data, *_augment(size, flip=True)], model, "3e-3", 8, 5_000, range(10, 101))


def _scaled(size: tuple[int, int], side: float, step: int) -> list[int]:
    """The same shape, with about the area of a square of this side."""
    factor = side / math.sqrt(math.prod(size))
    return [max(1, round(length * factor / step)) * step for length in size]


def _moves(found: Survey, size: list[int], flip: bool) -> list[str]:
    """A number to predict may be a place or an angle, which moving the image would change."""
    return [] if found.task.type == "regression" else _augment(size, flip)


def _augment(size: list[int], flip: bool) -> list[str]:
    crop = [f"  - {{type: crop, padding: {min(size) // 14}}}  # small shifts"] * (min(size) >= 14)
    mirror = ["  - flip  # remove this if left and right matter, as in writing"] * flip
    return ["augment:", *crop, *mirror] if crop or mirror else []


def _loss(found: Survey) -> str:
    counts, usual = [count for count in found.counts.values() if count], found.task.default_loss
    if counts and max(counts) >= IMBALANCE * min(counts):
        return f"{{type: {usual}, weights: balanced}}  # some classes are rare"
    better = {
        "classification": "{type: cross_entropy, smoothing: 0.1}",
        "segmentation": "{type: dice, cross_entropy: 1}",
    }
    return better.get(found.task.type, usual)
