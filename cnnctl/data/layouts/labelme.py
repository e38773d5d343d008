"""LabelMe's JSON files, one for each image. Their shapes become masks or boxes, and their flags classes."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from cnnctl.data.layouts.base import Confidence, DataLayout, Targets
from cnnctl.data.layouts.finder import get_finder
from cnnctl.data.layouts.json_files import explain_structure, mentions_key, read_json, read_name
from cnnctl.data.layouts.sidecars import describe_left_out, describe_orphans, find_sidecars, find_splits
from cnnctl.data.layouts.tree import Tree, take_evenly
from cnnctl.data.samples import Array
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.base import make_source
from cnnctl.data.sources.boxes import make_box, make_box_source, parse_size
from cnnctl.data.sources.drawn_masks import DrawnMasks, check_canvas, number_classes, read_image_size
from cnnctl.data.sources.paths import names_an_image
from cnnctl.errors import InputError
from cnnctl.tasks.boxes import GivenBoxes, enclose_points
from cnnctl.tasks.labels import NameLists

if TYPE_CHECKING:
    from PIL.ImageDraw import ImageDraw

SAMPLED_FILES = 50
LINE_WIDTH, POINT_RADIUS = 10, 5  # in pixels, as LabelMe's own export draws them
FARTHEST = 2**20  # A coordinate beyond this is a mistake.


class Document(NamedTuple):
    path: Path
    image: str  # as the file names it
    size: tuple[Any, Any]
    shapes: list[dict[str, Any]]
    labels: list[str]  # of the shapes
    flags: list[str]  # that are set


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelMe(DataLayout):
    name: ClassVar = "labelme"
    paths: Sequence[str]

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        paths = find_sidecars(tree, ".json")
        sample = [Path(path) for path in take_evenly(paths, SAMPLED_FILES)]
        documents = [_read_document(path) for path in sample if mentions_key(path, "shapes")]
        if not documents:
            return None
        kinds = {str(shape.get("shape_type") or "polygon") for each in documents for shape in each.shapes}
        task = columns.hints.task
        targets: Targets = "masks" if kinds or task == "segmentation" else "labels"
        if task == "detection" or (kinds == {"rectangle"} and task != "segmentation"):
            targets = "boxes"
        what = {"masks": "shapes", "boxes": "boxes", "labels": "flags"}[targets]
        reason = f"its images have LabelMe {what}, such as {tree.describe(documents[0].path)}"
        confidence = Confidence.fair if targets == "boxes" else Confidence.good
        return cls(tree=tree, reason=reason, targets=targets, confidence=confidence, paths=paths)

    def read(self, columns: Columns) -> Source:
        documents = [_read_document(Path(path)) for path in self.paths]
        images = [self._find_image(document) for document in documents]
        origin, notes = str(self.tree.path), describe_left_out(self.tree, set(images), "LabelMe")
        notes += describe_orphans(
            self.tree, ".json", {*self.paths}, lambda path: mentions_key(path, "shapes")
        )
        if self.targets == "boxes":
            source = make_box_source(origin, _collect_boxes(images, documents), notes=notes)
        elif self.targets == "labels":
            flags = NameLists(origin, [document.flags for document in documents], self.paths)
            source = make_source(origin, images, flags, notes)
        else:
            legend, values = number_classes(
                sorted(name for each in documents for name in each.labels), origin
            )
            masks = DrawnMasks(
                origin, images, legend, self.paths, lambda row: _draw(documents[row], images[row], values)
            )
            source = make_source(origin, images, masks, notes)
        return replace(source, given_splits=find_splits(self.tree, (each.path for each in documents)))

    def _find_image(self, document: Document) -> str:
        """The file's own name comes first, as the name inside goes stale when people rename both files."""
        finder = get_finder(self.tree)
        is_fresh = (
            names_an_image(document.image)
            and Path(document.image.replace("\\", "/")).stem == document.path.stem
        )
        image = finder.find(document.image if is_fresh else document.path.stem, document.path)
        if image is None:
            raise InputError(f"{document.path}: cannot find its image. Put that beside it.")
        return image


def _read_document(path: Path) -> Document:
    content = read_json(path)
    with explain_structure(path, "LabelMe"):
        shapes, size = content["shapes"], (content.get("imageHeight"), content.get("imageWidth"))
        labels = [read_name(shape["label"]) for shape in shapes]
        flags = [name for name, is_set in (content.get("flags") or {}).items() if is_set]
        return Document(path, str(content.get("imagePath")), size, shapes, labels, flags)


def _collect_boxes(images: Sequence[str], documents: Sequence[Document]) -> dict[str, GivenBoxes]:
    boxes: dict[str, GivenBoxes] = {}
    for image, document in zip(images, documents):
        if image in boxes:
            raise InputError(f"{boxes[image].origin} and {document.path} label the same image. Remove one.")
        with explain_structure(document.path, "LabelMe"):
            boxes[image] = _read_boxes(document)
    return boxes


def _read_boxes(document: Document) -> GivenBoxes:
    """Each shape gets the box around it. Shapes with the same label and group id are parts of one object."""
    objects: dict[tuple[str, object], list[Array]] = {}
    for index, (shape, label) in enumerate(zip(document.shapes, document.labels)):
        points = np.array(shape["points"], np.float64).reshape(-1, 2)
        if shape.get("shape_type") == "circle":  # The points are its centre and a point on it.
            points = points[0] + np.array([[-1], [1]]) * math.dist(*points)
        is_part = shape.get("group_id") is not None and shape.get("shape_type") != "rectangle"
        objects.setdefault((label, str(shape["group_id"]) if is_part else index), []).append(points)
    boxes = [make_box(label, enclose_points(np.concatenate(parts))) for (label, _), parts in objects.items()]
    return GivenBoxes(str(document.path), boxes, parse_size(*document.size))


def _draw(document: Document, image: str, values: Mapping[str, int]) -> Array:
    """Later shapes are drawn over earlier ones, as in LabelMe."""
    from PIL import Image, ImageDraw

    height, width = check_canvas(*document.size) if all(document.size) else read_image_size(image)
    canvas = Image.new("L", (width, height))
    for shape, label in zip(document.shapes, document.labels):
        _draw_shape(ImageDraw.Draw(canvas), shape, values[label])
    return np.asarray(canvas)


def _draw_shape(pen: ImageDraw, shape: dict[str, Any], value: int) -> None:
    from PIL import Image

    kind, points = shape.get("shape_type") or "polygon", [(x, y) for x, y in shape["points"]]
    if not points or not all(abs(number) < FARTHEST for point in points for number in point):
        raise ValueError(f"a {kind} has no points, or one far outside the image")
    xs, ys = zip(*points)
    if kind in ("polygon", "oriented_rectangle"):
        pen.polygon(points, value, value)
    elif kind == "rectangle":
        pen.rectangle((min(xs), min(ys), max(xs), max(ys)), value)
    elif kind in ("line", "linestrip"):
        pen.line(points, value, LINE_WIDTH, joint="curve")
    elif kind == "circle":
        pen.circle(points[0], math.dist(*points), value)
    elif kind in ("point", "points"):
        for point in points:
            pen.circle(point, POINT_RADIUS, value)
    elif kind == "mask":  # This is a small PNG file, which goes in the box that the points span.
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        pen.bitmap((int(min(xs)), int(min(ys))), Image.fromarray(np.asarray(patch.convert("L")) > 0), value)
    else:
        raise ValueError(f"the shape type {kind!r} is unknown")
