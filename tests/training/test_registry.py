"""One network with every layer and every loss, against PyTorch and on every device and memory level."""

import numpy as np
import pytest
import torch

from cnnctl import Watcher
from cnnctl.job import parse_job
from cnnctl.layers import Layer, Loss, walk_layers
from cnnctl.training.preparation import prepare
from tests.peer import Peer, peer_loss, peer_optimizer
from tests.synthetic import start_trainer

ROWS, RATE = 5, 0.05
OUTPUTS = {
    "kind": {"label": "kind", "loss": {"weights": [1, 2, 0.5]}},
    "tags": {"label": "tags", "loss": {"type": "binary_cross_entropy", "weights": [3, 0.5]}, "weight": 2},
    **{loss: {"label": "value", "loss": loss} for loss in ("mse", "l1", "huber")},
    "pixels": {"label": "mask", "task": "segmentation", "loss": {"weights": [1, 2, 3], "smoothing": 0.1}},
    "overlap": {"label": "mask", "loss": {"type": "dice", "cross_entropy": 0.5, "weights": [3, 1, 0.1]}},
    "hard": {"label": "mask", "task": "segmentation", "loss": {"type": "focal", "weights": [1, 2, 3]}},
    "rare": {"label": "tags", "loss": "sigmoid_focal"},
    "gap": {"label": "same", "loss": {"type": "contrastive", "margin": 3}},
}


def layer(kind, name=None, source=None, **keys):
    return {"type": kind, "name": name, "from": source, **keys}


def layers(rate):
    branch = [layer("layer_norm"), "gelu", "scale", layer("pixel_dense", units=4), "global_response_norm"]
    branch += ["hard_sigmoid", "layer_scale", layer("stochastic_depth", rate=rate)]
    return [
        *(layer("conv", channels=4), "batch_norm", "prelu", layer("residual", "fine", layers=branch)),
        *("max_pool", "leaky_relu", layer("upsample", "wide", mode="bilinear"), "global_avg_pool"),
        *(layer("sigmoid", "gate"), layer("multiply", "gated", ["gate", "wide"]), "stop_gradient"),
        *(layer("softmax", "soft"), layer("add", None, ["soft", "gated", "fine"]), layer("pad", padding=1)),
        *(
            layer("slice", height=[0, 4], width=[1, 5]),
            layer("group_norm", groups=2),
            "hard_swish",
            "avg_pool",
        ),
        *(
            layer("local_response_norm", "coarse", alpha=0.5),
            layer("conv_transpose", "pixels", channels="classes", kernel=2, stride=2),
        ),
        *(
            layer("silu", "overlap"),
            layer("relu6", None, "coarse"),
            "global_avg_pool",
            layer("dropout", "seen", rate=rate),
        ),
        *(layer("concat", "both", ["seen", "table"]), layer("dense", "kind", units="classes")),
        *(layer("dense", "tags", "both", units="classes"), layer("dense", "mse", "both", units="classes")),
        *(layer("tanh", "l1"), layer("relu", "huber", "mse"), layer("distance", "gap", ["tags", "mse"])),
        *(layer("upsample_to", "hard", ["pixels", "fine"], scale=1), layer("tanh", "rare", "tags")),
    ]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("registry") / "all.npz"
    np.savez(
        path,
        image=rng.integers(0, 256, (9, 4, 4, 3)),
        table=rng.normal(5, 3, (9, 2)),
        kind=np.arange(9) % 3,
        tags=rng.integers(0, 2, (9, 2)),
        value=rng.normal(100, 9, (9, 2)),
        mask=rng.choice([0, 1, 2, 255], (9, 4, 4)),
        same=np.arange(9) % 2,
    )

    def start(device, level=2, rate=0.2):
        data = {"train": path, "val": "none", "inputs": {"image": "image", "table": "table"}}
        machine = {"device": device, "precision": "float64", "memory": level, "train": {"batch_size": ROWS}}
        job = parse_job(
            {
                "data": data,
                "model": {"layers": layers(rate)},
                "outputs": OUTPUTS,
                "optimizer": {"type": "sgd", "lr": RATE},
                **machine,
            }
        )
        step, planner, _ = prepare(job, Watcher())
        return start_trainer(step, planner.plan())

    return start


def trained(trainer):
    """Over a whole batch and a short one."""
    trainer.run(np.arange(9), [RATE, RATE])
    return np.concatenate([[trainer.loss_sum], *(array.ravel() for array in trainer.weights().values())])


def test_the_network_has_every_layer_and_loss(start):
    job = start("reference").step.job
    used = {
        each.type for each in (*walk_layers(job.model.layers), *(head.loss for head in job.heads.values()))
    }
    used |= {"detect", "task_aligned"}  # They need boxes, so test_detection.py makes these checks for them.
    assert used == {
        n for n, kind in (Layer.registry | Loss.registry).items() if kind.__module__.startswith("cnnctl.")
    }


def test_it_trains_as_in_pytorch(start):
    trainer = start("reference", rate=0)
    job, data, first = trainer.step.job, trainer.step.data, trainer.weights()
    rules, tasks = data.signature.inputs, data.signature.outputs
    peer = Peer(
        job.model.layers, {name: rule.shape for name, rule in rules.items()}, data.signature.widths
    ).double()
    peer.load_state_dict({name: torch.tensor(array) for name, array in first.items()})
    optimizer, total = peer_optimizer(job.optimizer, peer), 0
    for rows in np.split(np.arange(9), [ROWS]):
        xs = (
            torch.tensor((data.train.inputs[n][rows] * np.float64(r.scale) - r.mean) / r.std)
            for n, r in rules.items()
        )
        outputs, loss = peer(*(x.permute(0, 3, 1, 2) for x in xs)), 0
        for name, head in job.heads.items():
            y, weights = (
                torch.tensor(tasks[name].encode_targets(data.train.targets[name][rows])),
                getattr(head.loss, "weights", None),
            )
            criterion = peer_loss(head.loss, weights and torch.tensor(weights).double())
            loss = loss + head.weight * criterion(outputs[name], y.double() if y.ndim == 2 else y.long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() * len(rows)
    theirs = np.concatenate([[total], *(peer.state_dict()[name].ravel() for name in first)])
    np.testing.assert_allclose(trained(trainer), theirs, rtol=1e-9, atol=1e-11)


def test_every_device_agrees_and_memory_levels_change_no_bit(start, device):
    first, *others = (trained(start(device, level)) for level in (1, 2, 3))
    np.testing.assert_allclose(first, trained(start("reference")), rtol=1e-9, atol=1e-11)
    assert all(np.array_equal(first, other) for other in others)
