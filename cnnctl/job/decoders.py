"""Decoders, which take the place of a classifier's last layers and read the stages of its backbone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cnnctl.job.backbone import Backbone
from cnnctl.job.multipliers import HEAD
from cnnctl.layers.detection import CORNERS

Settings = dict[str, Any]  # This is a layer as a job would write it.

# By stride, the channels that a stage is reduced to, and those of the convolution that merges it. A finer
# level has four times the pixels, so it has fewer channels. Coarser levels are like the last one here.
UNET_CHANNELS = {2: (16, 16), 4: (32, 32), 8: (64, 64), 16: (128, 128)}

PYRAMID_LEVELS = 3  # A detector reads this many of the coarsest stages.
PYRAMID_CHANNELS = 96
# An untrained detector gives each class this score. At 0.5, the loss of all the background cells would swamp
# the first steps (Lin et al., 2017).
PRIOR_SCORE = 0.01


def write_unet(backbone: Backbone) -> list[Settings]:
    """Write a light U-Net decoder (Ronneberger et al., 2015), which scores every pixel of the input.

    From the coarsest stage on, each level enlarges its features, concatenates them with the next finer
    stage, and merges the two with one 3x3 convolution. The classes are scored at the finest stage, so only
    the scores are enlarged to the full resolution.
    """
    (stride, stage), *finer_stages = reversed(backbone.stages.items())
    last = f"{HEAD}.stride{stride}"
    layers = _write_unit(last, stage, _get_channels(stride)[1], kernel=1)
    for finer_stride, stage in finer_stages:
        level = f"{HEAD}.stride{finer_stride}"
        skip_channels, channels = _get_channels(finer_stride)
        layers += [
            *_write_unit(f"{level}.skip", stage, skip_channels, kernel=1),
            _write_upsample(f"{level}.up", last, f"{level}.skip", round(stride / finer_stride)),
            {"type": "concat", "name": f"{level}.both", "from": [f"{level}.up", f"{level}.skip"]},
            *_write_unit(level, None, channels, kernel=3),
        ]
        stride, last = finer_stride, level
    return [
        *layers,
        {"type": "conv", "name": f"{HEAD}.scores", "channels": "classes", "kernel": 1},
        _write_upsample(f"{HEAD}.up", f"{HEAD}.scores", backbone.input, stride),
    ]


def write_detector(backbone: Backbone) -> list[Settings]:
    """Write a feature pyramid (Lin et al., 2017) and an anchor-free head, as in FCOS (Tian et al., 2019).

    From the coarsest stage on, each level adds the enlarged level before it to its own stage. The head then
    predicts class scores and a box at each cell of each level.
    """
    stages = list(backbone.stages.items())[-PYRAMID_LEVELS:]
    names = {stride: f"{HEAD}.stride{stride}" for stride, _ in stages}
    layers: list[Settings] = []
    coarser = 0
    for stride, stage in reversed(stages):
        level = names[stride]
        layers += _write_unit(f"{level}.lateral", stage, PYRAMID_CHANNELS, kernel=1)
        if coarser:
            up = _write_upsample(f"{level}.up", names[coarser], f"{level}.lateral", round(coarser / stride))
            both = {"type": "add", "name": f"{level}.both", "from": [f"{level}.up", f"{level}.lateral"]}
            layers += [{**up, "mode": "nearest"}, both]
        layers += _write_unit(level, None, PYRAMID_CHANNELS, kernel=3)
        coarser = stride
    for level in names.values():
        layers += _write_detection_head(level, owner=names[coarser])
    maps = [f"{level}.{kind}" for level in names.values() for kind in ("scores", "boxes")]
    return [*layers, {"type": "detect", "name": f"{HEAD}.detect", "from": maps, "strides": list(names)}]


def _write_detection_head(level: str, owner: str) -> list[Settings]:
    """Write the head of one level, with a branch for the classes and a branch for the boxes.

    All levels use the convolutions of the `owner` level, so what is learned at one size helps at the others.
    Their features differ in scale, so each level has batch norms of its own.
    """
    prior_logit = round(math.log(PRIOR_SCORE / (1 - PRIOR_SCORE)), 2)
    layers = _write_unit(f"{level}.stem", level, PYRAMID_CHANNELS, kernel=3)
    for kind, channels, bias in ("scores", "classes", prior_logit), ("boxes", CORNERS, 0):
        last: Settings = {"type": "conv", "name": f"{level}.{kind}", "channels": channels, "kernel": 1}
        if level == owner:
            last |= {
                "init": {"type": "normal", "std": 0.01},
                "bias_init": {"type": "constant", "value": bias},
            }
        layers += [*_write_unit(f"{level}.{kind}_tower", f"{level}.stem", PYRAMID_CHANNELS, kernel=3), last]
    for layer in layers:
        if layer["type"] == "conv" and level != owner:
            layer["share"] = owner + layer["name"].removeprefix(level)
    return layers


def _get_channels(stride: int) -> tuple[int, int]:
    return UNET_CHANNELS[min(UNET_CHANNELS, key=lambda listed: abs(listed - stride))]


def _write_unit(name: str, source: str | None, channels: int, kernel: int) -> list[Settings]:
    return [
        {"type": "conv", "name": f"{name}.conv", "from": source, "channels": channels, "kernel": kernel},
        {"type": "batch_norm", "name": f"{name}.bn"},
        {"type": "relu", "name": name},
    ]


def _write_upsample(name: str, source: str, reference: str, scale: int) -> Settings:
    return {"type": "upsample_to", "name": name, "from": [source, reference], "scale": scale}


# The decoder that each task puts on a classifier. The names of its layers start with `head`.
DECODERS: dict[str, Callable[[Backbone], list[Settings]]] = {
    "segmentation": write_unet,
    "detection": write_detector,
}
