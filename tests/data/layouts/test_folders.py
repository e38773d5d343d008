"""Class folders, splits and archives, and the choice among layouts."""

import shutil
import tarfile
import zipfile
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import cnnctl
from cnnctl import InputError
from cnnctl.data import DataSpec, load_data, load_samples
from cnnctl.data.layouts import read_source
from cnnctl.data.layouts.registry import LAYOUTS
from cnnctl.data.sources import Columns
from cnnctl.data.spec import LayoutName

SQUARE = np.pad(np.full((6, 6), 255, np.uint8), 5)


def count(data):
    return {name: len(samples) for name, samples in data.splits.items()}


def write_classes(write, folder, each=2):
    return [write(f"{folder}/{name}/{n}.png") for name in ("cat", "dog") for n in range(each)]


def test_a_job_can_name_every_layout():
    assert sorted(layout.name for layout in LAYOUTS) == sorted(get_args(LayoutName))


@pytest.mark.parametrize(
    "folders",
    [
        ("training_set", "valid", "Test"),
        ("a/b/train", "a/b/validation", "a/b/test"),
        ("images/train", "images/val", "images/test"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("Training Data", "dev", "evaluation"),
    ],
)
def test_splits_are_found_under_their_usual_names(write, start, folders):
    for folder, each in zip(folders, (3, 2, 1)):
        write_classes(write, f"set/{folder}", each)
    write("set/logs/events.out.0", b"\1")
    for data in (start(), load_data(DataSpec(train="set"))):
        assert count(data) == {"train": 6, "val": 4, "test": 2} and data.classes == ("cat", "dog")
    assert len(load_samples("set", data.signature, whole=False)) == 2


@pytest.mark.parametrize("folder", ["test", "test/unknown"])
def test_an_unlabelled_test_folder_is_left_for_predict(write, folder):
    write_classes(write, "set/train")
    write(f"set/{folder}/0.png")
    data = load_data(DataSpec(train="set", val="none"))
    assert count(data) == {"train": 4} and "left for predict" in data.notes[0]


@pytest.mark.parametrize(
    "names", [("bus", "train"), ("bullet_train", "cup", "pen", "test_tube"), ("mask", "face")]
)
def test_classes_may_have_names_like_splits_and_masks(write, start, names):
    for name in names:
        write(f"set/{name}/0.png"), write(f"set/{name}/1.png")
    assert start().classes == tuple(sorted(names))


def test_with_one_sample_of_each_class_init_holds_none_out(write):
    write_classes(write, "set", 1)
    assert "val: none" in cnnctl.init("set", scratch=True).text


def test_a_lone_validation_class_is_no_wrapping_folder(write):
    write_classes(write, "train")
    write("val/dog/rex/0.png"), write("val/dog/fido/0.png")
    assert load_data(DataSpec(train="train", val="val")).val.y.tolist() == [1, 1]


def test_label_files_and_readmes_are_not_images(write, start):
    write_classes(write, "set")
    for name in ("cat/README", "cat/0.xml", "dog/notes.txt", "dog/LICENSE.md", "docs/paper.pdf"):
        write(f"set/{name}", "words")
    assert count(start()) == {"train": 4}


@pytest.mark.parametrize("line", ["{}/{}", "{}/{}.png 3", "C:\\data\\{}\\{}.png"])
def test_list_files_give_the_split(write, start, line):
    write_classes(write, "set/images", 4)
    for name, numbers in (("trainval", (0, 1, 2)), ("val", (2,))):
        write(
            f"set/meta/{name}.txt",
            "".join(line.format(c, n) + "\r\n" for c in ("cat", "dog") for n in numbers),
        )
    data = start(layout="class_folders")
    assert count(data) == {"train": 4, "val": 2}
    assert [Path(data.val.name(row)).name for row in data.val.rows] == ["2.png", "2.png"]


def test_a_job_reads_plain_class_folders_whatever_lies_beside_them(write):
    """This is the order of version 0.2.0, on which its runs depend."""
    names = ["class0/b.png", "class0/z.png", "class0/a/c.png", "class1/B.png", "class1/a.png"]
    paths = [str(write(f"set/{name}").absolute()) for name in names]
    write("set/labels.csv", "file,label\n" + "".join(f"{name},{n % 2}\n" for n, name in enumerate(names)))
    source = read_source(Path("set").absolute(), Columns())
    assert source.images == paths and source.annotations["output"].read_classes().names == (
        "class0",
        "class1",
    )


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "test"),
        ("images", "masks_old"),
        ("JPEGImages", "Visualization"),
        ("photos",),
        ("doc", "src"),
        ("Dataset 1", "Dataset 2"),
    ],
)
def test_init_shows_the_tree_and_does_not_guess(write, folders):
    for number, folder in enumerate(folders):
        write(f"set/{folder}/{number}.png")
    with pytest.raises(InputError, match=rf"(?s)cannot tell.*{folders[-1]}/  \d.png"):
        cnnctl.init("set")


