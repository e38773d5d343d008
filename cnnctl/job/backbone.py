"""Finds the blocks of a network, and the backbone and feature stages of a classifier.

A block is a run of neighbouring layers, such as a residual and the ReLU after it. The backbone is the blocks
before the classifier's global pooling and dense layers. Its feature stages are the last blocks at each
resolution. None of this needs the size of the images.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

from cnnctl.job.strides import compute_strides
from cnnctl.layers import INPUT, walk_layers
from cnnctl.layers.linear import LinearLayer
from cnnctl.layers.pooling import GlobalAvgPool, Pool
from cnnctl.layers.wiring import Layers

Blocks = list[Layers]


@dataclass(frozen=True)
class Backbone:
    """The part of a classifier that computes feature maps."""

    blocks: Blocks
    stages: dict[int, str]  # The layer that ends each stage, by its stride. The finest comes first.
    classifier: Layers  # These are the layers after the backbone.
    input: str  # This is the name of the input that the first layer reads.


def join_blocks(blocks: Blocks) -> Layers:
    return tuple(chain.from_iterable(blocks))


def split_into_blocks(layers: Layers) -> Blocks:
    """Start a block at each layer that pools, or that is or holds a convolution or a dense layer."""
    blocks: Blocks = []
    for layer in layers:
        is_start = any(isinstance(part, LinearLayer | Pool | GlobalAvgPool) for part in walk_layers([layer]))
        if is_start or not blocks:
            blocks.append(())
        blocks[-1] += (layer,)
    return blocks


def find_backbone(blocks: Blocks) -> Backbone | None:
    """Return None if the network computes no feature map, or if its output already is one."""
    strides = compute_strides(join_blocks(blocks))
    ends = [str(block[-1].name) for block in blocks]
    length = max((place + 1 for place, end in enumerate(ends) if end in strides), default=0)
    if length in (0, len(blocks)):
        return None
    stages = {max(1, round(strides[end])): end for end in ends if end in strides}
    first_input = next(iter(blocks[0][0].sources), INPUT)
    return Backbone(blocks[:length], dict(sorted(stages.items())), join_blocks(blocks[length:]), first_input)
