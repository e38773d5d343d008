"""Random data for each task, in the files that users bring, and a light job for it.

The networks are small, so that a command's time shows what surrounds them.
"""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image

SIZE = [36, 44]
FLIPPED = {"size": SIZE, "augment": ["flip"]}
TAGS = ("cat", "dog", "indoors", "night", "people")


class Workload(NamedTuple):
    job: dict
    init: str  # that command's arguments
    everything: str  # to predict
    one: object  # a sample in memory
    file: str  # the same on the disk


def unit(channels, **more):
    return [{"type": "conv", "channels": channels, **more}, "batch_norm", "relu"]


def head(**more):
    return {"type": "dense", "units": "classes", **more}


BODY = [*unit(12, stride=2), "max_pool", *unit(20, stride=2), {"type": "global_avg_pool", "name": "features"}]
PHOTO = np.zeros((48, 64, 3), np.uint8)


def write_photos(folder, count, classes=10):
    """Into class folders. Returns their paths from the folder's parent."""
    rng, names = np.random.default_rng(0), [f"{n % classes}/{n}.jpg" for n in range(count)]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((64, 48)).save(folder / name)
    return [f"{folder.name}/{name}" for name in names]


def write_table(file, **columns):
    file.write_text("\n".join(",".join(map(str, row)) for row in (columns, *zip(*columns.values()))) + "\n")


def tags(count):
    return ["|".join(np.compress([n >> bit & 1 for bit in range(5)], TAGS)) or "cat" for n in range(count)]


def classification(folder, count):
    first, *_ = write_photos(folder / "photos", count)
    data = {"train": "photos", "size": SIZE, "augment": [{"type": "crop", "padding": 4}, "flip"]}
    return Workload({"data": data, "model": {"layers": [*BODY, head()]}}, "photos", "photos", PHOTO, first)


def multi_label(folder, count):
    paths = write_photos(folder / "photos", count)
    write_table(folder / "list.csv", path=paths, tags=tags(count))
    job = {"data": {"train": "list.csv", **FLIPPED}, "model": {"layers": [*BODY, head()]}}
    return Workload(job | {"task": "multi_label"}, "list.csv", "list.csv", PHOTO, paths[0])


def table(folder, count):
    """A regression, on twenty rows for each of the other tasks' images."""
    values = np.random.default_rng(0).normal(size=(13, 20 * count)).round(4)
    features = {f"x{n}": column for n, column in enumerate(values[1:])}
    write_table(folder / "rows.csv", **features, price=values.sum(0).round(2))
    write_table(folder / "row.csv", **{name: column[:1] for name, column in features.items()})
    layers = [{"type": "dense", "units": 48}, "tanh", head()]
    job = {"data": {"train": "rows.csv", "label": "price"}, "model": {"layers": layers}, "loss": "mse"}
    return Workload(job, "rows.csv --label price", "rows.csv", values[1:, 0], "row.csv")


def segmentation(folder, count):
    """A quarter as many images, as each has a mask."""
    rng = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / "cells" / kind).mkdir(parents=True)
    for number in range(count // 4):
        image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((64, 48))
        image.save(folder / f"cells/images/{number}.jpg")
        image.getchannel(0).point(lambda value: value // 100).save(folder / f"cells/masks/{number}.png")
    enlarging = {"type": "conv_transpose", "channels": "classes", "kernel": 2, "stride": 2}
    layers = [*unit(12), *unit(24, stride=2), enlarging]
    job = {"data": {"train": "cells", **FLIPPED}, "model": {"layers": layers}, "task": "segmentation"}
    return Workload(job, "cells", "cells/images", PHOTO, "cells/images/0.jpg")


def detection(folder, count):
    """Each image has three boxes, in YOLO's format."""
    rng = np.random.default_rng(0)
    write_photos(folder / "scenes", count, classes=1)
    (folder / "scenes/0").rename(folder / "scenes/images")
    (folder / "scenes/labels").mkdir()
    for number in range(count):
        boxes = np.column_stack([range(3), rng.uniform(0.3, 0.7, (3, 2)), rng.uniform(0.2, 0.5, (3, 2))])
        np.savetxt(folder / f"scenes/labels/{number}.txt", boxes, "%.3g")
    layers = [
        *unit(12, stride=2),
        *unit(20, stride=2),
        {"type": "max_pool", "name": "cells"},
        {"type": "conv", "channels": "classes", "name": "logits"},
        {"type": "conv", "channels": 4, "name": "boxes", "from": "cells"},
        {"type": "detect", "from": ["logits", "boxes"], "strides": [8]},
    ]
    job = {"data": {"train": "scenes", **FLIPPED, "size": [48, 64]}, "model": {"layers": layers}}
    return Workload(job | {"task": "detection"}, "scenes", "scenes/images", PHOTO, "scenes/images/0.jpg")


def similarity(folder, count):
    left, right = np.random.default_rng(0).integers(0, 256, (2, count, 20, 28, 3), np.uint8)
    np.savez(folder / "pairs.npz", left=left, right=right, same=np.arange(count) % 2)
    np.savez(folder / "pair.npz", left=left[:1], right=right[:1])
    conv, dense = {"type": "conv", "channels": 12, "stride": 2}, {"type": "dense", "units": 10}
    layers = [
        *(conv | {"name": "stem", "from": "left"}, "relu", dense | {"name": "one"}),
        *(conv | {"share": "stem", "from": "right"}, "relu", dense | {"name": "other", "share": "one"}),
        {"type": "distance", "from": ["one", "other"]},
    ]
    data = {"train": "pairs.npz", "inputs": {"left": "left", "right": "right"}, "label": "same"}
    job = {"data": data, "model": {"layers": layers}, "loss": "contrastive"}
    return Workload(job, "", "pairs.npz", {"left": left[0], "right": right[0]}, "pair.npz")


def two_heads(folder, count):
    paths = write_photos(folder / "photos", count)
    write_table(folder / "list.csv", path=paths, kind=np.arange(count) % 7, age=np.arange(count) % 90 / 3)
    layers = [*BODY, head(name="kind"), head(name="age", **{"from": "features"})]
    outputs = {"kind": {"label": "kind"}, "age": {"label": "age", "loss": "huber"}}
    job = {"data": {"train": "list.csv", **FLIPPED}, "model": {"layers": layers}, "outputs": outputs}
    return Workload(job, "", "photos", PHOTO, paths[0])


TASKS = {
    write.__name__: write
    for write in (classification, multi_label, table, segmentation, detection, similarity, two_heads)
}


def write_workload(task, folder, count, device="cpu"):
    """Its job goes to job.yaml."""
    folder.mkdir()
    workload = TASKS[task](folder, count)
    training = {"device": device, "optimizer": "adamw", "train": {"epochs": 1, "batch_size": 96}}
    sweep = {"trials": 3, "space": {"optimizer.lr": {"low": 0.001, "high": 0.01}}}
    (folder / "job.yaml").write_text(json.dumps(workload.job | training | {"sweep": sweep}))
    return workload
