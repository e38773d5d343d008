"""COCO's JSON files, with boxes, or with polygons and run lengths that are drawn into masks of classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from cnnctl.data.layouts.base import Confidence, DataLayout, assign_splits, refuse_rival_files
from cnnctl.data.layouts.finder import get_finder
from cnnctl.data.layouts.json_files import explain_structure, mentions_key, read_json, read_name
from cnnctl.data.layouts.sidecars import describe_left_out
from cnnctl.data.layouts.tree import Tree
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.base import make_source
from cnnctl.data.sources.boxes import make_box, make_box_source, parse_size
from cnnctl.data.sources.coco_masks import CocoImage, draw_objects
from cnnctl.data.sources.drawn_masks import DrawnMasks, number_classes
from cnnctl.data.sources.own_splits import keep_if_complete
from cnnctl.errors import InputError
from cnnctl.tasks.boxes import GivenBox, GivenBoxes, Role, enclose_points

OPENED_FILES = 40  # With more JSON files than this, only those with COCO's usual names are opened.
USUAL_NAMES = ("instances", "coco", "annotations")
REQUIRED_KEYS = ("images", "annotations", "categories")


@dataclass(frozen=True, eq=False, kw_only=True)
class Coco(DataLayout):
    name: ClassVar = "coco"
    documents: Mapping[Path, dict[str, Any]]

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        paths = tree.list_paths(".json")
        if len(paths) > OPENED_FILES:
            paths = [path for path in paths if any(word in path.name.lower() for word in USUAL_NAMES)]
        # The official set has captions and keypoints beside its instances.
        paths = [path for path in paths if path.name.startswith("instances")] or paths
        documents = {}
        for path in paths[:OPENED_FILES]:
            if mentions_key(path, *REQUIRED_KEYS) and _is_coco(own := read_json(path)):
                documents[path] = own
        if not documents:
            return None
        path = min(documents, key=lambda path: get_finder(tree).find_split(path) != "train")
        with explain_structure(path, "COCO"):
            outlined = [bool(each.get("segmentation")) for each in documents[path]["annotations"]]
        # A set of boxes often has a few polygons too.
        task = columns.hints.task
        has_outlines = any(outlined) if task == "segmentation" else 2 * sum(outlined) >= len(outlined)
        has_outlines = has_outlines and task != "detection"
        return cls(
            tree=tree,
            reason=f"{tree.describe(path)} has COCO {'polygons or run lengths' if has_outlines else 'boxes'}",
            targets="masks" if has_outlines else "boxes",
            confidence=Confidence.good if has_outlines else Confidence.fair,
            documents=documents,
        )

    def read(self, columns: Columns) -> Source:
        files = assign_splits(self.tree, list(self.documents))
        refuse_rival_files(self.tree, files)
        pictures, categories = dict[str, CocoImage](), list[str]()
        owners, boxes = dict[str, Path](), dict[str, GivenBoxes]()
        for file, split in files.items():
            with explain_structure(file, "COCO"):
                own, names = self._read_document(file)
                if self.targets == "boxes":
                    boxes |= {picture.path: _read_boxes(picture, file) for picture in own}
            categories += names
            for picture in own:
                # Training comes first, so an image that is in two splits is held out.
                earlier = owners.get(picture.path)
                if earlier and files[earlier] == split and pictures[picture.path] != picture:
                    raise InputError(
                        f"{earlier} and {file} give {picture.path} different objects. Merge the files, or "
                        "name the one to use in place of the folder."
                    )
                pictures[picture.path], owners[picture.path] = picture, file
        used = {name for picture in pictures.values() for name, _ in picture.objects}
        origin, classes = str(self.tree.path), [name for name in categories if name in used]
        notes = describe_left_out(self.tree, pictures, "entry in a COCO")
        if self.targets == "boxes":
            source = make_box_source(origin, boxes, classes, notes)
        else:
            legend, values = number_classes(classes, origin)
            paths = list(pictures)
            masks = DrawnMasks(
                origin,
                paths,
                legend,
                [*map(str, files)],
                lambda row: draw_objects(pictures[paths[row]], values),
            )
            source = make_source(origin, paths, masks, notes)
        return replace(source, given_splits=keep_if_complete([files[file] for file in owners.values()]))

    def _read_document(self, path: Path) -> tuple[list[CocoImage], list[str]]:
        """Return a file's images with their objects, and the names of its classes."""
        document, finder = self.documents[path], get_finder(self.tree)
        names = {category["id"]: read_name(category["name"]) for category in document["categories"]}
        pictures = {}
        for image in document["images"]:
            if (found := finder.find(image["file_name"], path)) is None:
                raise InputError(
                    f"{path}: cannot find the image {image['file_name']!r}. Add it, or remove its entry."
                )
            pictures[image["id"]] = CocoImage(found, (image.get("height"), image.get("width")), [])
        if len(pictures) < len(document["images"]):
            raise InputError(f"{path}: two images have the same id. Export the file again.")
        ((commonest, count),) = Counter(picture.path for picture in pictures.values()).most_common(1)
        if count > 1:
            raise InputError(f"{path}: lists the image {commonest} twice. Export the file again.")
        for annotation in document["annotations"]:
            for key, known in (("image_id", pictures), ("category_id", names)):
                if annotation[key] not in known:
                    raise InputError(
                        f"{path}: an annotation has the {key} {annotation[key]!r}, which is not listed."
                    )
            pictures[annotation["image_id"]].objects.append((names[annotation["category_id"]], annotation))
        return list(pictures.values()), list(names.values())


def _read_boxes(picture: CocoImage, file: Path) -> GivenBoxes:
    boxes = [_read_box(name, annotation) for name, annotation in picture.objects]
    return GivenBoxes(f"{file}, {Path(picture.path).name}", boxes, parse_size(*picture.size))


def _read_box(name: str, annotation: dict[str, Any]) -> GivenBox:
    """COCO gives a box's left, top, width and height. Without a box, an object's polygons give one."""
    role = Role.crowd if int(annotation.get("iscrowd") or 0) else Role.ordinary
    if not annotation.get("bbox") and isinstance(polygons := annotation.get("segmentation") or None, list):
        return make_box(name, enclose_points(np.concatenate(polygons).reshape(-1, 2)), role)
    left, top, width, height = map(float, annotation["bbox"])
    return make_box(name, (left, top, left + width, top + height), role)


def _is_coco(document: object) -> bool:
    return isinstance(document, dict) and all(
        document.get(key) and isinstance(document[key], list) for key in REQUIRED_KEYS
    )
