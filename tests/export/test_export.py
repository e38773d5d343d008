import numpy as np
import pytest
from safetensors.numpy import load_file

import cnnctl
from cnnctl import InputError


def test_both_formats_hold_the_averaged_weights_in_pytorchs_layout(job):
    run = cnnctl.train(job)
    for name in ("out/w.safetensors", "out/w.npz"):
        cnnctl.load(run).export(name)
    weights, checkpoint = load_file("out/w.safetensors"), load_file(run.folder / "best.safetensors")
    np.testing.assert_equal(dict(np.load("out/w.npz")), weights)
    norm = {f"norm.{role}": (8,) for role in ("weight", "bias", "running_mean", "running_var")}
    shapes = {"stem.weight": (8, 1, 3, 3), **norm, "head.weight": (3, 512), "head.bias": (3,)}
    assert {name: array.shape for name, array in weights.items()} == shapes
    for name, array in weights.items():
        assert array.dtype == np.float32 and np.array_equal(array, checkpoint[name])
        assert not np.array_equal(array, checkpoint[f"training/weights/{name}"])


@pytest.mark.parametrize(("name", "cause"), [("run/last.safetensors", "would destroy"), ("w.pt", "format")])
def test_a_wrong_target_is_refused(job, name, cause):
    with pytest.raises(InputError, match=cause):
        cnnctl.load(cnnctl.train(job, out="run")).export(name)
