"""Times reading and scoring boxes: python -m benchmarks.boxes [--images N] [--objects N] [PART ...]

Each set is made of hard links to a tiny image, in a temporary folder. Reading recognises the layout, parses
all labels and checks each box against its image's size. It decodes no image. Scoring matches 100 detections
in each image, or twice its objects, and computes mAP. pycocotools does the same for the first 2,000 images.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.layouts import choose_split, link_files
from cnnctl.data.layouts import read_source
from cnnctl.data.prepare.resizer import ImageResizer
from cnnctl.data.preprocessing import Decoding
from cnnctl.data.sources import Columns, Hints
from cnnctl.tasks import Detection
from cnnctl.tasks.boxes import Objects, Placement
from tests.tasks.test_detection_metrics import run_pycocotools

SIDE, CLASSES, PEER_IMAGES = 640, 4, 2000


def draw_boxes(rng, images, count):
    """Return rows of x0, y0, x1, y1 and the class."""
    corners, shape = rng.integers(0, SIDE - 80, (images, count, 2)), (images, count)
    return np.dstack([corners, corners + rng.integers(8, 80, (*shape, 2)), rng.integers(0, CLASSES, shape)])


def write_yolo(root, boxes):
    for name, own in boxes.items():
        lines = (
            f"{label} {(x0 + x1) / 2 / SIDE} {(y0 + y1) / 2 / SIDE} {(x1 - x0) / SIDE} {(y1 - y0) / SIDE}\n"
            for x0, y0, x1, y1, label in own
        )
        (root / name).with_suffix(".txt").write_text("".join(lines))
    for split in ("train", "val"):
        (root / f"{split}.txt").write_text(
            "".join(f"data/{name}\n" for name in boxes if name.startswith(split))
        )
    (root / "data.yaml").write_text(f"train: train.txt\nval: val.txt\nnames: {[*range(CLASSES)]}")


def write_voc(root, boxes):
    element = (
        "<object><name>{4}</name><bndbox><xmin>{0}</xmin><ymin>{1}</ymin><xmax>{2}</xmax><ymax>{3}</ymax>"
    )
    for name, own in boxes.items():
        objects = "".join(element.format(*box) + "</bndbox></object>" for box in own)
        (root / name).with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>")


def write_labelme(root, boxes):
    for name, own in boxes.items():
        shapes = [{"label": box[4], "shape_type": "rectangle", "points": [box[:2], box[2:4]]} for box in own]
        (root / name).with_suffix(".json").write_text(json.dumps({"shapes": shapes}))


def write_coco(root, boxes):
    document = {
        "images": [{"id": name, "file_name": name} for name in boxes],
        "categories": [{"id": label, "name": label} for label in range(CLASSES)],
        "annotations": [
            {"image_id": name, "category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for name, own in boxes.items()
            for x0, y0, x1, y1, label in own
        ],
    }
    (root / "instances.json").write_text(json.dumps(document))


def write_csv(root, boxes):
    rows = (",".join(map(str, [name, *box])) + "\n" for name, own in boxes.items() for box in own)
    (root / "boxes.csv").write_text("image,xmin,ymin,xmax,ymax,class\n" + "".join(rows))


WRITERS = {
    "yolo": write_yolo,
    "coco": write_coco,
    "voc": write_voc,
    "labelme": write_labelme,
    "csv": write_csv,
}


def time_reading(write, boxes):
    names = [f"{choose_split(number)}/{number}.jpg" for number in range(len(boxes))]
    resizer = ImageResizer(Decoding(size=(SIDE, SIDE), channels=3, dtype="uint8", resize="pad"))
    with tempfile.TemporaryDirectory() as folder:
        link_files(Path(folder), names, np.zeros((16, 16, 3), np.uint8))
        write(Path(folder), dict(zip(names, boxes.tolist())))
        started = time.process_time()
        (annotation,) = read_source(Path(folder), Columns(hints=Hints(task="detection"))).annotations.values()
        task = Detection().fit_names(annotation)
        y = task.kind.store(task.read_targets(annotation), np.full((len(boxes), 2), SIDE), resizer)
        seconds = time.process_time() - started
    assert sum(len(objects.boxes) for objects in y) == boxes[..., 0].size
    return seconds


def draw_detections(rng, boxes):
    near = boxes + rng.normal(0, [2, 2, 2, 2, 0], boxes.shape)
    found = np.hstack([near, draw_boxes(rng, len(boxes), max(100 - boxes.shape[1], boxes.shape[1]))])
    found[..., :4] = found[..., :4].clip(0, SIDE)
    return np.dstack([found, -np.sort(-rng.random(found.shape[:2]))])


def time_scoring(boxes, detections):
    task, whole = (
        Detection(classes=[*map(str, range(CLASSES))]),
        Placement((SIDE, SIDE), (slice(0, SIDE),) * 2),
    )
    y = [Objects(own[:, :4] * 1.0, own[:, 4], np.zeros(len(own), np.uint8), whole) for own in boxes]
    started, tally = time.process_time(), task.kind.start_tally(CLASSES, 1)
    tally.add(detections, y)
    return task.measure(task.summarise(tally))["map"].item(), time.process_time() - started


def time_pycocotools(boxes, detections):
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        precisions = run_pycocotools(np.dstack([boxes, np.zeros(boxes.shape[:2])]), detections)
    return precisions.mean(), time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=[*WRITERS, "scoring", "pycocotools"])
    parser.add_argument("--images", type=int, default=30_000)
    parser.add_argument("--objects", type=int, default=8, help="in each image")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    boxes = draw_boxes(rng, options.images, options.objects)
    for part in options.parts:
        if part in WRITERS:
            print(f"reading {part}: {time_reading(WRITERS[part], boxes):.1f} s of CPU", flush=True)
            continue
        scored = boxes if part == "scoring" else boxes[:PEER_IMAGES]
        detections = draw_detections(rng, scored)
        for name, score in {"cnnctl": time_scoring, part: time_pycocotools}.items():
            if name != "scoring":
                value, seconds = score(scored, detections)
                print(
                    f"{name} on {len(scored):,} images: mAP {value:.12f}, {seconds:.2f} s of CPU", flush=True
                )


if __name__ == "__main__":
    main()
