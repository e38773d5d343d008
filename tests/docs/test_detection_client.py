"""The onnxruntime client in the guide to detection."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import cnnctl
from tests.docs.pages import ROOT
from tests.synthetic import write_boxes
from tests.training.test_detection import JOB

pytestmark = pytest.mark.manual


def test_it_gives_the_boxes_of_predict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_boxes(tmp_path / "shapes", 60)
    Path("job.yaml").write_text(JOB)
    model, paths = cnnctl.load(cnnctl.train("job.yaml")), sorted(Path("shapes/images").iterdir())[:6]
    model.export("shapes.onnx")
    (client,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/detection.md").read_text("utf-8"), re.DOTALL)
    assert len(client.splitlines()) < 20
    Path("client.py").write_text(re.sub(r"\w+\.onnx", "shapes.onnx", client))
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
