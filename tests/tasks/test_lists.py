"""CSV files that list images, beside tags, numbers and other images."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnctl
from cnnctl import InputError

pytestmark = pytest.mark.usefixtures("job")
HEADS = [
    {"type": "global_avg_pool", "name": "seen", "from": "scan"},
    {"type": "concat", "name": "both", "from": ["seen", "chart"]},
    {"type": "dense", "name": "kind", "units": "classes"},
    {"type": "dense", "name": "stay", "from": "both", "units": 1},
]


def listed(header, row):
    for i in range(12):
        Image.new("RGB", (6, 6), (20 * i, 0, 0)).save(f"{i}.png")
    Path("list.csv").write_text("\n".join([header, *(f"{i}.png,{row(i)}" for i in range(12))]))
    return "list.csv"


def several():
    train = listed("path,age,weight,kind,days", lambda i: f"{i},{70 - i % 3},{'ab'[i % 2]},{i / 2}")
    return {
        "device": "reference",
        "data": {"train": train, "inputs": {"scan": "path", "chart": ["age", "weight"]}, "augment": ["flip"]},
        "model": {"layers": HEADS},
        "outputs": {"kind": {"label": "kind"}, "stay": {"label": "days", "loss": "huber", "weight": 0.5}},
        "train": {"epochs": 2},
    }


def test_a_cell_of_names_is_several_classes():
    job = cnnctl.init(listed("path,tags", lambda i: ["a; b", "b", ""][i % 3]), scratch=True).path
    data = cnnctl.check(job).blueprint.data
    assert data.classes == ("a", "b") and data.train.y[:3].tolist() == [[1, 1], [0, 1], [0, 0]]


def test_an_image_and_numbers_give_a_class_and_a_number():
    run = cnnctl.train(several())
    model, line = cnnctl.load(run), run.history[-1]
    assert line["val_loss"] == pytest.approx(line["val_kind.loss"] + 0.5 * line["val_stay.loss"])
    from_file = model.predict("list.csv")[4].outputs["stay"].values
    (alone,) = model.predict({"scan": "4.png", "chart": np.array([4, 69])})
    assert alone.outputs["stay"].values == pytest.approx(from_file)
    with pytest.raises(InputError, match="takes scan and chart"):
        model.predict("4.png")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("loss=mse", "give each output its own loss"),
        ("outputs.stay.task=multi_label", "huber is for regression"),
        ("outputs.stay.label=age", "both an input and a target"),
        ("outputs.stai.label=days", "did you mean 'stay'"),
        ("data.inputs.spare=age", "no layer reads 'spare'"),
        ("train.monitor=stay.rmes", "did you mean 'stay.rmse'"),
        ("model.layers.3.units=2", "output 'stay': regression needs 1 output"),
    ],
)
def test_a_mistake_is_named(setting, cause):
    with pytest.raises(InputError, match=cause):
        cnnctl.check(several(), [setting])
