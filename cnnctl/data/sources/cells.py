"""A table's columns as targets."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from cnnctl.data.sources.mask_files import mask_files
from cnnctl.data.sources.table import Table, is_number
from cnnctl.errors import InputError
from cnnctl.tasks.annotations import Annotation, Masks, Numbers, flags_of, task_for_numbers
from cnnctl.tasks.labels import Labels, canonical_name, check_count, named_labels

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
    ".bmp",
    ".gif",
    ".avif",
    ".ppm",
    ".pgm",
    ".jp2",
)
MANY_FRACTIONS = 20  # distinct labels with a decimal part, from which they are no class names


def names_an_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def located(folder: os.PathLike[str], cell: str) -> str:
    """macOS finds a file whether its accents are composed or not, so a list from there may have either."""
    name = cell.replace("\\", "/")
    spellings = (
        [name] if name.isascii() else [name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))]
    )
    paths = [os.path.normpath(os.path.join(folder, each)) for each in spellings]  # noqa: PTH118 - Path is slow
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])


@dataclass(frozen=True, eq=False)
class Cells(Annotation):
    origin: str
    table: Table
    columns: list[int]
    images: list[str] | None  # if each sample is one image file

    def likely_task(self) -> str:
        cells = {*self.table.cells[:, self.columns[0]].tolist()} - {""}
        if len(self.columns) > 1 or all(map(is_number, cells)):
            return task_for_numbers(self.numbers().values)
        if all(map(names_an_image, cells)):
            return "segmentation"
        return "multi_label" if any(";" in cell or "|" in cell for cell in cells) else "classification"

    def classes(self) -> Labels:
        names = self.table.texts(self._only("class"), "class")
        distinct = dict.fromkeys(names)
        if sum(is_number(name) and not name.lstrip("+-").isdigit() for name in distinct) >= MANY_FRACTIONS:
            raise InputError(f"{self.origin}: its labels are numbers, not classes. Set task: regression.")
        if all(map(names_an_image, distinct)):
            raise InputError(f"{self.origin}: its labels are image files. For masks, set task: segmentation.")
        self._refuse_two_spellings(enumerate(names))
        self._refuse_two_classes(names)
        return named_labels(names, self.origin)

    def numbers(self) -> Numbers:
        return Numbers(tuple(self.table.header[at] for at in self.columns), self.table.numbers(self.columns))

    def flags(self, separators: str) -> Numbers:
        """A column of 0 and 1 for each class, or one column of names."""
        cells = self.table.cells[:, self.columns[0]].tolist()
        if len(self.columns) > 1 or {*cells} <= {"0", "1", "0.0", "1.0"}:
            return super().flags(separators)
        parts = re.compile(f"[{re.escape(separators)}]").split
        tags = [[canonical_name(name.strip()) for name in parts(cell) if name.strip()] for cell in cells]
        check_count(len({name for own in tags for name in own}), self.origin)
        self._refuse_two_spellings((row, name) for row, own in enumerate(tags) for name in own)
        return flags_of(tags)

    def masks(self) -> Masks:
        cells = self.table.texts(self._only("mask"), "mask's path")
        return mask_files([located(self.table.path.parent, cell) for cell in cells])

    def place(self, row: int) -> str:
        return f"{self.origin}, line {self.table.lines[row]}"

    def _only(self, what: str) -> int:
        if len(self.columns) > 1:
            raise InputError(
                f"{self.origin}: a {what} takes one column, not {len(self.columns)}. "
                "For several, set task: multi_label or regression."
            )
        return self.columns[0]

    def _refuse_two_spellings(self, names: Iterable[tuple[int, str]]) -> None:
        """Cat beside cat is a slip that would split a class. Single letters may well differ by case."""
        spellings, first_rows = dict[str, str](), dict[str, int]()
        for row, name in names:
            first_rows.setdefault(name, row)
        for name, row in ((canonical_name(name), row) for name, row in first_rows.items()):
            if len(name) > 1 and (earlier := spellings.setdefault(_gist(name), name)) != name:
                raise self.table.mistake(
                    row, f"the class {name!r} is spelt {earlier!r} above. Use one spelling."
                )

    def _refuse_two_classes(self, names: list[str]) -> None:
        classes: dict[str, str] = {}
        for row, (path, name) in enumerate(zip(self.images or (), names)):
            if (earlier := classes.setdefault(path, name)) != name:
                raise self.table.mistake(
                    row, f"{path} is {name!r} here and {earlier!r} above. Give it one class."
                )


def _gist(name: str) -> str:
    """Without case, character width, spaces, invisible characters and a final full stop."""
    return re.sub(r"[\s\u00ad\u200b\ufeff]|\.$", "", unicodedata.normalize("NFKC", name)).casefold()
