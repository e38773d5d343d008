"""Reads the files in which data sets name the classes of their masks, such as classes.txt."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from cnnctl.data.layouts.tree import Tree
from cnnctl.data.layouts.words import mentions
from cnnctl.tasks.boxes import IGNORED_LABEL
from cnnctl.tasks.mask_mapping import Legend
from cnnctl.tasks.mask_values import Value

LEGEND_WORDS = {"class", "classes", "classnames", "label", "labels", "labelmap", "codes", "names", "colors"}
CONFIG_WORDS = {"data", "dataset", "config", "classes", "labels"}
LARGEST_FILE, OPENED_FILES = 2**16, 20
_NAME, _GAP = r"(?P<name>[^\W\d][^,;:\t]*?)", r"[\s,;:]+"
_COLOUR, _INDEX = rf"(?P<r>\d+){_GAP}(?P<g>\d+){_GAP}(?P<b>\d+)", r"(?P<index>\d+)"
# Examples, in order: `road,128,64,128` or CVAT's `road:128,64,128::`; `128 64 128 road`; `1, road`; `road,1`.
LINE_FORMATS = [
    re.compile(pattern)
    for pattern in (
        f"{_NAME}{_GAP}{_COLOUR}:*",
        f"{_COLOUR}{_GAP}{_NAME}",
        f"{_INDEX}{_GAP}{_NAME}",
        rf"{_NAME}\s*[,;:\t]\s*{_INDEX}",
    )
]


def find_legends(tree: Tree) -> list[Legend]:
    """Return what each likely file says. The caller checks which of them fits the masks."""
    files = [
        (folder, name)
        for folder, name in tree.find_files(".txt", ".csv", ".names")
        if mentions(name, LEGEND_WORDS)
    ]
    legends = []
    for folder, name in files[:OPENED_FILES]:
        path = Path(folder.prefix + name)
        if path.is_file() and path.stat().st_size <= LARGEST_FILE:
            lines = map(str.strip, path.read_text("utf-8-sig", "replace").replace('"', "").splitlines())
            if legend := _parse_legend([line for line in lines if line and line[0] != "#"]):
                legends.append(legend)
    configs = [path for path in tree.list_paths(".yaml", ".yml") if mentions(path.stem, CONFIG_WORDS)]
    return legends + list(filter(None, map(_read_config, configs[:OPENED_FILES])))


def parse_config(path: Path) -> tuple[dict[str, Any], dict[int, str]]:
    """Return the settings of a file such as YOLO's data.yaml, and its `names` or `classes` by number."""
    import yaml

    if not path.is_file() or path.stat().st_size > LARGEST_FILE:
        return {}, {}
    # This loader keeps everything as text, so a class may be called `no` or `007`.
    with suppress(yaml.YAMLError, RecursionError, AttributeError, TypeError, ValueError):
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
        names = config.get("names") or config.get("classes")
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return config, {int(index): name.strip() for index, name in pairs}
    return {}, {}


def _read_config(path: Path) -> Legend:
    _, names = parse_config(path)
    legend: Legend = {name: index for index, name in names.items()}
    return legend if len(legend) == len(names) else {}


def _parse_legend(lines: list[str]) -> Legend:
    for line_format in LINE_FORMATS:
        matches = [line_format.fullmatch(line) for line in lines]
        if len(matches) > 1 and all(matches[1:]):  # The first line may be a header.
            legend = {match["name"]: _read_value(match) for match in matches if match}
            return legend if len(set(legend.values())) == sum(map(bool, matches)) else {}
    names = [line for line in lines if line != IGNORED_LABEL]  # LabelMe gives that class the value -1.
    if all(re.fullmatch(_NAME, name) for name in names) and len(set(names)) == len(names):
        return {name.strip("_") or name: index for index, name in enumerate(names)}
    return {}


def _read_value(match: re.Match[str]) -> Value:
    if "index" in match.groupdict():
        return min(int(match["index"]), 2**16)
    return "#" + bytes(min(int(match[channel]), 255) for channel in "rgb").hex()
