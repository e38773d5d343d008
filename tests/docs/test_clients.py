"""The onnxruntime clients in the guides."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnctl
from tests.docs.pages import ROOT
from tests.synthetic import write_boxes
from tests.training.test_detection import JOB

pytestmark = pytest.mark.manual


def write_client(guide, model):
    (client,) = re.findall(
        r"```python\n(.*?)```", (ROOT / f"docs/guides/{guide}.md").read_text("utf-8"), re.DOTALL
    )
    assert len(client.splitlines()) < 20
    Path("client.py").write_text(re.sub(r"\w+\.onnx", model, client))


def test_a_client_gives_the_boxes_of_predict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_boxes(tmp_path / "shapes", 60)
    Path("job.yaml").write_text(JOB)
    model, paths = cnnctl.load(cnnctl.train("job.yaml")), sorted(Path("shapes/images").iterdir())[:6]
    model.export("shapes.onnx")
    write_client("detection", "shapes.onnx")
    predictions = list(model.predict(paths))
    assert sum(len(each.boxes) for each in predictions) >= 5
    for path, expected in zip(paths, predictions):
        monkeypatch.setattr(sys, "argv", ["client.py", str(path)])
        runpy.run_path("client.py")
        rows = [line.split() for line in capsys.readouterr().out.splitlines()]
        assert [row[0] for row in rows] == expected.classes
        numbers = np.reshape([row[1:] for row in rows], (-1, 5)).astype(float)
        np.testing.assert_allclose(numbers[:, 0], expected.scores, atol=1e-4)
        np.testing.assert_allclose(numbers[:, 1:], np.reshape(expected.boxes, (-1, 4)), atol=1e-2)


def test_a_client_gives_the_mask_of_predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = np.random.default_rng(0).integers(0, 256, (9, 8, 12, 3), np.uint8)
    np.savez("colours.npz", x=images[1:], y=images[1:].argmax(axis=3))
    Image.fromarray(images[0]).resize((31, 17)).save("one.png")
    job = {
        "device": "cpu",
        "data": {"train": "colours.npz", "val": "none"},
        "model": {"layers": [{"type": "conv", "channels": "classes", "kernel": 1}]},
        "task": "segmentation",
        "optimizer": {"type": "adam", "lr": 2},  # Large logits show how the client enlarges them.
        "train": {"epochs": 1},
    }
    model = cnnctl.load(cnnctl.train(job))
    model.export("colours.onnx")
    write_client("segmentation", "colours.onnx")
    monkeypatch.setattr(sys, "argv", ["client.py", "one.png"])
    runpy.run_path("client.py")
    (expected,) = model.predict("one.png")
    assert len(np.unique(expected.mask)) == 3
    np.testing.assert_array_equal(Image.open("mask.png"), expected.mask)
