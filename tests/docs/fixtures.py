"""The files that the manual takes its reader to have, as small as they can be."""

import json
import shutil

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from tests.synthetic import random_data, synthetic_trainer, write_boxes
from cnnctl.job.families import find_timm_member
from tests.docs.pages import ROOT

JOB = """\
data: {train: photos, size: 16}
model:
  layers: [{type: conv, name: stem, channels: 12}, batch_norm, relu, max_pool, {type: dense, units: classes}]
train: {epochs: 2, batch_size: 8}
"""
CLASSES = {"photos": ("daisy", "rose"), "parts": ("defect", "good")}


def write_data(folder):
    rng = np.random.default_rng(0)

    def pictures(subfolder, count, suffix="jpg"):
        (folder / subfolder).mkdir(parents=True)
        paths = [f"{subfolder}/{number}.{suffix}" for number in range(count)]
        for path in paths:
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / path)
        return paths

    def table(name, *rows):
        (folder / name).write_text("".join(f"{row}\n" for row in rows), "utf-8")

    for name, classes in CLASSES.items():
        for each in classes:
            pictures(f"{name}/{each}", 10)
    shutil.copytree(folder / "parts", folder / "new-parts")
    shutil.copy(folder / pictures("new-photos", 2)[0], folder / "one.jpg")
    pictures("new-cells", 2, "png")
    for image, mask in zip(pictures("cells/images", 10, "png"), pictures("cells/masks", 10, "png")):
        Image.open(folder / image).getchannel(0).point(lambda value: 255 * (value > 128)).save(folder / mask)
    write_boxes(folder / "birds", 10)
    tags = ["beach;sunset", "forest", "", "sunset"] * 5
    table("scenes.csv", "path,tags", *map(",".join, zip(pictures("scenes", 20), tags)))
    table("faces.csv", "path,age", *(f"{path},{rng.uniform(5, 90):.1f}" for path in pictures("faces", 20)))
    houses = [",".join(map(str, rng.integers([40, 1, 1900], [200, 7, 2020]))) for _ in range(50)]
    houses = [f"{row},{('harbour', 'old town')[n % 2]},2024-03-{n % 28 + 1:02}" for n, row in enumerate(houses)]
    priced = (f"{n},{row},{rng.integers(100, 900) * 1000}" for n, row in enumerate(houses, 1))
    table("houses.csv", "id,area,rooms,year,district,sold,price", *priced)
    table("new-houses.csv", "area,rooms,year,district,sold", *houses[:3])
    (folder / "job.yaml").write_text(JOB, "utf-8")
    shutil.copytree(ROOT / "jobs", folder / "jobs", ignore=shutil.ignore_patterns(".*"))


def write_hub_cache(folder):
    """Write random weights where the hub's client would have left those that the manual uses."""
    for name in ("resnet18.a1_in1k", "mobilenetv3_large_100.ra_in1k", "convnext_tiny.fb_in22k_ft_in1k"):
        model, revision = folder / f"models--timm--{name}", "0" * 40
        snapshot = model / "snapshots" / revision
        snapshot.mkdir(parents=True)
        (model / "refs").mkdir()
        (model / "refs/main").write_text(revision)
        data = random_data((32, 32, 3), 1000, 2)
        trainer = synthetic_trainer(data, model=find_timm_member(name.partition(".")[0]), device="reference")
        save_file(trainer.weights(), snapshot / "model.safetensors")
        rule = {"input_size": [3, 224, 224], "mean": [0.5] * 3, "std": [0.25] * 3}
        (snapshot / "config.json").write_text(json.dumps({"pretrained_cfg": rule}))
