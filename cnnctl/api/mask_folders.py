"""Writes the masks of `predict`, and keeps it from reading or overwriting the user's ground truth."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnnctl.api.picture_folders import PictureFolder
from cnnctl.api.predictions import Answers, predicts_masks
from cnnctl.data import DataSpec, Signature
from cnnctl.data.layouts import read_source
from cnnctl.data.layouts.mask_files import IMAGES, MASK_FOLDERS, MASK_SUFFIX
from cnnctl.data.layouts.tree import PREDICTED_MASKS
from cnnctl.data.sources import TABLE_SUFFIXES, Columns
from cnnctl.data.sources.folders import list_images
from cnnctl.data.sources.paths import names_an_image
from cnnctl.data.sources.predicted_masks import get_palette, is_predicted
from cnnctl.errors import InputError
from cnnctl.report.pictures import encode_indexed_png
from cnnctl.tasks.base import Answer
from cnnctl.tasks.segmentation import Segmentation, Segments
from cnnctl.training.storage.folder import choose_empty_folder

DEFAULT_PARENTS = (Path("masks"), Path(PREDICTED_MASKS))
# This matches a folder for images or for masks, anywhere in a path.
SUBFOLDER = re.compile(rf"(?<![^/\\])({'|'.join((IMAGES, *MASK_FOLDERS))})(?=[/\\])", re.IGNORECASE)


def find_masks(paths: Sequence[str], signature: Signature, columns: Columns, data: DataSpec) -> set[str]:
    """Return the masks among the files that were found in folders."""
    masks = _find_mask_folder_files(paths)
    if paths and predicts_masks(signature):
        stems = set(map(_remove_extension, paths))
        listed = _read_listed_masks(data, signature, columns)
        for path in paths:
            if os.path.realpath(path) in listed or _is_beside_its_image(path, stems) or is_predicted(path):
                masks.add(path)
    return masks


def choose_mask_folder(out: Path | None, name: str) -> Path:
    """Return an empty folder that is no part of a data set: `out`, or else a new one such as masks/`name`."""
    folder = out or DEFAULT_PARENTS[0] / name
    if not out and (_holds_ground_truth(folder.parent) or _find_data_set(folder)):
        folder = DEFAULT_PARENTS[1] / name
    if data_set := _find_data_set(folder):
        raise InputError(
            f"masks in {folder} would mix with the images or the ground truth in {data_set}. "
            "Give --masks a folder outside them."
        )
    return choose_empty_folder(out, folder, "--masks")


def write_masks(predictions: Iterable[Answer], folder: Path) -> Iterator[Answer]:
    """Move each mask out of memory, into a PNG file of class indices."""
    from cnnctl.api.explanations import Explanation

    pictures = PictureFolder(folder)
    for each in predictions:
        if isinstance(each, Explanation):
            yield replace(each, answer=_write_mask(each.answer, pictures))
        else:
            yield _write_mask(each, pictures)


def _write_mask(answer: Answer, folder: PictureFolder, suffix: str = "") -> Answer:
    if isinstance(answer, Answers):
        outputs = {name: _write_mask(own, folder, f"-{name}") for name, own in answer.outputs.items()}
        return replace(answer, outputs=outputs)
    if not isinstance(answer, Segments):
        return answer
    path = folder.write(answer.path, encode_indexed_png(answer.mask, get_palette()), suffix)
    return replace(answer, mask=np.empty((0, 0), np.uint8), file=str(path))


def _find_mask_folder_files(paths: Sequence[str]) -> set[str]:
    """A folder such as `masks` holds masks if one of its files pairs with a file in `images` beside it."""
    images: set[tuple[str, str]] = set()
    candidates: dict[tuple[str, str], dict[str, str]] = {}  # by parent and folder: each file's stem
    for path in paths:
        for match in SUBFOLDER.finditer(path):
            parent, stem = path[: match.start()], _remove_extension(path[match.end() :])
            if match[0].lower() == IMAGES:
                images.add((parent, stem))
            else:
                candidates.setdefault((parent, match[0]), {})[path] = stem
    masks: set[str] = set()
    for (parent, _), stems in candidates.items():
        names = itertools.chain(stems.values(), (MASK_SUFFIX.sub("", stem) for stem in stems.values()))
        if any((parent, name) in images for name in names):
            masks.update(stems)
    return masks


def _read_listed_masks(data: DataSpec, signature: Signature, columns: Columns) -> set[str]:
    """A CSV list may give its masks any name and place. Return the real paths of those in the run's lists."""
    outputs = [name for name, task in signature.outputs.items() if isinstance(task, Segmentation)]
    paths: list[str] = []
    for source in (data.train, data.val, data.test):
        if isinstance(source, Path) and source.suffix.lower() in TABLE_SUFFIXES:
            with contextlib.suppress(InputError):  # Predicting must work without the run's data.
                annotations = read_source(source, columns).annotations
                paths += [path for name in outputs for path in annotations[name].read_masks().names]
    return {os.path.realpath(path) for path in paths}


def _is_beside_its_image(path: str, stems: set[str]) -> bool:
    """Whether this is a file such as a_mask.png, in the same folder as a.jpg."""
    image, has_suffix = MASK_SUFFIX.subn("", _remove_extension(path))
    return bool(has_suffix) and image in stems


def _remove_extension(path: str) -> str:
    return unicodedata.normalize("NFC", os.path.splitext(path)[0])  # noqa: PTH122 - Path is slow


def _holds_ground_truth(folder: Path) -> bool:
    """`predict` writes into subfolders, so a mask in the folder itself is the user's, whoever drew it."""
    if not folder.is_dir():
        return False
    images = filter(names_an_image, list_images(str(folder)))
    return any(Path(path).parent == folder or not is_predicted(path) for path in images)


def _find_data_set(folder: Path) -> Path | None:
    """Return the folder with images and ground truth, if new files in `folder` would change that data set."""
    folder = folder.resolve()
    for part in (folder, *folder.parents):
        if part.name.lower() in (IMAGES, *MASK_FOLDERS) and part.parent.is_dir():
            siblings = {path.name.lower(): path for path in part.parent.iterdir()}
            mask_folders = [siblings[name] for name in MASK_FOLDERS if name in siblings]
            if IMAGES in siblings and any(map(_holds_ground_truth, mask_folders)):
                return part.parent
    return None
