"""Every layout of boxes gives the same objects, and a faulty box is named."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cnnctl.data import DataSpec, load_data, survey
from cnnctl.errors import InputError
from cnnctl.tasks import Detection, Segmentation
from cnnctl.tasks.boxes import Role

WIDTH, HEIGHT = 40, 20
OBJECTS = {"a": [("cat", 0, 5, 10, 20), ("dog", 20, 0, 40, 10)], "b": [("dog", 10, 5, 15, 15)], "empty": []}
NAMES = ["cat", "dog"]


@pytest.fixture(autouse=True)
def images(write, in_empty_folder):
    rng = np.random.default_rng(1)
    for name in OBJECTS:
        write(f"set/images/{name}.png", rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8))


def load(path="set", task=None, **settings):
    spec = DataSpec(**{"train": path, "val": "none", "size": 16, **settings})
    return load_data(spec, outputs={"output": (task or Detection(), spec.label or ())})


def list_objects(data, split="train"):
    samples, found = data.splits[split], {}
    for row in samples.rows:
        own = samples.y[row]
        boxes = own.boxes.round(6).tolist()
        found[Path(samples.name(row)).stem] = [(data.classes[c], *box) for c, box in zip(own.classes, boxes)]
    return found


def format_voc(objects, size=(WIDTH, HEIGHT), extra=""):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format
    elements = "".join(
        f"<object><name>{name}</name>{extra}<bndbox>{corners(x0 + 1, y0 + 1, x1, y1)}</bndbox></object>"
        for name, x0, y0, x1, y1 in objects
    )
    return (
        f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{elements}</annotation>"
    )


def make_voc():
    return {f"Annotations/{name}.xml": format_voc(own) for name, own in OBJECTS.items()}


def make_yolo():
    def format_line(name, x0, y0, x1, y1):
        box = np.array([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]) / (WIDTH, HEIGHT, WIDTH, HEIGHT)
        return " ".join(map(str, [NAMES.index(name), *box])) + "\n"

    files = {f"labels/{name}.txt": "".join(format_line(*box) for box in OBJECTS[name]) for name in "ab"}
    return files | {"data.yaml": "path: /content/pets\ntrain: ../images\nval: ../images\nnames: [cat, dog]"}


def make_coco(**extra):
    annotations = [
        {"image_id": image, "category_id": 7 + NAMES.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0], **extra}
        for image, own in OBJECTS.items()
        for name, x0, y0, x1, y1 in own
    ]
    annotations[0]["iscrowd"] = 0
    document = {
        "images": [
            {"id": name, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT} for name in OBJECTS
        ],
        "categories": [{"id": number, "name": name} for number, name in enumerate(["pets", *NAMES], 6)],
        "annotations": annotations,
    }
    return {"instances.json": json.dumps(document)}


def make_labelme():
    def make_shape(name, x0, y0, x1, y1):
        return {"label": name, "shape_type": "rectangle", "points": [[x1, y0], [x0, y1]]}

    shapes = {name: [make_shape(*box) for box in own] for name, own in OBJECTS.items()}
    return {f"images/{name}.json": json.dumps({"shapes": own}) for name, own in shapes.items()}


def make_csv():
    rows = [
        f"{image}.png,{name},{x0},{x1},{y0},{y1}" for image in "ab" for name, x0, y0, x1, y1 in OBJECTS[image]
    ]
    return {"boxes.csv": "\n".join(["filename,cell_type,xmin,xmax,ymin,ymax", *rows, "empty.png,,,,,"])}


def make_jsonl():
    lines = []
    for image, own in OBJECTS.items():
        boxes = [[x0, y0, x1 - x0, y1 - y0] for _, x0, y0, x1, y1 in own]
        objects = {"bbox": boxes, "categories": [name for name, *_ in own]}
        lines.append(json.dumps({"file_name": f"images/{image}.png", "objects": objects}))
    return {"metadata.jsonl": "\n".join(lines)}


@pytest.fixture
def save(write):
    return lambda files: [write(f"set/{name}", text) for name, text in files.items()]


@pytest.mark.parametrize("make", [make_voc, make_yolo, make_coco, make_labelme, make_csv, make_jsonl])
def test_a_layout_is_recognised_and_gives_its_objects_and_backgrounds(save, make):
    save(make())
    assert survey("set").counts == {"cat": 1, "dog": 2}
    assert list_objects(load()) == OBJECTS
    with pytest.raises(InputError, match="Set task: detection"):
        load_data(DataSpec(train="set", size=16, layout=survey("set").recognition.layout.name))


@pytest.mark.parametrize(("make", "file"), [(make_yolo, "data.yaml"), (make_csv, "boxes.csv")])
def test_the_file_may_be_named_in_place_of_the_folder(save, make, file):
    save(make())
    assert list_objects(load(f"set/{file}")) == OBJECTS


def test_parquet_gives_its_boxes_with_their_names():
    import pyarrow as pa
    from pyarrow.parquet import write_table

    image = {"bytes": Path("set/images/a.png").read_bytes()}
    table = pa.Table.from_pylist([{"image": image, "objects": {"bbox": [[1.0, 2, 3, 4]], "category": [1]}}])
    features = {"objects": {"feature": {"category": {"names": NAMES}}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    write_table(table.replace_schema_metadata(metadata), "train.parquet")
    assert list_objects(load("train.parquet")) == {"row1": [("dog", 1, 2, 4, 6)]}


def test_yolo_without_names_takes_those_of_the_job(save):
    save({name: text for name, text in make_yolo().items() if name != "data.yaml"})
    assert load().classes == ("0", "1")
    assert list_objects(load(task=Detection(classes=NAMES))) == OBJECTS


def test_yolo_follows_the_lists_of_its_config(save):
    config = "train: one.txt\nval: [two.txt]\ntest: absent\nnames: {0: cat, 1: dog}"
    save(
        make_yolo() | {"data.yaml": config, "one.txt": "./images/a.png", "two.txt": "C:\\pets\\images\\b.png"}
    )
    data = load(val=0.1)
    assert ([*list_objects(data)], [*list_objects(data, "val")]) == (["a"], ["b"])


def test_voc_takes_the_lists_of_its_detection_challenge(save):
    lists = {"Main/train": "a\nempty", "Main/val": "b", "Layout/train": "b", "Layout/val": "a"}
    save(make_voc() | {f"ImageSets/{name}.txt": text for name, text in lists.items()})
    assert [*list_objects(load(val=0.1), "val")] == ["b"]


def test_tables_replace_voc_files_only_if_they_add_a_split(save):
    header = "filename,class,xmin,ymin,xmax,ymax\n"
    save(make_voc() | {"data/train_labels.csv": header + "a.png,cat,0,5,10,20\na.png,dog,20,0,40,10"})
    assert [*list_objects(load())] == ["a", "b", "empty"]
    save({"data/test_labels.csv": header + "b.png,dog,10,5,15,15"})
    data = load()
    assert ([*list_objects(data)], [*list_objects(data, "test")]) == (["a"], ["b"])
    save({"ImageSets/Main/train.txt": "a\nb", "ImageSets/Main/test.txt": "empty"})
    assert [*list_objects(load(), "test")] == ["empty"]


def test_notes_do_not_count_other_files_as_images(save):
    save(make_voc() | {"data/test.record": "x", "training/model.config": "x"})
    assert not survey(Path("set").absolute()).notes


def test_crowds_and_difficult_objects_become_regions_to_ignore(save):
    save(make_coco(iscrowd=1) | make_voc())
    save({"Annotations/b.xml": format_voc(OBJECTS["b"], extra="<difficult>1</difficult>")})
    for layout, role in (("coco", Role.crowd), ("voc_boxes", Role.difficult)):
        data = load(layout=layout)
        assert data.train.y[1].roles.tolist() == [role]
        assert data.signature.task.encode_targets(data.train.y)[1, :, 4].tolist() == [-2, -1]


def test_polygons_give_their_boxes(save):
    def make_part(points):
        return {"label": "cat", "group_id": 1, "points": points}

    circle = {"label": "dog", "shape_type": "circle", "points": [[10, 10], [13, 14]]}
    shapes = [make_part([[1, 2], [5, 2], [3, 6]]), make_part([[20, 3], [22, 9], [21, 4]]), circle]
    save({"images/a.json": json.dumps({"shapes": shapes}), "labels/a.txt": "0 0.1 0.1 0.5 0.2 0.3 0.9"})
    assert list_objects(load(layout="labelme")) == {"a": [("cat", 1, 2, 22, 9), ("dog", 5, 5, 15, 15)]}
    assert list_objects(load(layout="yolo"))["a"] == [("0", 4, 2, 20, 18)]


@pytest.mark.parametrize(("resize", "expected"), [("stretch", [4, 4, 6, 12]), ("pad", [4, 6, 6, 10])])
def test_boxes_are_resized_as_their_images_are(save, resize, expected):
    save(make_voc())
    data = load(resize=resize)
    assert data.signature.task.encode_targets(data.train.y)[1, 0].tolist() == [*expected, 1]


def test_faulty_boxes_are_named(save):
    faulty = [("cat", 50, 0, 60, 9), ("cat", 9, 9, 5, 12), ("cat", 30, 10, 50, 20)]
    save(make_voc() | {"Annotations/empty.xml": format_voc(faulty)})
    save({"Annotations/b.xml": format_voc([("dog", 20, 10, 30, 30)], size=(2 * WIDTH, 2 * HEIGHT))})
    data = load()
    assert list_objects(data) == OBJECTS | {"empty": [("cat", 30, 10, 40, 20)]}
    for fault, box in (
        ("outside", "(50, 0)"),
        ("empty or", "(9, 9)"),
        ("cut off", "(30, 10)"),
        ("scaled", "b.xml"),
    ):
        assert any(fault in note and box in note for note in data.notes)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/a.txt": "0 20 10 8 8"}, "a.txt: its coordinates look like pixels"),
        ({"labels/a.txt": "0 .5 .5 .1 .1\n0 .5 .5"}, "a.txt: expected a class's number"),
        ({"labels/a.txt": "2 .5 .5 .1 .1", "classes.txt": "cat\ndog"}, "a.txt: has the class 2"),
        ({"a.xml": format_voc([("cat", -0.9, -0.9, 0.5, 0.5)])}, "a.xml: its coordinates look like shares"),
        ({"a.xml": format_voc([("cat", 1, 1, "nan", 5)])}, "a.xml: .* is not a number"),
        ({"a.xml": format_voc([("cat", 90, 90, 99, 99)])}, "1 of 1 boxes are empty or do not fit"),
        ({"a.xml": format_voc(OBJECTS["b"], size=(30, 30))}, "a.xml: its boxes are for an image 30 wide"),
        ({"a.xml": format_voc(OBJECTS["b"])[:-5]}, "a.xml: not valid XML"),
        ({"coco.json": make_coco()["instances.json"][:-9]}, "coco.json: not valid JSON"),
        ({"images/a.json": '{"shapes": [{"label": null}]}'}, "a.json: .*a class has no name"),
        ({}, "Give the boxes in the form of YOLO"),
        ({"b.csv": "image,label,x,y,w,h\na.png,cat,.4,.4,.1,.1"}, "a box's centre or its corner"),
        ({"b.csv": "image,label,xmin,ymin,xmax,ymax\na.png,,1,1,5,5"}, "line 2: an object has no class"),
    ],
)
def test_labels_that_cannot_be_trusted_are_refused(save, files, message):
    save(files)
    with pytest.raises(InputError, match=message):
        load()


def test_boxes_follow_the_upright_image(write):
    exif, content, stored = Image.Exif(), io.BytesIO(), np.zeros((16, 48, 3), np.uint8)
    exif[0x0112], stored[:8, 40:] = 6, 255  # A viewer turns the top right corner to the bottom right.
    Image.fromarray(stored).save(content, "JPEG", exif=exif)
    write("turned/a.jpg", content.getvalue())
    for size in ((16, 48), (48, 16)):  # Some tools state the size before the turn.
        write("turned/a.xml", format_voc([("cat", 8, 40, 16, 48)], size))
        data = load("turned", size=(48, 16))
        x0, y0, x1, y1, _ = data.signature.task.encode_targets(data.train.y)[0, 0].astype(int)
        assert data.train.x[0, y0:y1, x0:x1].min() > 200
    write("turned/a.xml", format_voc([("cat", 40, 0, 48, 8)], (48, 16)))
    with pytest.raises(InputError, match="ignored the image's EXIF orientation"):
        load("turned")


def test_a_moved_box_changes_the_fingerprint(save):
    save(make_voc())
    before = load().fingerprint
    assert load().fingerprint == before
    save({"Annotations/b.xml": format_voc([("dog", 10, 5, 16, 15)])})
    assert load().fingerprint != before


def test_a_table_keeps_its_groups_together(save):
    rows = [
        f"{image}.png,cat,1,1,5,5,{group}" for image, group in (("a", 1), ("b", 2), ("a", 1), ("empty", 1))
    ]
    save({"boxes.csv": "\n".join(["image,class,xmin,ymin,xmax,ymax,patient", *rows])})
    data = load(val=0.4, group="patient")
    assert sorted(sorted(list_objects(data, split)) for split in data.splits) == [["a", "empty"], ["b"]]


def count_splits(data):
    return {name: len(samples) for name, samples in data.splits.items()}


LABEL_FILES = {
    ".txt": "0 .5 .5 .5 .5",
    ".xml": format_voc([("cat", 1, 1, 9, 9)], (16, 16)),
    ".json": json.dumps(
        {"shapes": [{"label": "cat", "shape_type": "rectangle", "points": [[1, 1], [9, 9]]}]}
    ),
}


@pytest.mark.parametrize("suffix", LABEL_FILES)
@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["train/test_tube", "train/flask", "test/train_station"], {"train": 2, "test": 1}),
        (["photos", "photos", "test"], {"train": 2, "test": 1}),
        (["photos", "photos", "test_tube"], {"train": 3}),
        (["valid", "invalid"], {"train": 2}),
    ],
)
def test_folders_give_the_split_of_their_files_of_labels(write, suffix, folders, expected):
    for number, folder in enumerate(folders):
        write(f"lab/{folder}/{number}.png")
        write(f"lab/{folder}/{number}{suffix}", LABEL_FILES[suffix])
    data = load("lab")
    assert count_splits(data) == expected
    assert "test" not in expected or Path(data.test.name(data.test.rows[0])).stem == "2"


def test_two_coco_files_cannot_give_an_image_different_objects(save):
    (text,) = make_coco().values()
    save({"cats/train.json": text, "copy/train.json": text})
    assert list_objects(load()) == OBJECTS
    save({"copy/train.json": text.replace("[10, 5, 5, 10]", "[1, 5, 5, 10]")})
    with pytest.raises(InputError, match=r"copy.train\.json give .*b\.png different objects"):
        load()


def test_a_cell_of_objects_marks_its_crowds(save):
    objects = {"bbox": [[0, 0, 5, 5], [5, 5, 9, 9]], "category": NAMES, "iscrowd": [False, True]}
    save({"metadata.jsonl": json.dumps({"file_name": "images/a.png", "objects": objects})})
    assert load().train.y[0].roles.tolist() == [Role.ordinary, Role.crowd]


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(write):
    (text,) = make_coco().values()
    for split in ("train", "valid"):
        write(f"lab/{split}/_annotations.coco.json", text)
        for name in OBJECTS:
            write(f"lab/{split}/{name}.png")
    Path("lab/valid/b.png").unlink()
    with pytest.raises(InputError, match=r"valid._annotations.coco.json: cannot find the image 'b.png'"):
        load("lab")


def test_the_name_of_a_file_of_labels_outranks_a_split_that_its_folder_mentions(write):
    (text,), rng = make_coco().values(), np.random.default_rng(2)
    for split in ("train", "val"):
        write(f"coco/annotations_trainval2017/annotations/instances_{split}2017.json", text)
        for name in OBJECTS:
            write(f"coco/{split}2017/{name}.png", rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8))
    data = load("coco", val=0.1)
    assert list_objects(data) == list_objects(data, "val") == OBJECTS


def test_folders_such_as_test_annotations_are_held_out_beside_unnamed_ones(write):
    for prefix, names in (("", "abc"), ("test_", "d")):
        for name in names:
            write(f"lab/{prefix}images/{name}.png")
            write(f"lab/{prefix}annotations/{name}.xml", format_voc([("cat", 0, 5, 10, 15)], (16, 16)))
    data = load("lab")
    assert [*list_objects(data)] == ["a", "b", "c"] and [*list_objects(data, "test")] == ["d"]


def test_a_data_yaml_of_boxes_gives_no_masks(save):
    save(make_yolo())
    with pytest.raises(InputError, match="no polygons to make masks of"):
        load("set/data.yaml", Segmentation())
