"""Boxes as Roboflow, CVAT, Label Studio and LabelImg export them, and as people then arrange them."""

import csv
import io
import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from cnnctl.data import survey
from cnnctl.errors import InputError
from cnnctl.tasks import Detection
from tests.data.layouts.test_box_layouts import (
    HEIGHT,
    OBJECTS,
    WIDTH,
    format_voc,
    list_objects,
    load,
    make_coco,
    make_yolo,
)

YOLO = {name: make_yolo().get(f"labels/{name}.txt", "") for name in OBJECTS}
SPLITS = {"a": "train", "empty": "train", "b": "valid"}
HASH = "0123456789abcdef" * 2
IMAGE = None  # A file with this content gets fresh noise.


@pytest.fixture
def save(write):
    rng = np.random.default_rng(0)

    def save(files):
        for name, content in files.items():
            write(
                f"set/{name}",
                rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8) if content is IMAGE else content,
            )

    return save


def arrange(image, label=None, contents=YOLO, subsets=SPLITS):
    """Fill in the name and the subset in the path of each image, and in that of its labels."""
    files = {image.format(name=name, subset=subsets[name]): IMAGE for name in OBJECTS}
    labels = (
        {label.format(name=name, subset=subsets[name]): contents[name] for name in OBJECTS} if label else {}
    )
    return files | labels


def format_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def make_tables(header, make_row):
    return {
        f"{split}/_annotations.csv": format_csv(
            [*header, *(make_row(f"{name}.png", *box) for name in names for box in OBJECTS[name])]
        )
        for split, names in (("train", "a"), ("valid", "b"))
    } | {"train/a.png": IMAGE, "valid/b.png": IMAGE}


def make_coco_files(path, file_name, subsets=SPLITS):
    document, files = json.loads(make_coco(segmentation=[], ignore=0)["instances.json"]), {}
    for subset in {*subsets.values()}:
        names = [name for name in OBJECTS if subsets[name] == subset]
        images = [{"id": name, "file_name": file_name.format(name), "width": None} for name in names]
        annotations = [each for each in document["annotations"] if each["image_id"] in names]
        files[path.format(subset)] = json.dumps(document | {"images": images, "annotations": annotations})
    return files


def make_region(name, x0, y0, x1, y1):
    """This is the same box, drawn from its top right corner and turned by a right angle."""
    sides = {"width": 100 * (y1 - y0) / WIDTH, "height": 100 * (x1 - x0) / HEIGHT, "rotation": 90}
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"x": 100 * x1 / WIDTH, "y": 100 * y0 / HEIGHT, **sides, **size, "rectanglelabels": [name]}


VOC = {name: format_voc(own) for name, own in OBJECTS.items()}
CVAT = {"a": "Train", "empty": "Train", "b": "Validation"}
ROBOFLOW_CONFIG = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['cat', 'dog']"
WITH_SPLITS = {
    "roboflow yolo": arrange("{subset}/images/{name}.png", "{subset}/labels/{name}.txt")
    | {"data.yaml": ROBOFLOW_CONFIG, "README.roboflow.txt": "This dataset was exported"},
    "roboflow darknet": arrange("{subset}/{name}.png", "{subset}/{name}.txt")
    | {f"{split}/_darknet.labels": "cat\ndog" for split in ("train", "valid")},
    "roboflow voc": arrange("{subset}/{name}.png", "{subset}/{name}.xml", VOC),
    "roboflow coco": arrange("{subset}/{name}.png") | make_coco_files("{}/_annotations.coco.json", "{}.png"),
    "roboflow tensorflow": make_tables(
        [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]],
        lambda file, *box: [file, WIDTH, HEIGHT, *box],
    ),
    "roboflow retinanet": make_tables([], lambda file, name, *corners: [file, *corners, name]),
    "centres": make_tables(
        [["image", "labels", "x_center", "y_center", "width", "height"]],
        lambda file, name, x0, y0, x1, y1: [file, name, (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0],
    ),
    "cvat yolo": arrange("obj_{subset}_data/{name}.png", "obj_{subset}_data/{name}.txt", subsets=CVAT)
    | {"obj.names": "cat\ndog", "obj.data": "classes = 2", "Train.txt": "data/obj_Train_data/a.png"},
    "cvat ultralytics": arrange("images/{subset}/{name}.png", "labels/{subset}/{name}.txt", subsets=CVAT)
    | {
        "data.yaml": "Train: Train.txt\nValidation: Validation.txt\nnames: {0: cat, 1: dog}\npath: .",
        "Train.txt": "data/images/Train/a.png\ndata/images/Train/empty.png",
        "Validation.txt": "data/images/Validation/b.png",
    },
    "cvat coco": arrange("images/{subset}/{name}.png", subsets=CVAT)
    | make_coco_files("annotations/instances_{}.json", "{}.png", CVAT),
    "cvat voc": arrange("JPEGImages/{name}.png", "Annotations/{name}.xml", VOC)
    | {"ImageSets/Main/Train.txt": "a\nempty", "ImageSets/Main/Validation.txt": "b"},
    "labelimg with a list in each folder": arrange("{subset}/{name}.png", "{subset}/{name}.txt")
    | {"train/classes.txt": "cat\ndog", "valid/classes.txt": "dog\ncat", "valid/b.txt": "0" + YOLO["b"][1:]},
}
STUDIO_ROWS = [
    [
        7,
        1,
        number,
        f"/data/upload/1/{name}.png",
        json.dumps([make_region(*box) for box in own]) if own else "",
    ]
    for number, (name, own) in enumerate(OBJECTS.items())
]
LABEL_STUDIO = {
    "yolo": arrange("images/{name}.png", "labels/{name}.txt")
    | {"classes.txt": "cat\ndog\n", "notes.json": "{}"},
    "coco": arrange("images/{name}.png")
    | make_coco_files("result.json", "..\\..\\media\\upload\\1\\{}.png", dict.fromkeys(OBJECTS)),
    "csv": arrange("images/{name}.png")
    | {"project-1.csv": format_csv([["annotation_id", "annotator", "id", "image", "label"], *STUDIO_ROWS])},
}


