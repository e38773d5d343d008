"""`init`: a first job for some data, chosen to train well as it stands."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cnnctl.api.editors import MODELINE, write_schema
from cnnctl.data import Survey, survey
from cnnctl.data.spec import KNOWN_NAMES
from cnnctl.errors import InputError
from cnnctl.training.files import writing

SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
IMBALANCE = 3  # the ratio of the largest class to the smallest from which classes are weighted


@dataclass(frozen=True)
class Starter:
    path: Path
    text: str


@dataclass(frozen=True)
class Recipe:
    data: list[str]
    model: list[str]
    rate: str
    batch_size: int
    samples: int  # to see in all, which sets the epochs
    epochs: range


def init(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    label: str | Sequence[str] = (),
    features: Sequence[str] = (),
    task: str | None = None,
    scratch: bool = False,
) -> Starter:
    """Write a job for `data` to the new file `out`, or else to NAME.yaml in the working directory.

    Photos get a pretrained network, unless it must learn from `scratch`.
    """
    splits = {"train": data} if data in KNOWN_NAMES else _splits(Path(data))
    train, labels = splits["train"], [label] if isinstance(label, str) else label
    found = survey(train if isinstance(train, str) else Path(train).absolute(), labels, features, task)
    if found.task.type == "similarity":
        raise InputError("init writes jobs with one input. For pairs, start from: cnnctl examples siamese")
    path = Path(out) if out else _free_name(splits["train"])
    sources = [f"{split}: {_written(where, path.parent)}" for split, where in splits.items()]
    if "val" not in splits and data not in KNOWN_NAMES:
        sources.append("val: 0.1  # the share of the samples that is held out; or a path")
    for key, names in (("label", labels), ("features", found.features)):
        sources += [f"{key}: [{', '.join(map(_quoted, names))}]"] if names else []
    text = MODELINE + _job(found, sources, _recipe(found, scratch))
    if path.exists():
        raise InputError(f"{path} exists, and init overwrites nothing. Choose another --out.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    write_schema(path.parent)
    return Starter(path, text)


def _splits(data: Path) -> dict[str, str | os.PathLike[str]]:
    """`data` may hold a folder for each split, or be the training one among them."""
    for parent in (data, data.parent):
        entries = {entry.name.lower(): entry for entry in parent.glob("*/") if any(entry.glob("[!.]*/"))}
        found = {split: entries[name] for split, names in SPLITS.items() for name in names if name in entries}
        if "train" in found and data in (parent, found["train"]):
            return {**found}
    return {"train": data}


def _free_name(train: str | os.PathLike[str]) -> Path:
    place = Path(train).absolute()
    stem = (place.parent if place.name.lower() in SPLITS["train"] else place).name.partition(".")[0] or "job"
    paths = (Path(f"{stem}.yaml" if n == 1 else f"{stem}-{n}.yaml") for n in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _written(source: str | os.PathLike[str], folder: Path) -> str:
    """A job's paths are relative to its own folder."""
    if isinstance(source, str):
        return source
    path = Path(source)
    if any(part.startswith("~") for part in path.resolve().parts):  # or it could read as a home folder
        path = path.resolve()
    text = (
        path if path.is_absolute() else Path(os.path.relpath(path.resolve(), folder.resolve()))
    ).as_posix()
    return _quoted(f"./{text}" if text in (*KNOWN_NAMES, "none") or text[0].isdigit() else text)


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"[\w.-]*(/[\w.-]+)+", text)
    return text if plain else json.dumps(text, ensure_ascii=False)


def _recipe(found: Survey, scratch: bool) -> Recipe:
    if found.size == (1, 1):
        hidden = ["  - {type: dense, units: 128}", "  - relu"]
        layers = ["layers:", *hidden, *hidden, "  - {type: dense, units: classes}"]
        return Recipe([], layers, "3e-3", 64, 200_000, range(10, 101))
    if found.task.per_pixel:
        return _segmenting(found)
    like_photos = found.channels in (1, 3) and (found.from_files or min(found.size) >= 64)
    return _fine_tuning(found) if like_photos and not scratch else _from_scratch(found)


def _fine_tuning(found: Survey) -> Recipe:
    """The network halves its input five times, so even tiny images gain from being enlarged."""
    size = _scaled(found.size, min(max(math.sqrt(math.prod(found.size)), 128), 224), step=32)
    data = [f"size: {size}  # height, width; smaller trains faster", *_moves(found, size, flip=True)]
    model = ["zoo: resnet18", "weights: hf:timm/resnet18.a1_in1k  # learned on ImageNet; 47 MB, fetched once"]
    model.append("lr_mult: {fc: 5}  # the new head learns faster than the rest; 0 would freeze a layer")
    return Recipe(data, model, "1.5e-3", 32, 14_000, range(5, 31))


