"""Lists of images, as Kaggle, Roboflow and Hugging Face give them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import cnnctl
from cnnctl import InputError
from cnnctl.data import DataSpec, load_data, load_samples
from cnnctl.data.sources import Columns


def list_labels(data, split="train"):
    samples = data.splits[split]
    return [(Path(samples.name(row)).stem, data.classes[samples.y[row]]) for row in samples.rows]


@pytest.mark.parametrize("given", ["set", "set/train.csv"])
@pytest.mark.parametrize(
    ("stems", "text"),
    [
        (("a3f", "12e4"), "id,breed\na3f,cat\n12e4,dog\n"),
        (("a", "b"), "image_name;age;label\r\na.png;31;cat\r\nb.png;4;dog\r\n"),
        (("1", "0"), ",id,label\n0,1,cat\n1,0,dog\n"),
        (("007", "012"), "Id,Category\n7,cat\n12.0,dog\n"),
        (("a", "b"), "image_id,dog,cat\na,0,1\nb,1.0,0.0\n"),
        (("a", "b"), "path,label\n/kaggle/input/train/a.png,cat\nC:\\train\\b.png,dog\n"),
    ],
)
def test_a_kaggle_list_finds_its_images(write, start, given, stems, text):
    for stem in stems:
        write(f"set/train/{stem}.png"), write(f"set/test/{stem}.png")
    write("set/train.csv", text), write("set/sample_submission.csv", text)
    write("set/answers.csv", f"path,class,probability\ntest/{stems[0]}.png,dog,0.9\n")
    write("set/test.csv", "\n".join(["id", *stems]))
    data = start(given)
    assert list_labels(data) == list(zip(stems, ("cat", "dog"))) and data.test is None
    assert Path(data.train.name(0)).parent.name == "train"
    unlabelled = load_samples("set/test.csv", data.signature, Columns(labels={}))
    assert unlabelled.paths == [str(Path(f"set/test/{stem}.png").absolute()) for stem in stems]


@pytest.mark.parametrize(
    ("title", "cells", "task", "classes"),
    [
        ("ClassId", "1,2,3,1,2,3", "classification", "123"),
        ("tags", "a,a b,b c,c,a c,a", "multi_label", "abc"),
    ],
)
def test_the_task_follows_from_the_labels(write, start, title, cells, task, classes):
    rows = [f"{write(f'set/{n}.png').name},{cell}" for n, cell in enumerate(cells.split(","))]
    write("set/train.csv", "\n".join([f"image,{title}", *rows]))
    data = start()
    assert (data.signature.task.type, data.classes) == (task, tuple(classes))


def test_the_task_chooses_between_a_list_and_masks(write, start):
    for n in range(2):
        write(f"set/cells/{n}.bmp"), write(f"set/cells/{n}.png", np.tri(16, dtype=np.uint8))
    write("set/kinds.csv", "image ID,class\n0,red\n1,white\n")
    assert start(task="segmentation").classes == ("background", "foreground")
    assert start(task="classification").train.paths == [
        str(Path(f"set/cells/{n}.bmp").absolute()) for n in (0, 1)
    ]


def test_a_table_stays_a_table_beside_images_with_its_numbers(write):
    write("images/1.png"), write("images/2.png")
    write("t.csv", "id,width,label\n1,0.5,a\n2,0.7,b\n")
    assert load_data(DataSpec(train="t.csv", val="none")).train.x.shape[1:3] == (1, 1)
    assert load_data(DataSpec(train="t.csv", val="none", layout="image_list")).train.x.shape[1:3] == (16, 16)


@pytest.mark.parametrize(
    ("name", "header", "cat", "dog"),
    [
        ("metadata.csv", "file_name,label\n", "{},cat", "{},dog"),
        (
            "metadata.jsonl",
            "",
            '{{"file_name": "{}", "label": "cat"}}',
            '{{"label": "dog", "file_name": "{}"}}',
        ),
        ("_classes.csv", "filename, dog, cat\n", "{}, 0, 1", "{}, 1, 0"),
    ],
)
def test_each_split_may_have_a_list_in_its_folder(write, start, name, header, cat, dog):
    for split, rows in (("train", (cat, dog, dog)), ("valid", (dog, cat)), ("test", (cat,))):
        lines = [row.format(write(f"set/{split}/{n}.png").name) for n, row in enumerate(rows)]
        write(f"set/{split}/{name}", header + "\n".join(lines))
    data = start()
    assert list_labels(data, "val") == [("0", "dog"), ("1", "cat")] and (len(data.train), len(data.test)) == (
        3,
        1,
    )


def test_a_text_file_may_list_paths_and_numbers(write, start):
    write("set/jpg/a b.png"), write("set/jpg/c.png"), write("set/train.txt", "jpg/a b.png 1\njpg/c.png 0\n")
    assert list_labels(start()) == [("a b", "1"), ("c", "0")]
    write("set/train.txt", "jpg/a b.png  1  mono\njpg/c.png  0  poly\n")
    assert list_labels(start(label="3")) == [("a b", "mono"), ("c", "poly")]


def test_columns_with_several_ones_are_multi_label(write, start):
    (
        write("set/a.png"),
        write("set/b.png"),
        write("set/_classes.csv", "filename,mask,hat\na.png,1,1\nb.png,0,1\n"),
    )
    data = start()
    assert data.signature.task.type == "multi_label" and data.train.y.tolist() == [[1, 1], [0, 1]]
    with pytest.raises(InputError, match="line 2: 2 classes are marked"):
        cnnctl.init("set", task="classification")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("val.csv", "id,label\nc,cat\nd,\n", r"val.csv, line 3: the class is missing"),
        ("val.csv", "id,label\nc,cat\nd,dog\ne,dog\n", r"val.csv, line 4: cannot find the image 'e'"),
        ("val.csv", "id,label\nx,cat\ny,dog\n", "val.csv: cannot find the images"),
        ("val.csv", "id,kind\nc,cat\n", "needs the same columns"),
        ("val.csv", "id,label\nc,caf\xe9\n".encode("cp1252"), "val.csv, line 2"),
        ("train_v2.csv", "id,label\na,dog\nb,cat\n", "Name the file to use"),
        ("photos/a.jpg", None, "'a' may be .*a.png"),
    ],
)
def test_a_doubtful_list_is_refused_with_its_cause(write, start, name, text, cause):
    for stem in "abcd":
        write(f"set/photos/{stem}.png")
    write("set/train.csv", "id,label\na,cat\nb,dog\n"), write(f"set/{name}", text)
    with pytest.raises(InputError, match=cause):
        start()


def encode(write, pixels=None):
    return {"bytes": write("image.png", pixels).read_bytes(), "path": None}


def test_parquet_files_hold_images_and_the_names_of_their_classes(write, start):
    features = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    shards = {"train-0-of-2": [0, 1], "train-1-of-2": [1], "validation-0-of-1": [0], "test-0-of-1": [-1]}
    Path("set/data").mkdir(parents=True)
    for name, labels in shards.items():
        columns = {"image": [encode(write) for _ in labels], "label": labels}
        parquet.write_table(
            pa.table(columns, metadata={"huggingface": json.dumps(features)}), f"set/data/{name}.parquet"
        )
    data = start()
    assert [label for _, label in list_labels(data)] == ["dog", "cat", "cat"]
    assert list_labels(data, "val") == [("row1", "dog")] and data.test is None


@pytest.mark.parametrize("names", [("data", "test"), ("train", "test", "extra")])
def test_a_parquet_file_of_test_samples_never_trains(write, start, names):
    Path("set").mkdir()
    for name in names:
        columns = {"image": [encode(write), encode(write)], "label": ["cat", "dog"]}
        parquet.write_table(pa.table(columns), f"set/{name}.parquet")
    data = start()
    assert (len(data.train), len(data.test)) == (2, 2)
    assert any("extra.parquet are not used" in note for note in data.notes) == ("extra" in names)


def test_init_validates_on_the_table_beside_the_training_table(write, start):
    for name, first in (("train", 0), ("val", 10)):
        write(f"set/{name}.csv", "a,label\n" + "".join(f"{first + n}.5,{'xy'[n % 2]}\n" for n in range(6)))
    data = start()
    assert data.val.x[data.val.rows].ravel().tolist() == [10.5 + n for n in range(6)]


def test_a_parquet_file_may_hold_masks(write, start):
    mask = np.tri(16, dtype=np.uint8)
    columns = {"annotation": [encode(write, mask)], "pixel_values": [encode(write)], "scene": ["park"]}
    parquet.write_table(pa.table(columns), "a.parquet")
    assert np.array_equal(start("a.parquet").train.y[0], mask)


def test_a_missing_image_is_not_replaced_by_its_namesake(write, start):
    for name in ("monday/1.png", "monday/2.png", "monday/3.png", "friday/1.png"):
        write(f"set/{name}")
    write("set/labels.csv", "path,label\nmonday/1.png,a\nmonday/2.png,b\nfriday/1.png,a\nfriday/3.png,b\n")
    with pytest.raises(InputError, match=r"friday/3\.png"):
        start("set/labels.csv")
    with pytest.raises(InputError, match=r"friday/3\.png"):
        start("set", layout="image_list")


def test_a_list_apart_from_its_images_points_to_the_folder_of_both(write, start):
    write("set/images/1.png"), write("set/images/2.png")
    write("set/data/labels.csv", "filename,label\n1.png,a\n2.png,b\n")
    with pytest.raises(InputError, match=r"give the folder .*set instead"):
        start("set/data/labels.csv")
    assert list_labels(start("set")) == [("1", "a"), ("2", "b")]
