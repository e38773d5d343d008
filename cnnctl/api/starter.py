"""`init`: a first job for some data, chosen to train well as it stands."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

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
    label: str | None = None,
    scratch: bool = False,
) -> Starter:
    """Write a job for `data` to the new file `out`, or else to NAME.yaml in the working directory.

    Photos get a pretrained network, unless it must learn from `scratch`.
    """
    splits = {"train": data} if data in KNOWN_NAMES else _splits(Path(data))
    found = survey(
        splits["train"] if isinstance(splits["train"], str) else Path(splits["train"]).absolute(), label
    )
    path = Path(out) if out else _free_name(splits["train"])
    sources = [f"{split}: {_written(where, path.parent)}" for split, where in splits.items()]
    if "val" not in splits and data not in KNOWN_NAMES:
        sources.append("val: 0.1  # the share of each class that is held out; or a path")
    text = _job(found, sources + ([f"label: {_quoted(label)}"] if label else []), _recipe(found, scratch))
    if path.exists():
        raise InputError(f"{path} exists, and init overwrites nothing. Choose another --out.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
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
    like_photos = found.channels in (1, 3) and (found.from_files or min(found.size) >= 64)
    return _fine_tuning(found) if like_photos and not scratch else _from_scratch(found)


def _fine_tuning(found: Survey) -> Recipe:
    """The network halves its input five times, so even tiny images gain from being enlarged."""
    size = _scaled(found.size, min(max(math.sqrt(math.prod(found.size)), 128), 224), step=32)
    data = [f"size: {size}  # height, width; smaller trains faster", *_augment(size, flip=True)]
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
        [*resized, *_augment(size, flip=found.channels == 3)], model, "4e-3", 64, 300_000, range(5, 61)
    )


def _scaled(size: tuple[int, int], side: float, step: int) -> list[int]:
    """The same shape, with about the area of a square of this side."""
    factor = side / math.sqrt(math.prod(size))
    return [max(1, round(length * factor / step)) * step for length in size]


def _augment(size: list[int], flip: bool) -> list[str]:
    crop = [f"  - {{type: crop, padding: {min(size) // 14}}}  # small shifts"] * (min(size) >= 14)
    mirror = ["  - flip  # remove this if left and right matter, as in writing"] * flip
    return ["augment:", *crop, *mirror] if crop or mirror else []


def _job(found: Survey, sources: list[str], recipe: Recipe) -> str:
    counts = [count for count in found.counts.values() if count]
    epochs = min(max(math.ceil(recipe.samples / sum(counts)), recipe.epochs[0]), recipe.epochs[-1])
    loss = "loss: {type: cross_entropy, smoothing: 0.1}"
    if max(counts) >= IMBALANCE * min(counts):
        loss = "loss: {type: cross_entropy, weights: balanced}  # some classes are rare"
    shape = "x".join(map(str, (*found.size, found.channels)))
    lines = [
        f"# For {sum(counts):,} samples in {len(counts):,} classes, typically of {shape}.",
        "data:",
        *(f"  {line}" for line in (*sources, *recipe.data)),
        "model:",
        *(f"  {line}" for line in recipe.model),
        loss,
        f"optimizer: {{type: adamw, lr: {recipe.rate}, weight_decay: 0.05}}",
        "schedule: {type: cosine, warmup: 0.5}  # the rate rises for half an epoch, then falls to zero",
        f"train: {{epochs: {epochs}, batch_size: {recipe.batch_size}}}  # the best epoch is kept",
    ]
    return "\n".join(lines) + "\n"
