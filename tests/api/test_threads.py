import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import cnnctl
from cnnctl.compiler.runtime import Runtime


def test_threads_that_share_a_model_get_their_own_answers(job, monkeypatch):
    model, images = cnnctl.load(cnnctl.train(job)), list(np.load("tiny.npz")["x"][:6])
    alone, read = [*map(model.predict, images)], Runtime.read
    # As a larger network would, give the others time to come between a batch's run and its results.
    monkeypatch.setattr(Runtime, "read", lambda *given: time.sleep(0.01) or read(*given))
    with ThreadPoolExecutor(3) as server:
        assert [*server.map(model.predict, images)] == alone
