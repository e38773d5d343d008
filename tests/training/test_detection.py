"""Whole runs of a small classifier with the default detection decoder."""

import json

import numpy as np
import pytest
import torch

import cnnctl
from cnnctl.job import load_job
from cnnctl.training.preparation import prepare
from cnnctl.training.signals import Interrupted
from tests.peer import Peer, peer_optimizer
from tests.peer_detection import Detect, compute_detection_loss
from tests.runs import Stopper, outcome
from tests.synthetic import start_trainer, write_boxes

BACKBONE = [
    *({"type": "conv", "channels": 16, "kernel": 8, "stride": 8, "padding": 0}, "tanh"),
    *({"type": "conv", "channels": 16, "stride": 2}, "tanh", {"type": "dense", "units": "classes"}),
]
JOB = f"""\
device: cpu
data: {{train: shapes, val: 0.25, size: [32, 48], augment: [flip]}}
model: {{layers: {json.dumps(BACKBONE)}}}
task: detection
optimizer: {{type: adamw, lr: 0.005}}
schedule: {{type: cosine, warmup: 1}}
train: {{epochs: 12, batch_size: 8, ema: 0.9}}
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detection")
    write_boxes(folder / "shapes", 60)
    (folder / "job.yaml").write_text(JOB)
    return folder / "job.yaml"


def test_it_trains_as_in_pytorch_at_the_highest_memory_level(job):
    rate, settings = 0.01, ["device=reference", "precision=float64", "data.augment=[]", "train.ema=null"]
    changed = load_job(job, [*settings, f"optimizer={{type: sgd, lr: {rate}}}", "memory=3"])
    step, planner, _ = prepare(changed, cnnctl.Watcher())
    trainer = start_trainer(step, planner.plan())
    first, train = trainer.weights(), step.data.train
    trainer.run(train.rows[:13], [rate, rate])  # The second batch is short.

    rule, task = step.data.preprocessing, step.data.signature.task
    peer = Peer(changed.model.resolved_layers, rule.shape, len(task.names)).double()
    peer.load_state_dict({name: torch.tensor(array) for name, array in first.items()})
    (detect,) = (module for module in peer.modules() if isinstance(module, Detect))
    optimizer = peer_optimizer(changed.optimizer, peer)
    for rows in train.rows[:8], train.rows[8:13]:
        x = torch.tensor((train.x[rows] * np.float64(rule.scale) - rule.mean) / rule.std)
        output, target = peer(x.permute(0, 3, 1, 2)), torch.tensor(task.encode_targets(train.y[rows]))
        optimizer.zero_grad()
        compute_detection_loss(changed.loss, output, target, detect.grid).backward()
        optimizer.step()
    for name, ours in trainer.weights().items():
        np.testing.assert_allclose(ours, peer.state_dict()[name], rtol=1e-9, atol=1e-11, err_msg=name)


def test_it_learns_and_resumes_exactly(job):
    run = cnnctl.train(job, out=job.parent / "run")
    assert run.history[-1]["val_map_50"] > 0.7
    with pytest.raises(Interrupted):
        cnnctl.train(job, out=job.parent / "stopped", watcher=Stopper(15))
    assert outcome(cnnctl.train(job, out=job.parent / "stopped", resume=True).folder) == outcome(run.folder)
