"""A trained detector's commands agree with each other, and with pycocotools, in the images' own pixels."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnctl
from cnnctl.tasks.box_pictures import Outline, choose_colour, draw_outlines
from tests.tasks.test_detection_metrics import run_pycocotools

NAMES, COUNT = ["=red", "<green>"], 12
LAYERS = [
    {"type": "conv", "channels": 8, "stride": 2},
    "batch_norm",
    {"type": "relu", "name": "features"},
    {"type": "conv", "name": "scores", "channels": "classes", "bias_init": {"type": "constant", "value": -2}},
    {"type": "conv", "name": "boxes", "from": "features", "channels": 4, "kernel": 5},
    {"type": "detect", "from": ["scores", "boxes"], "strides": [2]},
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Images of several shapes have a rectangle each, except the first. Return their folder and boxes."""
    folder, rng = tmp_path_factory.mktemp("detector"), np.random.default_rng(0)
    (folder / "set").mkdir()
    rows, truths = ["image,class,xmin,ymin,xmax,ymax", "00.png,,,,,"], [np.zeros((0, 6))]
    for number in range(COUNT):
        image = rng.integers(0, 60, (60 + 12 * (number % 3), 96, 3), np.uint8)
        if number:
            x, y = rng.integers(0, 30, 2)
            image[y : y + 30, x : x + 36, number % 2] = 255
            rows.append(f"{number:02}.png,{NAMES[number % 2]},{x},{y},{x + 36},{y + 30}")
            truths.append(np.array([[x, y, x + 36, y + 30, number % 2, 0]], float))
        Image.fromarray(image).save(folder / f"set/{number:02}.png")
    (folder / "set/boxes.csv").write_text("\n".join(rows))
    job = {
        "device": "reference",
        "data": {"train": str(folder / "set"), "val": 0.3, "size": 16, "resize": "pad"},
        "model": {"layers": LAYERS},
        "task": {"type": "detection", "classes": NAMES},
        "optimizer": {"type": "adamw", "lr": 0.03},
        "train": {"epochs": 24, "batch_size": 4},
    }
    cnnctl.train(job, out=folder / "run")
    return folder, truths


@pytest.fixture
def ask(trained, cli, monkeypatch):
    """Runs a command on the run and all of the data, and gives its JSON."""
    monkeypatch.chdir(trained[0])

    def ask(command, *options):
        status, out, err = cli(command, "run", "set", *options, "--json")
        assert status == 0, err
        return json.loads(out)

    return ask


def test_pycocotools_gives_the_predictions_the_score_of_evaluate(trained, ask):
    detections = [
        np.column_stack([each["boxes"], [*map(NAMES.index, each["classes"])], each["scores"]])
        for each in ask("predict", "task.min_score=0.001")
    ]
    scores, expected = ask("evaluate"), run_pycocotools(trained[1], detections)[:, : len(NAMES)]
    assert (scores["map"], scores["map_50"]) == pytest.approx((expected.mean(), expected[0].mean()), abs=1e-9)
    assert scores["map_50"] > 0.3


def test_the_tables_have_each_box_and_each_image(ask):
    for _ in range(2):  # Each command replaces its own file, and neither file is taken for labels.
        answers = ask("predict", "task.min_score=0.1", "--csv", "set/found.csv")
        scores = ask("evaluate", "task.min_score=0.1", "--csv", "set/scores.csv")
    header, *rows = csv.reader(Path("set/found.csv").read_text().splitlines())
    assert header == ["path", "class", "score", "x0", "y0", "x1", "y1"]
    assert {row[0] for row in rows} == {answer["path"] for answer in answers}
    boxes = [box for answer in answers for box in answer["boxes"]]
    assert [[*map(float, row[3:])] for row in rows if row[1]] == boxes
    assert {row[1] for row in rows} - {""} == {"'=red", "<green>"}
    images = list(csv.DictReader(Path("set/scores.csv").read_text().splitlines()))
    for key in ("missed", "false_alarms"):
        assert sum(int(row[key]) for row in images) == sum(own[key] for own in scores["per_class"].values())
    assert sum(int(row["found"]) + int(row["false_alarms"]) for row in images) == len(boxes)


def test_a_threshold_applies_to_its_class_alone(ask):
    def list_scores(answers, name):
        return [
            score for each in answers for own, score in zip(each["classes"], each["scores"]) if own == name
        ]

    every = ask("predict", "task.min_score=0.1")
    chosen = ask("predict", "task.min_score=1", "--threshold", "<green>=0.1")
    assert list_scores(chosen, "<green>") == list_scores(every, "<green>") != []
    assert list_scores(chosen, "=red") == [] != list_scores(every, "=red")


def test_a_drawing_has_the_pixels_of_the_image_and_the_box(trained, ask):
    model, image = cnnctl.load("run", ["task.max_boxes=1", "task.min_score=0"]), Image.open("set/01.png")
    for given in ("set/01.png", image, np.asarray(image)):
        (drawing,) = model.draw(given)
        ((x0, _, x1, y1),), (name,) = drawing.answer.boxes, drawing.answer.classes
        assert tuple(drawing.picture[round(y1) - 1, round((x0 + x1) / 2)]) == choose_colour(NAMES.index(name))
        assert (drawing.picture == np.asarray(image)).mean() > 0.6
    assert ask("predict", "--draw", "drawn") == ask("predict")
    assert (len([*Path("drawn").iterdir()]), Image.open("drawn/01.jpg").size) == (COUNT, image.size)


def test_a_caption_never_covers_an_earlier_one():
    picture, first = np.zeros((90, 90, 3), np.uint8), Outline((10, 30, 50, 60), (255, 0, 0), "cat")
    second = Outline((12, 32, 60, 70), (0, 255, 0))
    plain = draw_outlines(picture, [first, second])
    assert (draw_outlines(picture, [first, second._replace(caption="dog")]) == plain).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict --draw set", "not an empty folder"),
        ("predict --threshold blue=0.5", "class 'blue'"),
        ("predict task.min_score=2", "min_score"),
        ("predict task.max_objects=2", "cannot apply to a trained model"),
        ("evaluate --recall <green>=0.9", "this model does detection"),
    ],
)
def test_a_wrong_option_is_refused(ask, cli, arguments, message):
    command, *options = arguments.split()
    status, _, err = cli(command, "run", "set", *options)
    assert status == 2 and message in err


def test_the_report_has_a_curve_and_the_mistakes_of_each_class(trained):
    page, scores = (
        (trained[0] / "run/report.html").read_text(),
        cnnctl.load(trained[0] / "run").evaluate().scores,
    )
    assert "<green>" not in page
    assert re.findall(r"<b>([\d.]+%)</b></span>", page) == [
        f"{own.ap_50:.1%}" for own in scores.per_class.values()
    ]
    missed, count = (
        sum(getattr(own, key) for own in scores.per_class.values()) for key in ("missed", "count")
    )
    assert f"{missed} of {count} objects were missed" in page
