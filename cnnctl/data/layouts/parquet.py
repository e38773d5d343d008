"""Parquet files that hold the images themselves, as Hugging Face stores its data sets."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from cnnctl.data.layouts.base import DataLayout, assign_splits, describe_unused_files
from cnnctl.data.layouts.box_cells import CLASS_KEYS
from cnnctl.data.layouts.finder import PHOTO_WORDS
from cnnctl.data.layouts.list_files import format_json_cell, make_table
from cnnctl.data.layouts.lists import read_lists
from cnnctl.data.layouts.tree import Tree
from cnnctl.data.layouts.words import MASK_WORDS, mentions
from cnnctl.data.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES
from cnnctl.data.sources import Columns, Source
from cnnctl.data.sources.sheet import PARQUET_SUFFIXES
from cnnctl.data.sources.table import Table
from cnnctl.errors import InputError
from cnnctl.units import format_bytes, join_names

BATCH_ROWS = 64  # So many images are in memory at a time.
NESTED_KEYS = ("feature", *CLASS_KEYS)


@dataclass(frozen=True, eq=False, kw_only=True)
class ParquetImages(DataLayout):
    name: ClassVar = "parquet"
    has_columns: ClassVar = True
    paths: Sequence[Path]

    @classmethod
    def detect(cls, tree: Tree, columns: Columns) -> Self | None:
        paths = [path for path in tree.list_paths(*PARQUET_SUFFIXES) if _list_image_columns(path)]
        if not paths:
            return None
        reason = (
            f"the column {_list_image_columns(paths[0])[0]!r} of {tree.describe(paths[0])} holds its images"
        )
        return cls(tree=tree, reason=reason, paths=paths)

    def read(self, columns: Columns) -> Source:
        splits = assign_splits(self.tree, self.paths)
        self._refuse_several_subsets([path for path, split in splits.items() if split == "train"])
        tables = {path: _read_table(path) for path in splits}
        first = next(iter(tables.values()))
        images = first.require_column(_list_image_columns(first.path)[0])
        source = read_lists(self.tree, tables, splits, images, columns)
        return replace(source, notes=[*source.notes, *describe_unused_files(self.tree, self.paths, splits)])

    def _refuse_several_subsets(self, training: Sequence[Path]) -> None:
        folders = [*dict.fromkeys(self.tree.describe(path.parent) for path in training)]
        if len(folders) > 1:
            raise InputError(
                f"{self.tree.path} has several subsets: {join_names(folders)}. Name one of them."
            )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        with path.open("rb") as file:
            yield ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: cannot be read as a Parquet file: {error}") from None


def _list_image_columns(path: Path) -> list[str]:
    """Return the columns of encoded images, with any masks last. Plain bytes need a title that says so."""
    import pyarrow as pa

    titles = []
    with _open(path) as file:
        for field in file.schema_arrow:
            is_record = pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
            is_bytes = field.type in (pa.binary(), pa.large_binary())
            if is_record or (is_bytes and mentions(field.name, PHOTO_WORDS | MASK_WORDS | {"bytes"})):
                titles.append(field.name)
    return sorted(titles, key=lambda title: mentions(title, MASK_WORDS))


def _read_table(path: Path) -> Table:
    """Return the file's rows, with the path of a file in the cache in place of each image."""
    from cnnctl.data.cache.unpacked import load_or_unpack

    image_titles = _list_image_columns(path)
    folder = load_or_unpack(path, lambda folder: _write_images(path, image_titles, folder))
    with _open(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        values = file.read([title for title in schema.names if title not in image_titles]).to_pydict()
    if not count:
        raise InputError(f"{path}: holds no rows.")
    cells = {}
    for number, title in enumerate(image_titles):
        paths = [_name_image(folder, number, row) for row in range(count)]
        cells[title] = paths if any(Path(own).exists() for own in paths) else [""] * count
    for title, column in values.items():
        names = _find_class_names(schema.metadata, title)
        cells[title] = [format_json_cell(_name_classes(value, names) if names else value) for value in column]
    return make_table(path, cells, range(1, count + 1), is_text=False)


def _write_images(path: Path, titles: list[str], folder: Path) -> None:
    row = nbytes = 0
    with _open(path) as file:
        if file.metadata.num_rows * len(titles) > MAX_ARCHIVE_FILES:
            raise InputError(f"{path}: holds more than the limit of {MAX_ARCHIVE_FILES:,} images.")
        for batch in file.iter_batches(BATCH_ROWS, columns=titles):
            for record in batch.to_pylist():
                for number, title in enumerate(titles):
                    content = record[title]["bytes"] if isinstance(record[title], dict) else record[title]
                    if content is None and number == 0:
                        raise InputError(f"{path}, row {row + 1}: the column {title!r} holds no image.")
                    if content is not None:
                        nbytes += Path(_name_image(folder, number, row)).write_bytes(content)
                row += 1
            if nbytes > MAX_ARCHIVE_BYTES:
                raise InputError(f"{path}: its images exceed the limit of {format_bytes(MAX_ARCHIVE_BYTES)}.")


def _name_image(folder: Path, column: int, row: int) -> str:
    """The decoder goes by a file's content, so the extension only marks it as an image."""
    return str(folder / (f"row{row + 1}.png" if column == 0 else f"row{row + 1}-column{column + 1}.png"))


def _find_class_names(metadata: dict[bytes, bytes] | None, title: str) -> list[str]:
    """Hugging Face stores classes as numbers, and their names in the file's metadata."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"][title]
        while "names" not in feature:  # They may be those of a list's items, or of the classes of boxes.
            keys: list[Any] = (
                [0] if isinstance(feature, list) else [key for key in NESTED_KEYS if key in feature]
            )
            feature = feature[keys[0]]
        return [str(name) for name in feature["names"]]
    return []


def _name_classes(value: object, names: list[str]) -> object:
    """The number -1 means that a sample has no label, as in a test split."""
    if isinstance(value, list):
        return [_name_classes(item, names) for item in value]
    if isinstance(value, dict):
        return {key: _name_classes(own, names) if key in CLASS_KEYS else own for key, own in value.items()}
    if isinstance(value, int) and value < len(names):
        return names[value] if value >= 0 else None
    return value
