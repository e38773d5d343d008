"""Every job and zoo file trains, and each task goes on through evaluate, predict and export."""

import json
from pathlib import Path

import numpy as np
import pytest

import cnnctl
from cnnctl.installation import list_bundled
from cnnctl.job import load_job
from cnnctl.job.zoo import zoo_entry
from cnnctl.layers.wiring import map_layers
from cnnctl.tasks import Task
from tests.synthetic import random_data, synthetic_trainer

JOBS = Path(__file__).parents[2] / "jobs"
SMALL = ["device=reference", "precision=float32", "train.epochs=1", "train.batch_size=8"]
pytestmark = pytest.mark.usefixtures("job")


def few_samples(source, side=16):
    if isinstance(source, str):
        np.savez(
            "few.npz", x=np.random.default_rng(0).integers(0, 256, (6, side, side, 3)), y=np.arange(6) % 2
        )
    elif source.suffix == ".npz":
        np.savez("few.npz", **{key: array[:20] for key, array in np.load(source).items()})
    return source if str(source).endswith(".csv") else "few.npz"


def test_every_task_has_an_example():
    tasks = {head.task.type for path in JOBS.glob("*.yaml") for head in load_job(path).heads.values()}
    assert tasks == Task.registry.keys()


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_job_trains_and_its_model_answers(path, cli):
    job = load_job(path)
    side = 32 if path.stem == "cifar10_record" else 16  # Its last pooling needs the real size.
    data, val = few_samples(job.data.train, side), "none" if job.data.val == "none" else 0.3
    (line,) = cnnctl.train(path, [*SMALL, f"data.train={data}", f"data.val={val}"], out="run").history
    assert np.isfinite(line["train_loss"])
    if path.stem.startswith(("cifar", "fashion", "quickstart", "xor")):
        return
    assert cli("check", path, *SMALL, f"data.train={data}")[0] == 0
    scores = json.loads(cli("evaluate", "run", "--json", "--csv", "scores.csv")[1])
    assert {key: scores[key] for key in job.make_scorer().metrics} == pytest.approx(
        {key: line[f"val_{key}"] for key in job.make_scorer().metrics}, rel=1e-4
    )
    answers = json.loads(cli("predict", "run", data, "--json", "--csv", "answers.csv")[1])
    rows = sum(len(answer.get("boxes") or [None]) for answer in answers)  # Each box has a row.
    assert len(Path("answers.csv").read_text().splitlines()) - 1 == rows >= len(answers) > scores["count"]
    assert (
        cli("evaluate", "run")[0]
        == cli("predict", "run", data)[0]
        == cli("export", "run", "--to", "m.onnx")[0]
        == 0
    )


FAMILY_MEMBERS = [
    "resnet20",
    "seresnet18",
    "convnextv2_atto",
    "mobilenetv3_small_050",
    "mobilenetv4_conv_small",
]


def narrowed(layer):
    """An eighth as wide, which keeps every connection."""
    sizes = {key: getattr(layer, key, None) for key in ("channels", "units", "groups")}
    return layer.model_copy(update={k: -(-n // 8) for k, n in sizes.items() if isinstance(n, int)})


@pytest.mark.parametrize("name", [*list_bundled("model_zoo"), *FAMILY_MEMBERS])
def test_a_zoo_network_takes_a_step(name):
    side = {"alexnet": 63, "lenet": 16, "unet": 16}.get(name, min(32, zoo_entry(name).input[0] // 2))
    data = random_data((side, side, 3), 3, 2, masks=name == "unet")
    model = {"layers": map_layers(zoo_entry(name).layers, narrowed)}
    trainer = synthetic_trainer(data, model=model, device="reference", precision="float32", optimizer="sgd")
    trainer.run([0, 1], [1e-3])
    assert 0 < trainer.loss_sum < np.inf and trainer.snapshot().is_finite()
