"""A detector's strides, which are checked against its layers."""

import pytest

from cnnctl import InputError
from cnnctl.job import parse_job
from cnnctl.job.strides import compute_strides


def parse_detector(stride, given):
    layers = [
        {"type": "conv", "name": "stem", "channels": 8, "stride": stride},
        {"type": "max_pool", "name": "gate", "kernel": 16},
        {"type": "multiply", "name": "gated", "from": ["gate", "stem"]},
        {"type": "conv", "name": "scores", "channels": "classes"},
        {"type": "conv", "name": "boxes", "from": "gated", "channels": 4},
        {"type": "detect", "from": ["scores", "boxes"], "strides": [given]},
    ]
    return parse_job({"data": {"train": "unread"}, "task": "detection", "model": {"layers": layers}})


def test_the_stride_of_a_gated_map_is_that_of_the_map():
    assert parse_detector(4, 4).model.resolved_layers[-1].strides == (4,)


@pytest.mark.parametrize(
    ("stride", "problem"), [(4, "stride of 4, but `strides` gives it 2"), ([2, 1], "2 down and 1 across")]
)
def test_strides_that_the_maps_do_not_have_are_refused(stride, problem):
    with pytest.raises(InputError, match=f"'scores' has a .*{problem}"):
        parse_detector(stride, 2)


def test_the_decoder_gives_a_backbone_its_true_strides():
    for name in ("resnet18", "efficientnet_b0", "densenet121", "convnext_tiny"):
        job = parse_job({"data": {"train": "unread"}, "task": "detection", "model": name})
        assert job.model.resolved_layers[-1].strides == (8, 16, 32)


def test_a_globally_pooled_map_takes_the_stride_of_the_map_that_it_is_spread_over():
    layers = [
        {"type": "conv", "name": "stem", "channels": 8, "stride": 4},
        {"type": "global_avg_pool", "name": "context"},
        {"type": "upsample_to", "name": "spread", "from": ["context", "stem"]},
        {"type": "concat", "name": "joined", "from": ["stem", "spread"]},
    ]
    job = parse_job({"data": {"train": "unread"}, "model": {"layers": layers}})
    assert compute_strides(job.model.resolved_layers)["joined"] == 4
