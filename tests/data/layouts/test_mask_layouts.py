"""Masks in files, polygons and run lengths, and the mapping that init writes for their values."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_mask

import cnnctl
from cnnctl import InputError
from cnnctl.data import DataSpec, load_data, load_samples
from cnnctl.data.layouts import find_paired_masks
from cnnctl.data.sources import Hints
from cnnctl.data.sources.predicted_masks import get_palette
from cnnctl.data.sources.run_lengths import draw_runs
from cnnctl.report.pictures import encode_indexed_png

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def draw_box(top, left=2, height=5, width=8, size=(16, 16)):
    mask = np.zeros(size, np.uint8)
    mask[top : top + height, left : left + width] = 1
    return mask


def list_masks(samples):
    return [samples.y[row].tolist() for row in samples.rows]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("img_dir/{split}/{n}.jpg", "ann_dir/{split}/{n}.png"),
        ("wrap/{split}/image/{n}.png", "wrap/{split}/label/{n}.png"),
        ("{split}_images/{n}.jpg", "{split}_masks/{n}_mask.gif"),
        ("{split}/B/{n}.png", "{split}/A/{n}.png"),
        ("{split}/{n}_sat.jpg", "{split}/{n}_mask.png"),
        ("{split}/x{n}.png", "{split}/x{n}_L.png"),
        ("{split}/image_{n}.png", "{split}/mask_{n}.png"),
        ("{split}/{n}.jpg", "{split}/{n}.png"),
        ("leftImg8bit/{split}/ulm/u_{n}_leftImg8bit.png", "gtFine/{split}/ulm/u_{n}_gtFine_labelIds.png"),
        ("images/{split}/{n}.jpg", "annotations/trimaps/{split}/{n}.png"),
        ("{split}/case{n}/images/scan.png", "{split}/case{n}/masks/scan.png"),
        ("images/{split}/test_tube/{n}.png", "masks/{split}/test_tube/{n}.png"),
        ("images/{split}/{n}.jpg", "masks/{split}/{n}_seg.png"),
    ],
)
def test_images_get_their_masks_and_their_split(write, start, image, mask):
    for n in range(5):
        split = "train" if n < 3 else "val"
        (
            write("set/" + image.format(split=split, n=n)),
            write("set/" + mask.format(split=split, n=n), draw_box(n)),
        )
    write("set/" + image.format(split="test", n=9))
    data = start()
    assert list_masks(data.train) + list_masks(data.val) == [draw_box(n).tolist() for n in range(5)]
    assert len(data.val) == 2 and data.test is None and any("left for predict" in note for note in data.notes)
    assert len(find_paired_masks(Path("set"), Hints(task="segmentation"))) == 5


@pytest.mark.parametrize(("images", "masks"), [("train", "trainannot"), ("img_dir/train", "ann_dir/train")])
def test_a_job_does_not_classify_photos_against_masks(write, images, masks):
    write(f"set/{images}/0.png"), write(f"set/{masks}/0.png", draw_box(0))
    with pytest.raises(InputError, match="Set task: segmentation"):
        load_data(DataSpec(train="set"))


def test_a_file_without_a_partner_is_refused_by_name(write, start):
    for n in range(4):
        write(f"set/photos/{n}.png"), write(f"set/truth/{n or 7}.png", draw_box(n))
    with pytest.raises(InputError, match=r"(?s)7.png: no image.*0.png: no mask"):
        cnnctl.init("set")
    Path("set/truth/7.png").unlink()
    with pytest.raises(InputError, match=r"--masks\) to 'truth'"):
        cnnctl.init("set")
    assert len(start(masks="truth").train) == 3


def test_of_several_kinds_of_mask_one_option_chooses(write, start):
    for n in range(3):
        write(f"set/images/{n}.png")
        write(f"set/road_masks/{n}.png", draw_box(0)), write(f"set/lane_masks/{n}.png", draw_box(8))
    with pytest.raises(InputError, match=r"--masks\) to one of: lane_masks, road_masks"):
        cnnctl.init("set")
    assert list_masks(start(masks="lane_masks").train)[0] == draw_box(8).tolist()


def test_predicted_masks_never_become_ground_truth(write, start):
    for n in range(3):
        write(f"set/photos/{n}.png"), write(f"set/truth/{n}.png", draw_box(n))
        (
            write(f"set/new/a{n}.png"),
            write(f"set/found/a{n}.png", encode_indexed_png(draw_box(n), get_palette())),
        )
    assert len(start().train) == 3


def test_pascal_voc_has_its_lists_its_names_and_only_some_masks(write, start):
    for n in range(6):
        write(f"set/VOC/JPEGImages/{n}.jpg"), write(f"set/VOC/Annotations/{n}.xml", "<bndbox>")
    for n in range(4):
        write(f"set/VOC/SegmentationClass/{n}.png", 2 * draw_box(n))
        write(f"set/VOC/SegmentationObject/{n}.png", draw_box(n))
    for name, text in {
        "Segmentation/train": "0\n1\n3",
        "Segmentation/val": "2",
        "Main/train": "2",
        "Main/val": "0",
    }.items():
        write(f"set/VOC/ImageSets/{name}.txt", text)
    write("set/VOC/class_names.txt", "_background_\nbird\nboat\n")
    data = start()
    assert data.classes == ("background", "bird", "boat") and len(data.train) == 3
    assert list_masks(data.val) == [(2 * draw_box(2)).tolist()]


CLASSES = (draw_box(0, 0, 16, 48, (48, 48)) + 2 * draw_box(32, 16, 16, 32, (48, 48))).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 0, 142], [128, 64, 128]], np.uint8)
BINARY = np.minimum(CLASSES, 1)


def blur(pixels):
    return np.asarray(Image.fromarray(pixels[::4, ::4]).resize((48, 48), Image.Resampling.BILINEAR))


@pytest.mark.parametrize(
    ("masks", "suffix", "classes"),
    [
        ([COLOURS[CLASSES]], "png", CLASSES),
        ([COLOURS[CLASSES]], "jpg", CLASSES),
        ([blur(COLOURS[CLASSES])], "png", CLASSES),
        ([BINARY * 255], "jpg", BINARY),
        ([blur(BINARY * 255)], "png", BINARY),
        ([CLASSES * 100], "png", CLASSES),
        ([BINARY * (np.arange(48, dtype=np.uint8) // 8 + 1), BINARY], "png", BINARY),
    ],
)
def test_init_writes_the_mapping_of_the_values(write, start, masks, suffix, classes):
    for n, mask in enumerate(masks):
        write(f"set/images/{n}.png", CLASSES + n), write(f"set/masks/{n}.{suffix}", mask)
    data = start()
    assert len(data.classes) == classes.max() + 1 and (data.train.y[0] == classes).mean() > 0.98


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class_dict.csv", "name,r,g,b\nsea,0,0,142\nroad,128,64,128\nVoid,0,0,0\n"),
        ("label_colors.txt", "0 0 142\tsea\n128 64 128 road\n0 0 0 unlabelled\n"),
    ],
)
def test_a_file_of_colours_names_the_classes(write, start, name, text):
    write("set/images/0.png", CLASSES), write("set/masks/0.png", COLOURS[CLASSES]), write(f"set/{name}", text)
    data = start()
    assert data.classes == ("sea", "road") and np.array_equal(data.train.y[0], CLASSES - np.uint8(1))


def write_coco(write, path, names, objects):
    images = [{"id": 5, "file_name": f"{path.stem}.png", "height": 16, "width": 16}]
    annotations = [{"image_id": 5, "category_id": 10 * at, **fields} for at, fields in objects]
    categories = [{"id": 10 * at, "name": name} for at, name in enumerate(names)]
    write(path, json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def test_coco_objects_are_drawn_and_matched_by_name(write, start):
    polygon = {"segmentation": [[2, 1, 10, 1, 10, 6, 2, 6]]}
    everything = {"segmentation": {"size": [16, 16], "counts": [0, 256]}}
    write("set/train2017/instances_train.png"), write("set/val2017/instances_val.png")
    write_coco(
        write,
        Path("set/annotations/instances_train.json"),
        ["all", "fish", "sea"],
        [(1, polygon), (2, everything)],
    )
    val = Path("set/annotations/instances_val.json")
    write_coco(write, val, ["sea"], [(0, polygon), (0, {"bbox": [2, 9, 8, 5]})])
    data = start()
    assert data.classes == ("background", "fish", "sea") and list_masks(data.train) == [
        (2 - draw_box(1)).tolist()
    ]
    expected = [(2 * draw_box(1) + 255 * draw_box(9)).tolist()]
    assert list_masks(data.val) == list_masks(load_samples(val, data.signature)) == expected
    write_coco(write, val, ["lake"], [(0, polygon)])
    with pytest.raises(InputError, match="has the class 'lake'"):
        load_samples(val, data.signature)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"segmentation": {"size": [16, 16], "counts": [0, 999]}}, "cover 999 pixels"),
        ({"segmentation": {"size": [16, 16], "counts": "05"}}, "cover 5 pixels"),
        ({"segmentation": {"size": [4, 4], "counts": [16]}}, "for the size"),
        ({"segmentation": [[1, 1, 5, 1, "x", 5]]}, "cannot be drawn"),
        ({"segmentation": [[1, 1, 5, 1, 5, 5]], "image_id": 6}, "image_id 6, which is not listed"),
    ],
)
def test_a_broken_coco_annotation_is_refused(write, start, fields, cause):
    write("set/a.png"), write_coco(write, Path("set/a.json"), ["fish"], [(0, fields)])
    with pytest.raises(InputError, match=cause):
        start()


def test_compressed_run_lengths_agree_with_pycocotools(write, start):
    mask = np.asfortranarray(np.random.default_rng(0).random((16, 16)) < np.linspace(-0.5, 1.5, 16), np.uint8)
    segmentation = {"size": [16, 16], "counts": coco_mask.encode(mask)["counts"].decode()}
    write("set/a.png"), write_coco(write, Path("set/a.json"), ["fish"], [(0, {"segmentation": segmentation})])
    assert np.array_equal(start().train.y[0], mask)


def test_yolo_polygons_are_drawn_and_named(write, start):
    box = np.array([2, 1, 10, 1, 10, 6, 2, 6]) / 16
    for split, points in (("train", box), ("valid", [*box, *box[:2]])):
        (
            write(f"set/{split}/images/a.png"),
            write(f"set/{split}/labels/a.txt", " ".join(map(str, [1, *points]))),
        )
    write("set/data.yaml", "names: [yes, no]")
    data = start()
    assert data.classes == ("background", "no")
    assert list_masks(data.train) == list_masks(data.val) == [draw_box(1).tolist()]


def test_yolo_polygons_take_the_nearest_list_of_names(write, start):
    polygon = " ".join(map(str, np.array([2, 1, 10, 1, 10, 6, 2, 6]) / 16))
    for split, names, number in (("train", "cat\ndog", 1), ("valid", "dog\ncat", 0)):
        write(f"set/{split}/a.png")
        write(f"set/{split}/a.txt", f"{number} {polygon}")
        write(f"set/{split}/classes.txt", names)
    data = start(task="segmentation")
    assert data.classes == ("background", "dog")
    assert list_masks(data.train) == list_masks(data.val) == [draw_box(1).tolist()]


@pytest.mark.parametrize("given", ["set", "set/data.yaml"])
def test_yolo_polygons_keep_the_split_of_their_config(write, start, given):
    for name in ("monday/a", "monday/b", "friday/c"):
        write(f"set/images/{name}.png")
        write(f"set/labels/{name}.txt", "0 .1 .1 .6 .1 .6 .4")
    write("set/images/monday/unlabelled.png")
    write("set/data.yaml", "train: images/monday\nval: images/friday\nnames: [cat]")
    data = start(given, task="segmentation")
    assert len(data.train) == 2 and [Path(data.val.name(row)).stem for row in data.val.rows] == ["c"]


def test_a_label_files_own_name_does_not_choose_its_split(write, start):
    """Roboflow draws a new split, and the files keep names that mention their former one."""
    for split, name in (("train", "val_1"), ("valid", "test_2"), ("test", "train_3")):
        write(f"set/{split}/images/{name}.png")
        write(f"set/{split}/labels/{name}.txt", "0 .1 .1 .6 .1 .6 .4")
    data = start(task="segmentation")
    names = [Path(part.name(part.rows[0])).stem for part in (data.train, data.val, data.test)]
    assert names == ["val_1", "test_2", "train_3"]


def test_labelme_shapes_are_drawn_in_order(write, start):
    shapes = [
        {"label": "sea", "shape_type": "rectangle", "points": [[15, 15], [0, 0]]},
        {"label": "fish", "shape_type": "polygon", "points": [[2, 1], [9, 1], [9, 5], [2, 5]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[2, 9], [9, 13]]},
    ]
    write("set/a.png"), write("set/unlabelled.png")
    write("set/a.json", json.dumps({"shapes": shapes, "imagePath": "..\\old name.png"}))
    data = start()
    assert data.classes == ("background", "fish", "sea")
    assert list_masks(data.train) == [(2 - draw_box(1) + 253 * draw_box(9)).tolist()]


def test_labelme_flags_are_classes(write, start):
    for name in ("cat", "dog"):
        write(f"set/{name}.png")
        write(
            f"set/{name}.json",
            json.dumps({"shapes": [], "flags": {"cat": name == "cat", "dog": name == "dog"}}),
        )
    data = start()
    assert data.classes == ("cat", "dog") and data.train.y.tolist() == [0, 1]


def encode_runs(mask, order):
    edges = np.flatnonzero(np.diff(mask.ravel("F" if order == "columns" else "C"), prepend=0, append=0))
    return " ".join(f"{start + 1} {end - start}" for start, end in edges.reshape(-1, 2))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(mask=arrays(np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 1)))
@pytest.mark.parametrize("order", ["columns", "rows"])
def test_run_lengths_give_back_any_mask(order, mask):
    assert np.array_equal(draw_runs([(1, encode_runs(mask, order))], mask.shape, order), mask)


@pytest.mark.parametrize("order", ["columns", "rows"])
@pytest.mark.parametrize("size", [(16, 16), (16, 23)])
def test_run_lengths_get_their_order_from_the_images(write, start, order, size):
    first, second = draw_box(1, size=size), draw_box(9, 6, size=size)
    write("set/train/a.png", 90 * first + 200 * second), write("set/train/b.png", 0 * first)
    rows = [f"a,3,{encode_runs(first, order)}", "b,3,", f"a,4.0,{encode_runs(second, order)}"]
    write("set/train.csv", "\n".join(["ImageId,Class Id,EncodedPixels", *rows]))
    data = start()
    assert data.classes == ("background", "3", "4") and f"run_order: {order}" in Path("set.yaml").read_text()
    assert list_masks(data.train) == [(first + 2 * second).tolist(), (0 * first).tolist()]


def test_masks_that_are_not_images_are_refused_before_missing_masks(write, start):
    for name in "123":
        write(f"set/image/{name}.jpg")
    write("set/seg/1.seg", "format ascii"), write("set/seg/2.seg", "format ascii")
    with pytest.raises(InputError, match=r"1\.seg: not an image .* Convert the masks"):
        start()