def test_init_points_to_the_data_in_a_repository(write):
    write_classes(write, "set/waste"), write("set/images/plot.png")
    with pytest.raises(InputError, match=r"Give its folder waste instead.* each of cat, dog"):
        cnnctl.init("set")


def test_where_several_layouts_fit_one_option_decides(write, start):
    for name in ("crack", "hole"):
        for n in range(2):
            write(f"set/{name}/{n}.jpg"), write(f"set/{name}/{n}.png", SQUARE)
    with pytest.raises(InputError, match=r"(?s)several ways.*--layout.*mask_files.*class_folders"):
        cnnctl.init("set")
    assert count(classes := start(layout="class_folders")) == {"train": 4} and classes.classes == (
        "crack",
        "hole",
    )
    assert start(task="segmentation").classes == ("background", "foreground")
    with pytest.raises(InputError, match="does not have the layout coco"):
        cnnctl.init("set", layout="coco")


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_like_its_folder(write, start, kind):
    write_classes(write, "set/pets/train", 3), write_classes(write, "set/pets/val")
    archive = shutil.make_archive("pets", kind, "set")
    data = start(archive)
    assert data.fingerprint == start("set").fingerprint and count(data) == {"train": 6, "val": 4}
    Path(data.train.name(0)).write_bytes(b"damaged")
    assert start(archive).fingerprint == data.fingerprint


def test_unpacked_archives_count_towards_the_caches_limit(write, empty_cache, monkeypatch):
    write_classes(write, "set")
    unpacked = Path(read_source(Path(shutil.make_archive("a", "zip", "set")), Columns()).origin).parent
    for path in (unpacked, unpacked.with_suffix(".json")):  # This makes it the entry of an earlier process.
        path.rename(path.with_stem("earlier-0"))
    monkeypatch.setenv("CNNCTL_IMAGE_CACHE_LIMIT", "4 kB")
    read_source(Path("a.zip").absolute(), Columns())
    assert list(empty_cache.rglob("*.files")) == [unpacked]


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("../../../out.png", {}, "not safe"),
        ("link", {"type": tarfile.SYMTYPE, "linkname": "../../.."}, "not safe"),
        ("link", {"type": tarfile.SYMTYPE, "linkname": "inside"}, "is a symbolic link"),
        ("huge.png", {"size": 2**31}, "200 times its size"),
        ("short.png", {"size": 2**12}, "cut short"),
    ],
)
def test_a_bad_tar_archive_is_refused_and_leaves_nothing(write, empty_cache, name, fields, cause):
    member = tarfile.TarInfo(name)
    for key, value in fields.items():
        setattr(member, key, value)
    write("bad.tar", member.tobuf() + bytes(1024))
    with pytest.raises(InputError, match=cause):
        cnnctl.init("bad.tar")
    assert not list(empty_cache.rglob("*.files")) and not list(empty_cache.rglob("out.png"))


def test_a_zip_archive_cannot_write_outside_its_folder(write):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("../../cat/0.png", "dog\\0.png"):
            archive.writestr(name, write("0.png").read_bytes())
    source = read_source(Path("a.zip").absolute(), Columns())
    assert source.relative_paths == ["cat/0.png", "dog/0.png"]
