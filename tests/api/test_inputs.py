import io
import pickle

import numpy as np
import pytest

import cnnctl
from cnnctl import InputError

ROWS = [[1.5, 20.0], [-2.0, 31.0]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    (folder / "t.csv").write_text("Width,depth,y\n" + "".join(f"{n % 3},{n * 7},{n}\n" for n in range(9)))
    data = {"train": folder / "t.csv", "label": "y", "val": "none"}
    job = {"data": data, "model": {"layers": [{"type": "dense", "units": 1}]}, "loss": "mse"}
    return cnnctl.load(cnnctl.train(job, {"device": "reference", "train.epochs": 1}, out=folder / "run"))


@pytest.mark.parametrize(
    "given",
    [
        ROWS,
        [*np.array(ROWS)],
        {"input": ROWS},
        [{"depth": depth, "width": width, "note": "any"} for width, depth in ROWS],
        {"DEPTH": [20, 31], "Width": np.array([1.5, -2])},
    ],
)
def test_rows_in_any_form_give_the_arrays_answers(model, given):
    assert model.predict(given) == model.predict(np.array(ROWS))


def test_one_row_needs_no_list_around_it(model):
    assert model.predict(ROWS[0]) == model.predict({"Width": 1.5, "depth": 20}) == model.predict(ROWS[:1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"Width": 1}, "lack 'depth'"),
        ({"Width": [1, 2], "depth": [1]}, "rows of numbers"),
        ([1, 2, 3], r"rows of 2 numbers \(Width, depth\)"),
        ("photo.jpg", "rows of numbers"),
        ([1, np.nan], "NaN"),
    ],
)
def test_rows_that_do_not_fit_are_refused(model, given, message):
    with pytest.raises(InputError, match=message):
        model.predict(given)


def test_a_model_that_has_predicted_can_go_to_another_process(job):
    model, image = cnnctl.load(cnnctl.train(job)), np.load("tiny.npz")["x"][0]
    assert model.predict(image) == pickle.loads(pickle.dumps(model)).predict(image)
    with pytest.raises(InputError, match=r"Image\.open"):
        model.predict(io.BytesIO(b"an upload"))