def _from_scratch(found: Survey) -> Recipe:
    size = _scaled(found.size, min(math.sqrt(math.prod(found.size)), 64), step=1)
    stages = [min(32 << stage, 256) for stage in range(max(1, (min(size) // 3).bit_length() - 1))]
    units = [f"  - {{type: unit, channels: {channels}, repeat: 2}}" for channels in stages]
    model = [
        "blocks:",
        "  unit: {args: {channels: null}, layers: [{type: conv, channels: $channels}, batch_norm, relu]}",
        "layers:",
        *"\n  - max_pool\n".join(units).splitlines(),
        "  - global_avg_pool",
        "  - {type: dense, units: classes}",
    ]
    resized = [f"size: {size}  # height, width"] * (found.from_files or tuple(size) != found.size)
    # Grey images are often digits or letters, which a mirror changes.
    return Recipe(
        [*resized, *_moves(found, size, flip=found.channels == 3)], model, "4e-3", 64, 300_000, range(5, 61)
    )


def _segmenting(found: Survey) -> Recipe:
    """A small U-Net. Large images are cut into patches, as shrinking them would lose thin objects."""
    size = [min(max(round(side / 8), 1) * 8, 128) for side in found.size]
    data = [f"size: {size}  # height, width"]
    data += ["resize: patch  # pieces at full resolution; stretch shows whole images"] * (
        max(found.size) > 160
    )
    unit = "[{type: conv, channels: $channels}, batch_norm, {type: relu, name: $name}]"
    model = ["blocks:", f"  unit: {{args: {{name: null, channels: null}}, layers: {unit}}}", "layers:"]

    def twice(name: str, channels: int) -> str:
        return f"  - {{type: unit, name: {name}.$i, channels: {channels}, repeat: 2}}"

    for level in (1, 2, 3):
        model += [twice(f"down{level}", 8 << level), "  - max_pool"]
    model.append(twice("bottom", 128))
    for level in (3, 2, 1):
        model.append(
            f"  - {{type: conv_transpose, name: wide{level}, channels: {8 << level}, kernel: 2, stride: 2}}"
        )
        model += [
            f"  - {{type: concat, from: [down{level}.1, wide{level}]}}",
            twice(f"up{level}", 8 << level),
        ]
    model.append("  - {type: conv, channels: classes, kernel: 1}")
    return Recipe([*data, *_augment(size, flip=True)], model, "3e-3", 8, 5_000, range(10, 101))


def _scaled(size: tuple[int, int], side: float, step: int) -> list[int]:
    """The same shape, with about the area of a square of this side."""
    factor = side / math.sqrt(math.prod(size))
    return [max(1, round(length * factor / step)) * step for length in size]


def _moves(found: Survey, size: list[int], flip: bool) -> list[str]:
    """A number to predict may be a place or an angle, which moving the image would change."""
    return [] if found.task.type == "regression" else _augment(size, flip)


def _augment(size: list[int], flip: bool) -> list[str]:
    crop = [f"  - {{type: crop, padding: {min(size) // 14}}}  # small shifts"] * (min(size) >= 14)
    mirror = ["  - flip  # remove this if left and right matter, as in writing"] * flip
    return ["augment:", *crop, *mirror] if crop or mirror else []


def _loss(found: Survey) -> str:
    counts, usual = [count for count in found.counts.values() if count], found.task.default_loss
    if counts and max(counts) >= IMBALANCE * min(counts):
        return f"{{type: {usual}, weights: balanced}}  # some classes are rare"
    better = {
        "classification": "{type: cross_entropy, smoothing: 0.1}",
        "segmentation": "{type: dice, cross_entropy: 1}",
    }
    return better.get(found.task.type, usual)


def _job(found: Survey, sources: list[str], recipe: Recipe) -> str:
    epochs = min(max(math.ceil(recipe.samples / found.samples), recipe.epochs[0]), recipe.epochs[-1])
    shape = "x".join(map(str, (*found.size, found.channels)))
    lines = [
        f"# For {found.samples:,} samples, typically of {shape}, and {len(found.task.names):,} outputs.",
        "data:",
        *(f"  {line}" for line in (*sources, *recipe.data)),
        "model:",
        *(f"  {line}" for line in recipe.model),
        f"task: {found.task.type}",
        f"loss: {_loss(found)}",
        f"optimizer: {{type: adamw, lr: {recipe.rate}, weight_decay: 0.05}}",
        "schedule: {type: cosine, warmup: 0.5}  # the rate rises for half an epoch, then falls to zero",
        f"train: {{epochs: {epochs}, batch_size: {recipe.batch_size}}}  # the best epoch is kept",
    ]
    return "\n".join(lines) + "\n"
