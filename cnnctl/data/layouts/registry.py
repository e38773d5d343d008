"""The list of layouts, and the choice among those that fit."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cnnctl.data.layouts.arrays import Cifar, Idx, Npz
from cnnctl.data.layouts.base import Confidence, DataLayout, Targets
from cnnctl.data.layouts.class_folders import ClassFolders
from cnnctl.data.layouts.coco import Coco
from cnnctl.data.layouts.labelme import LabelMe
from cnnctl.data.layouts.lists import ImageList, TableFile
from cnnctl.data.layouts.mask_files import MaskFilesLayout
from cnnctl.data.layouts.pairing import find_pairing
from cnnctl.data.layouts.parquet import ParquetImages
from cnnctl.data.layouts.split_lists import apply_split_lists
from cnnctl.data.layouts.tree import Tree
from cnnctl.data.layouts.voc import VocBoxes
from cnnctl.data.layouts.yolo import Yolo
from cnnctl.data.sources import Columns, Hints, Source
from cnnctl.data.sources.archives import is_archive, unpack
from cnnctl.data.sources.known import DOWNLOADS, read_known
from cnnctl.errors import InputError

# For a single file, the first that fits is taken. Layouts that may be a job's default come early.
LAYOUTS: tuple[type[DataLayout], ...] = (
    Npz, Cifar, MaskFilesLayout, ClassFolders, ParquetImages, ImageList, TableFile, Coco, LabelMe, Idx,
    Yolo, VocBoxes,
)  # fmt: skip
TARGETS_OF_TASK: dict[str, Targets] = {"segmentation": "masks", "detection": "boxes"}  # Others take labels.


@dataclass(frozen=True)
class Recognition:
    layout: DataLayout
    is_only_fit: bool  # If others fit too, a job should name its layout.
    notes: Sequence[str] = ()

    def read(self, columns: Columns) -> Source:
        with _explain_os_errors(self.layout.tree.path):
            source = apply_split_lists(self.layout.read(columns), self.layout.tree, self.layout.targets)
            return _name_columns(replace(source, notes=[*source.notes, *self.notes]), columns)


def read_source(location: str | Path, columns: Columns, held_out: bool = False) -> Source:
    """Read a path, or the name of a known data set. If data is `held_out`, that name means its test split."""
    if isinstance(location, str):
        with _explain_os_errors(location):
            return _name_columns(read_known(location, held_out), columns)
    columns = replace(columns, hints=replace(columns.hints, is_held_out=held_out))
    return recognise(location, columns).read(columns)


def recognise(path: Path, columns: Columns) -> Recognition:
    """Return the layout of a file or folder. If none or several fit, the error shows what is there."""
    with _explain_os_errors(path):
        _require_existing(path)
        tree = _open_tree(path)
        fits = _detect_layouts(tree, columns)
    chosen = _choose_layout(tree, fits, columns)
    is_settled = not columns.hints.is_guess or columns.hints.task or chosen.targets == "boxes"
    boxes = [] if is_settled else [layout for layout in fits if layout.targets == "boxes"]
    notes = [f"{path}: {layout.reason}. To find objects, give init --task detection." for layout in boxes[:1]]
    return Recognition(chosen, len(fits) == 1, notes)


def find_paired_masks(path: Path, hints: Hints) -> set[str]:
    """Return the files in a folder or an archive that are the masks of other files in it."""
    with _explain_os_errors(path):
        return find_pairing(_open_tree(path), hints).list_masks()


def _open_tree(path: Path) -> Tree:
    return Tree(unpack(path) if is_archive(path) else path)


def _detect_layouts(tree: Tree, columns: Columns) -> list[DataLayout]:
    hints, fits, errors = columns.hints, list[DataLayout](), list[InputError]()
    # The job's own layout is tried first, which spares the work of the others.
    for layout in sorted(LAYOUTS, key=lambda layout: layout.name != hints.layout):
        try:
            found = layout.detect(tree, columns)
        except InputError as error:
            if layout.name == hints.layout and not hints.is_held_out:
                raise
            errors.append(error)
            continue
        if found and (found.name == hints.layout or _is_jobs_default(found, columns)):
            return [found]
        fits += [found] if found else []
    suited = [layout for layout in fits if _suits_task(layout, hints.task)]
    has_fit = any(layout.confidence == Confidence.good or not hints.is_guess for layout in suited)
    # `init` must not fall back on reading a list of ids as a table of features.
    may_be_misread = hints.is_guess and not tree.folders and not any(columns.inputs.values())
    if errors and (not has_fit or may_be_misread):
        others = _offer_layouts(
            [fit for fit in fits if tree.folders and fit.confidence > Confidence.doubtful]
        )
        raise InputError("\n".join([str(errors[0]), *others]))
    return fits


def _is_jobs_default(layout: DataLayout, columns: Columns) -> bool:
    hints = columns.hints
    is_free = not hints.is_guess and not _names_columns(columns) and (hints.is_held_out or not hints.layout)
    return is_free and layout.is_default and _suits_task(layout, hints.task)


def _suits_task(layout: DataLayout, task: str | None) -> bool:
    return task is None or layout.targets in (None, TARGETS_OF_TASK.get(task, "labels"))


def _names_columns(columns: Columns) -> bool:
    return any(columns.labels.values()) or any(columns.inputs.values())


def _choose_layout(tree: Tree, fits: Sequence[DataLayout], columns: Columns) -> DataLayout:
    hints = columns.hints
    if chosen := [layout for layout in fits if layout.name == hints.layout]:
        return chosen[0]
    # The job's layout is that of its training data. Other data may have another.
    if not fits or (hints.layout and not hints.is_held_out):
        raise _explain_no_fit(tree, fits, columns)
    if not tree.folders:
        return fits[0]
    # If a filter would leave nothing, reading the layout gives the better message.
    suited = [layout for layout in fits if _suits_task(layout, hints.task)]
    if any(layout.confidence > Confidence.doubtful for layout in suited):
        fits = suited
    if _names_columns(columns):
        fits = [layout for layout in fits if layout.has_columns] or fits
    confidence = max(layout.confidence for layout in fits)
    best = [layout for layout in fits if layout.confidence == confidence]
    if (hints.is_guess or hints.task == "detection") and confidence == Confidence.doubtful:
        raise _explain_no_fit(tree, best, columns)
    if {layout.targets for layout in best} == {"boxes"}:
        best = _choose_among_boxes(tree, best)
    if len(best) > 1:
        raise _explain_several_fits(tree, best)
    return best[0]


def _choose_among_boxes(tree: Tree, fits: list[DataLayout]) -> list[DataLayout]:
    """Lists of boxes are mostly copies of other files, so they are preferred only if they add a split."""
    originals = [layout for layout in fits if not layout.has_columns]
    split_lists: list[DataLayout] = [fit for fit in fits if isinstance(fit, ImageList) and fit.has_split]
    if split_lists and all(isinstance(layout, VocBoxes) and not layout.has_split for layout in originals):
        return split_lists
    return originals or fits


def _explain_no_fit(tree: Tree, others: Sequence[DataLayout], columns: Columns) -> InputError:
    hints = columns.hints
    if not tree.folders and not others:
        return InputError(
            f"{tree.path}: not a kind of data that cnnctl reads. Give a folder, a zip or tar archive, a "
            "table or list, an .npz file, an IDX images file or a CIFAR .bin batch."
        )
    if hints.layout and not hints.is_held_out:
        problem = f"it does not have the layout {hints.layout}"
    elif hints.masks:
        problem = f"found no masks named {hints.masks!r} that pair with images"
    else:
        problem = "cannot tell how its images are labelled" if tree.image_folders else "found no images"
    general = (
        "Put the images in a folder for each class, or give them masks of the same names, or list them in a "
        "CSV file with their labels. If there are masks, name their folder or suffix in data.masks "
        "(in init, --masks)."
    )
    if hints.task == "detection":
        general = "Give the boxes in the form of YOLO, COCO, Pascal VOC or LabelMe, or as rows of a CSV file."
    drawing = [tree.draw()] if tree.folders else []
    remedies = _offer_subfolder(tree, columns) or [general]
    return InputError("\n".join([f"{tree.path}: {problem}.", *drawing, *remedies, *_offer_layouts(others)]))


def _offer_subfolder(tree: Tree, columns: Columns) -> list[str]:
    """Point to the subfolder with the most images if it has a layout, as the data in a repository does."""
    counts = Counter[str]()
    for folder in tree.image_folders:
        counts.update(dict.fromkeys(folder.parts[:1], len(folder.images)))
    if not counts or columns.hints.layout:
        return []
    name = counts.most_common(1)[0][0]
    with suppress(InputError):
        for fit in _detect_layouts(Tree(tree.path / name), columns):
            if fit.confidence > Confidence.doubtful and _suits_task(fit, columns.hints.task):
                return [f"Give its folder {name} instead, if that holds the data: {fit.reason}."]
    return []


def _offer_layouts(layouts: Sequence[DataLayout]) -> list[str]:
    return [
        f"To read it as {layout.name} ({layout.reason}), set data.layout (in init, --layout) to that name."
        for layout in layouts
    ]


def _explain_several_fits(tree: Tree, fits: Sequence[DataLayout]) -> InputError:
    choices = [f"  {layout.name}: {layout.reason}" for layout in fits]
    remedy = "Set data.layout (in init, --layout) to one of:"
    return InputError("\n".join([f"{tree.path} can be read in several ways.", tree.draw(), remedy, *choices]))


def _require_existing(path: Path) -> None:
    if not path.is_dir() and not path.is_file():
        names = [*(sibling.name for sibling in path.parent.glob("*")), *DOWNLOADS]
        similar = difflib.get_close_matches(path.name, names, n=1)
        hint = f" Did you mean {similar[0]!r}?" if similar else ""
        raise InputError(f"{path}: no such file or folder.{hint}")


def _name_columns(source: Source, columns: Columns) -> Source:
    """Give a source the job's names. One that has no names of its own serves one input, and any output."""
    if source.inputs.keys() == columns.inputs.keys() and source.annotations.keys() == columns.labels.keys():
        return source
    if len(columns.inputs) > 1:
        raise InputError(f"{source.origin}: several inputs need a CSV file or an .npz file that names each.")
    (name,), (annotation,) = columns.inputs, source.annotations.values()
    annotations = dict.fromkeys(columns.labels, annotation)
    return replace(source, inputs={name: source.images}, annotations=annotations)


@contextmanager
def _explain_os_errors(location: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or location}: cannot be read: {error.strerror}.") from None
