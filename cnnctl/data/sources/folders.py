"""Lists the files below a folder in a fixed order, and tells possible images from other files."""

from __future__ import annotations

import os
from collections.abc import Iterator

# Operating systems and tools leave these behind. Names that start with a dot are ignored too.
LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}
# Training from inside the data's folder leaves a run there, which has these two files.
RUN_FILES = {"job.yaml", "algorithms.json"}
RUN_ENDINGS = (".yaml", ".json", ".jsonl", ".csv", ".html", ".safetensors", ".onnx", ".npz", "tensorboard")
# Any other file may be an image, because the decoder goes by content and not by extension.
NON_IMAGE_SUFFIXES = (
    ".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".names",
    ".md", ".rst", ".pdf", ".html", ".docx", ".xls", ".xlsx", ".parquet", ".mat", ".log", ".cache", ".db",
    ".py", ".ipynb", ".sh", ".m", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar", ".npz",
    ".safetensors", ".onnx", ".pt", ".pth", ".xmp", ".aae", ".tfw", ".url", ":zone.identifier",
    ".labels", ".data",
)  # fmt: skip
NON_IMAGE_NAMES = {"readme", "license", "licence", "copying", "notice", "citation", "dicomdir", "makefile"}


def may_be_image(name: str) -> bool:
    """Return False for a label file, a README, or another file whose name shows that it is no image."""
    lower = name.lower()
    return not lower.endswith(NON_IMAGE_SUFFIXES) and lower not in NON_IMAGE_NAMES


def list_folder(folder: str) -> tuple[list[str], list[str]]:
    """Return the sorted names of a folder's files, and those of its subfolders."""
    files, subfolders = list[str](), list[str]()
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name[0] != "." and entry.name.lower() not in LITTER:
                (subfolders if entry.is_dir() else files).append(entry.name)
    return sorted(files), sorted(subfolders)


def walk(top: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder and its files' names, depth first. A link is followed, but to each folder once.

    This is the order of the samples, so a run resumes only as long as it stays the same.
    """
    pending, seen = [top], set()
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        files, subfolders = list_folder(folder)
        if RUN_FILES.issubset(files):
            files = [name for name in files if not name.endswith(RUN_ENDINGS)]
            subfolders = [name for name in subfolders if not name.endswith(RUN_ENDINGS)]
        yield folder, files
        pending += [os.path.join(folder, name) for name in reversed(subfolders)]  # noqa: PTH118 - Path is slow


def list_images(top: str) -> list[str]:
    """Return the paths of all files that may be images, at any depth."""
    paths = []
    for folder, names in walk(top):
        prefix = os.path.join(folder, "")  # noqa: PTH118 - Path is slow
        paths += [prefix + name for name in names if may_be_image(name)]
    return paths
