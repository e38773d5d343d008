"""Images whose masks are image files too: in another folder, or beside them under a similar name."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from cnnctl.data.layouts.base import DataLayout, describe_unlabelled
from cnnctl.data.layouts.pairing import Link, Pairing, find_pairing
from cnnctl.data.layouts.split_lists import find_split_lists
from cnnctl.data.layouts.tree import Folder, Parts, Tree, split_by_folder
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.base import make_source
from cnnctl.data.sources.mask_files import MaskFolder
from cnnctl.data.sources.paths import names_an_image
from cnnctl.errors import InputError

IMAGES, MASK_FOLDERS = "images", ("masks", "labels", "annotations")
MASK_SUFFIX = re.compile(r"[_.-](mask|label|seg|gt)$", re.IGNORECASE)
MOST_LISTED = 50  # files without a partner
Keyed = Iterable[tuple[str, str]]  # For each file: what its name shares with its partner's, and its path.


@dataclass(frozen=True, eq=False, kw_only=True)
class MaskFilesLayout(DataLayout):
    name: ClassVar = "mask_files"
    # The folders `images` and `masks` need no search, and their files may mix several suffixes.
    usual_folders: tuple[str, str] | None = None
    pairing: Pairing | None = None

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        if not columns.hints.masks and (usual := _find_usual_folders(tree)):
            reason = f"the images in {usual[0]}/ have masks in {usual[1]}/"
            return cls(tree=tree, reason=reason, targets="masks", is_default=True, usual_folders=usual)
        pairing = find_pairing(tree, columns.hints)
        if not pairing.links:
            return None
        images, masks, rule = max(pairing.links, key=lambda link: link.images.split == "train")
        own, other = (str(side._replace(folders=())) for side in (rule.images, rule.masks))
        reason = (
            f"the images {'/'.join((*images.parts, own))} have the masks {'/'.join((*masks.parts, other))}"
        )
        if len(pairing.links) > 1:
            reason += f", and likewise in {len(pairing.links) - 1:,} more folder(s)"
        return cls(tree=tree, reason=reason, targets="masks", pairing=pairing)

    def read(self, columns: Columns) -> Source:
        if self.usual_folders:
            pairs, notes = self._pair_usual_folders(*self.usual_folders)
            splits = None  # `Source` finds them in the paths.
        else:
            assert self.pairing is not None
            self._refuse_rivals(self.pairing)
            pairs, splits, notes = self._pair_links(self.pairing.links, bool(columns.hints.masks))
        masks = MaskFolder(str(self.tree.path), list(pairs.values()))
        return replace(make_source(self.tree.path, list(pairs), masks, notes), given_splits=splits)

    def _pair_usual_folders(self, top_images: str, top_masks: str) -> tuple[dict[str, str], list[str]]:
        images, masks = (
            [folder for folder in self.tree.image_folders if folder.parts[:1] == (top,)]
            for top in (top_images, top_masks)
        )
        unlabelled = [folder for folder in images if folder.split == "test"]
        if any(folder.split == "test" for folder in masks):
            unlabelled = []
        image_files = _key_by_path([folder for folder in images if folder not in unlabelled])
        keys = {_normalise(key) for key, _ in image_files}
        mask_files = [
            (key if _normalise(key) in keys else MASK_SUFFIX.sub("", key), path)
            for key, path in _key_by_path(masks)
        ]
        pairs = _pair_files(image_files, mask_files, top_masks)
        return pairs, describe_unlabelled(self.tree, unlabelled, "masks")

    def _pair_links(
        self, links: list[Link], is_chosen: bool
    ) -> tuple[dict[str, str], list[str] | None, list[str]]:
        # Pascal VOC, and sets that list their samples as it does, have masks for only some of their images.
        is_partial = (
            is_chosen or bool(find_split_lists(self.tree)) or "SegmentationClass" in str(links[0].rule.masks)
        )
        pairs, folders, left_out = dict[str, str](), list[Parts](), 0
        for link in links:
            images, masks = link.list_files()
            found = _pair_files(images, masks, link.rule.masks.name, is_partial)
            pairs |= found
            folders += [link.images.parts] * len(found)
            left_out += len(images) - len(found)
        used = {folder for link in links for folder in (link.images, link.masks)}
        unused = [folder for folder in self.tree.image_folders if folder not in used]
        notes = describe_unlabelled(self.tree, unused, "masks")
        if left_out:
            notes.append(f"{self.tree.path}: left out {left_out:,} image(s) that have no mask.")
        return pairs, split_by_folder(folders), notes

    def _refuse_rivals(self, pairing: Pairing) -> None:
        names = [rule.masks.name for rule in pairing.rivals]
        if len(set(names)) < len(names):
            names = [str(rule.masks).strip("/*") for rule in pairing.rivals]
        if names:
            raise InputError(
                f"{self.tree.path}: the images have several kinds of mask.\n{self.tree.draw()}\n"
                f"Set data.masks (in init, --masks) to one of: {', '.join(names)}."
            )


def _pair_files(images: Keyed, masks: Keyed, name: str, is_partial: bool = False) -> dict[str, str]:
    """Return each image's mask. `name` is the value of data.masks that chooses these masks.

    If the set `is_partial`, images without a mask are left out, and not refused.
    """
    image_of, mask_of = _index_by_key(images), _index_by_key(masks)
    lonely = [f"  {path}: no image" for key, path in mask_of.items() if key not in image_of]
    if not is_partial:
        lonely += [f"  {path}: no mask" for key, path in image_of.items() if key not in mask_of]
    if lonely:
        _refuse_other_formats(list(mask_of.values()))
        remedy = "Give each image a mask of the same name, or remove these files."
        if mask_of.keys() <= image_of.keys():
            remedy += (
                f" To use only the images that have a mask, set data.masks (in init, --masks) to {name!r}."
            )
        heading = f"{len(lonely):,} file(s) have no partner:"
        raise InputError("\n".join([heading, *lonely[:MOST_LISTED], remedy]))
    return {path: mask_of[key] for key, path in image_of.items() if key in mask_of}


def _refuse_other_formats(masks: list[str]) -> None:
    """If the masks are not images, pairing them would not help, so that is the fault to report."""
    from cnnctl.data.decoder import Unreadable, read_mask  # This imports Pillow.

    if masks and not any(map(names_an_image, masks)):
        try:
            read_mask(masks[0])
        except Unreadable as error:
            raise InputError(f"{masks[0]}: {error}. Convert the masks to PNG files.") from None


def _find_usual_folders(tree: Tree) -> tuple[str, str] | None:
    """Return the names of `images` and of the masks' folder beside it, if the masks have the usual names."""
    tops: dict[str, list[Folder]] = {}
    for folder in tree.image_folders:
        tops.setdefault("".join(folder.parts[:1]).lower(), []).append(folder)
    masks = next((tops[name] for name in MASK_FOLDERS if name in tops), None)
    if IMAGES not in tops or masks is None:
        return None
    usual = tops[IMAGES][0].parts[0], masks[0].parts[0]
    keys = {_normalise(key) for key, _ in _key_by_path(tops[IMAGES])}
    mask_keys = (_normalise(key) for key, _ in _key_by_path(masks))
    return usual if any(key in keys or MASK_SUFFIX.sub("", key) in keys for key in mask_keys) else None


def _key_by_path(folders: Sequence[Folder]) -> list[tuple[str, str]]:
    """A file's key is its path below the top folder, without the extension."""
    files = []
    for folder in folders:
        below = "/".join(folder.parts[1:])
        files += [
            (f"{below}/{os.path.splitext(name)[0]}", folder.prefix + name)  # noqa: PTH122 - Path is slow
            for name in folder.images
        ]
    return files


def _index_by_key(files: Keyed) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, path in files:
        if (earlier := found.setdefault(_normalise(key), path)) != path:
            raise InputError(f"{earlier} and {path} stand for the same sample. Remove one.")
    return found


def _normalise(key: str) -> str:
    return unicodedata.normalize("NFC", key)
