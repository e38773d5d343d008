"""A run keeps its precision, whatever `auto` has come to mean."""

import numpy as np
import pytest

import cnnctl
from cnnctl.backends.reference import ReferenceBackend
from cnnctl.graph.dtypes import DType
from tests.runs import STEPS, Stopper, outcome


def test_a_run_resumes_and_predicts_in_its_precision_after_the_default_has_changed(job, monkeypatch):
    def predict(*overrides):
        (answer,) = cnnctl.load("whole", overrides).predict(np.load("tiny.npz")["x"][:1])
        return list(answer.probabilities)

    settings = ["device=reference", "train.epochs=2"]
    cnnctl.train(job, settings, out="whole")
    with pytest.raises(cnnctl.Interrupted):
        cnnctl.train(job, settings, out="stopped", watcher=Stopper(STEPS + 1))
    before = predict()

    monkeypatch.setattr(ReferenceBackend, "precisions", (DType.float32, DType.float64))
    resumed = cnnctl.train(job, settings, out="stopped", resume=True)
    assert outcome(resumed.folder) == outcome(job.parent / "whole")
    assert predict() == before != predict("precision=float32")
