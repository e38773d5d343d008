"""An XML file of boxes for each image, as Pascal VOC and LabelImg have them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self
from xml.etree import ElementTree

from cnnctl.data.layouts.base import Confidence, DataLayout
from cnnctl.data.layouts.json_files import explain_structure
from cnnctl.data.layouts.sidecars import (
    SAMPLED_FILES,
    describe_left_out,
    describe_orphans,
    find_sidecars,
    find_splits,
    pair_with_images,
    wants_backgrounds,
)
from cnnctl.data.layouts.split_lists import find_split_lists
from cnnctl.data.layouts.tree import Tree, take_evenly
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.boxes import make_box, make_box_source, parse_size
from cnnctl.errors import InputError
from cnnctl.tasks.boxes import GivenBox, GivenBoxes, Role
from cnnctl.units import format_bytes

SAMPLED_BYTES = 2**16
MAX_XML_BYTES = 2**26


@dataclass(frozen=True, eq=False, kw_only=True)
class VocBoxes(DataLayout):
    name: ClassVar = "voc_boxes"
    paths: Sequence[Path]

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        paths = [Path(path) for path in find_sidecars(tree, ".xml")]
        # Most images may be backgrounds, so a job that wants boxes looks at every file.
        for path in paths if columns.hints.task == "detection" else take_evenly(paths, SAMPLED_FILES):
            if _has_boxes(path) or (path is paths[-1] and wants_backgrounds(columns.hints)):
                reason = f"its images have Pascal VOC boxes, such as {tree.describe(path)}"
                return cls(tree=tree, reason=reason, targets="boxes", confidence=Confidence.fair, paths=paths)
        return None

    @property
    def has_split(self) -> bool:
        return bool(find_splits(self.tree, self.paths) or find_split_lists(self.tree, self.targets))

    def read(self, columns: Columns) -> Source:
        files = pair_with_images(self.tree, self.paths)
        images = {image: _read_file(path) for image, path in files.items()}
        notes = describe_left_out(self.tree, files, "XML")
        notes += describe_orphans(self.tree, ".xml", {*map(str, self.paths)}, _has_boxes)
        source = make_box_source(self.tree.path, images, notes=notes)
        return replace(source, given_splits=find_splits(self.tree, files.values()))


def _has_boxes(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(SAMPLED_BYTES)
    return b"<bndbox>" in start.replace(b"\0", b"")  # UTF-16 has zeros between letters.


def _read_file(path: Path) -> GivenBoxes:
    if path.stat().st_size > MAX_XML_BYTES:
        raise InputError(f"{path}: over the limit of {format_bytes(MAX_XML_BYTES)} for an XML file.")
    try:
        root = ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML in UTF-8 ({error}). Export it again.") from None
    with explain_structure(path, "Pascal VOC"):
        boxes = [_read_object(element) for element in root.iter("object")]
    return GivenBoxes(str(path), boxes, parse_size(root.findtext("size/height"), root.findtext("size/width")))


def _read_object(element: ElementTree.Element) -> GivenBox:
    """VOC numbers pixels from 1, and a box includes its last row and column."""

    def read_text(tag: str) -> str:
        if (text := element.findtext(tag)) is None:
            raise KeyError(tag)
        return text

    x0, y0, x1, y1 = (float(read_text(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return make_box(
        read_text("name"), (x0 - 1, y0 - 1, x1, y1), Role.difficult if is_difficult else Role.ordinary
    )
