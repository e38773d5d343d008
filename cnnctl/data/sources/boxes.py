"""The annotation that all layouts of boxes are read into."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from cnnctl.data.sources.base import Source, make_source
from cnnctl.errors import InputError
from cnnctl.tasks.annotations import Annotation, Labels
from cnnctl.tasks.boxes import IGNORED_LABEL, BoxSet, GivenBox, GivenBoxes, Role, Size
from cnnctl.tasks.labels import check_count, normalise_name
from cnnctl.tasks.masks import Masks


@dataclass(frozen=True, eq=False)
class BoxLabels(Annotation):
    origin: str
    boxes: BoxSet

    def guess_task(self) -> str:
        return "detection"

    def read_boxes(self) -> BoxSet:
        return self.boxes

    def read_classes(self) -> Labels:
        raise InputError(f"{self.origin}: has boxes, not a class for each image. Set task: detection.")

    def read_masks(self) -> Masks:
        raise InputError(f"{self.origin}: has boxes, not masks. Set task: detection.")


def make_box(label: str, corners: Iterable[float | str], role: Role = Role.ordinary) -> GivenBox:
    """Raise ValueError if the label is blank, or if the corners are not four numbers."""
    x0, y0, x1, y1 = map(float, corners)
    if not (label := normalise_name(label.strip())):
        raise ValueError("an object has no class")
    return GivenBox(label, (x0, y0, x1, y1), Role.crowd if label == IGNORED_LABEL else role)


def parse_size(height: object, width: object) -> Size | None:
    """Return the size that a file states for its image. Tools that do not know it write 0 or nothing."""
    try:
        size = int(float(str(height))), int(float(str(width)))
    except (ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def make_box_source(
    origin: object,
    images: Mapping[str, GivenBoxes],
    names: Iterable[str] = (),
    notes: Sequence[str] = (),
    numbered: bool = False,
) -> Source:
    """Return a source of these images' paths. Its classes are `names`, and then any others, sorted."""
    used = sorted({box.label for given in images.values() for box in given.boxes})
    listed = (normalise_name(name.strip()) for name in names)
    classes = tuple(name for name in dict.fromkeys([*listed, *used]) if name != IGNORED_LABEL)
    check_count(len(classes), origin)
    spellings = {name.casefold(): name for name in classes}
    if twin := next((name for name in classes if spellings[name.casefold()] != name), None):
        notes = [*notes, f"{origin}: {twin!r} and {spellings[twin.casefold()]!r} count as different classes."]
    boxes = BoxSet(str(origin), list(images.values()), classes, numbered)
    return make_source(origin, list(images), BoxLabels(str(origin), boxes), notes)