@pytest.mark.parametrize("export", WITH_SPLITS)
def test_an_export_gives_its_objects_and_its_split(save, export):
    save(WITH_SPLITS[export])
    assert survey("set").counts == {"cat": 1, "dog": 1}
    data = load(val=0.1)
    assert {"empty": []} | list_objects(data) == {"a": OBJECTS["a"], "empty": []}
    assert list_objects(data, "val") == {"b": OBJECTS["b"]}
    assert not [note for note in data.notes if "left out" in note]


@pytest.mark.parametrize("export", LABEL_STUDIO)
def test_an_export_of_label_studio_gives_its_objects(save, export):
    save(LABEL_STUDIO[export])
    assert survey("set").counts == {"cat": 1, "dog": 2}
    assert list_objects(load()) == OBJECTS


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1 cent\n5 cent", ("1 cent", "5 cent")),
        ("9\r\n7up\r\n", ("9", "7up")),
        ("\ufeff0 cat\n1: dog", ("cat", "dog")),
    ],
)
def test_a_list_of_names_may_have_numbers_in_it(save, text, names):
    save(LABEL_STUDIO["yolo"] | {"classes.txt": text})
    assert [name for name, *_ in list_objects(load())["a"]] == [*names]


@pytest.mark.parametrize(
    ("image", "label", "contents"),
    [
        ("images/{name}/1.png", "labels/{name}/1.txt", YOLO),
        ("{name}/JPEGImages/1.png", "{name}/Annotations/1.xml", VOC),
        ("{name}/1.png", "{name}/1.xml", VOC),
    ],
)
def test_frames_of_the_same_name_keep_their_own_labels(save, image, label, contents):
    save(arrange(image, label, contents))
    samples = load().train
    counts = {
        Path(samples.name(row)).relative_to(Path("set").resolve()): len(samples.y[row].boxes)
        for row in samples.rows
    }
    assert counts == {Path(image.format(name=name)): len(own) for name, own in OBJECTS.items()}


@pytest.mark.parametrize(("suffix", "contents"), [("txt", YOLO), ("xml", VOC)])
def test_labels_without_an_image_are_named(save, suffix, contents):
    accented = {"images/é.png": IMAGE, unicodedata.normalize("NFD", f"labels/é.{suffix}"): contents["b"]}
    save(accented | {f"labels/lost.{suffix}": contents["a"], f"labels/notes.{suffix}": "<notes/>"})
    data = load()
    assert len(data.train.y[0].boxes) == 1
    assert any(note.endswith(f"without an image: labels/lost.{suffix}.") for note in data.notes)


def test_augmented_copies_stay_on_one_side_of_the_split(save):
    for number in range(24):
        name = f"train/photo{number // 3}_jpg.rf.{HASH}{number}"
        save({f"{name}.png": IMAGE, f"{name}.txt": YOLO["a"]})
    data = load(val=0.25)
    train, val = (
        {name.partition(".")[0] for name in list_objects(data, split)} for split in ("train", "val")
    )
    assert (len(train), len(val)) == (6, 2)


def test_a_job_may_take_only_some_classes(save):
    save(LABEL_STUDIO["yolo"])
    with pytest.raises(InputError, match=r"a\.txt: .*'cat'.*task\.other_classes"):
        load(task=Detection(classes=["dog"]))
    found = list_objects(load(task=Detection(classes=["dog"], other_classes="background")))
    assert found == OBJECTS | {"a": OBJECTS["a"][1:]}


def test_init_mentions_the_boxes_in_class_folders(save):
    save(arrange("{name}/{name}.png", "{name}/{name}.xml", VOC))
    assert any("--task detection" in note for note in survey("set").notes)
    assert survey("set", task="detection").counts == {"cat": 1, "dog": 2}


@pytest.mark.parametrize(("suffix", "contents"), [("txt", YOLO), ("xml", VOC)])
def test_backgrounds_alone_can_be_scored(save, suffix, contents):
    save(arrange("boxes/{name}.png", "boxes/{name}.xml", VOC))
    save({"bare/1.png": IMAGE, f"bare/1.{suffix}": contents["empty"]})
    assert list_objects(load("set/boxes", test="set/bare"), "test") == {"1": []}


def test_classes_that_differ_only_in_case_are_named(save):
    save(LABEL_STUDIO["yolo"] | {"classes.txt": "cat\nCat"})
    assert any("'cat' and 'Cat' count as different classes" in note for note in load().notes)
