"""Decides what each input column of a table holds, and reads its raw values (see `encoders`)."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from cnnctl.data.samples import Array
from cnnctl.data.tables.dates import DATE, read_dates
from cnnctl.data.tables.encoders import (
    CategoryEncoder,
    DateEncoder,
    Encoder,
    NumberEncoder,
    Words,
    hash_word,
    normalise_word,
)
from cnnctl.data.tables.spelling import NUMBER_LIKE, NUMERIC_GAPS
from cnnctl.errors import InputError

if TYPE_CHECKING:
    from cnnctl.data.sources.table import Table
    from cnnctl.data.tables.column import Column

SAMPLED_CELLS = 4096  # that decide what a column holds
FEW_CATEGORIES = 20  # A column with so few distinct cells is never an identifier.
FEW_TYPOS, TYPO_SHARE = 2, 0.05  # Up to this many words among numbers are mistakes, and not categories.
ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|index|idx|row|no)\.?)|.*[a-z]I[dD]|Unnamed: 0")
SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Features:
    """The columns of one input."""

    names: tuple[str, ...]
    values: Array  # (N, 1, 1, columns) of raw values
    encoders: tuple[Encoder, ...] = ()  # none for a table of numbers without gaps, which needs no encoding
    words: Words = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # the reason for each column that is of no use


def infer_features(
    table: Table, columns: Sequence[int], categories: Collection[int], is_chosen: bool
) -> Features:
    """Read training data. `categories` are categories whatever they hold.

    Empty columns, identifiers and free text are left out. If the job has chosen them, they are refused,
    except for identifiers that are numbers.
    """
    encoders: dict[int, Encoder] = {}
    left_out = {}
    for at in columns:
        name, column = table.header[at], table.columns[at]
        kind = CategoryEncoder if at in categories else _infer_kind(column)
        if kind is None:
            left_out[name] = "is empty"
        elif kind is CategoryEncoder and at not in categories and _is_identifier(column):
            left_out[name] = "holds mostly different words, as names, identifiers and free text do"
        else:
            encoders[at] = kind(name=name)
    ids = [at for at, each in encoders.items() if each.kind == "number" and _is_unique_id(table, at)]
    if not is_chosen and len(ids) < len(encoders):
        for at in ids:
            left_out[encoders.pop(at).name] = "is an id, which says nothing about new rows"
    if left_out and (is_chosen or not encoders):
        name, reason = next(iter(left_out.items()))
        raise InputError(
            f"{table.path}: the column {name!r} {reason}, so a network cannot learn from it. Choose other "
            "columns in data.features or, if its values are categories, list it in data.categories."
        )
    remedy = ". Or else list the column in data.categories, or leave it out of data.features"
    raw, found, words = _read_values(table, encoders, remedy)
    if all(encoder.kind == "number" for encoder in found) and not np.isnan(raw).any():
        found = ()
    if found or left_out:  # Otherwise any words or gaps in such rows have been refused already.
        _refuse_units(table)
        _refuse_footer(table)
    return Features(tuple(table.header[at] for at in encoders), raw, found, words, left_out)


def read_features(table: Table, columns: Sequence[int], encoders: Sequence[Encoder]) -> Features:
    """Read other data in the way of the training data, which had these `encoders`, or needed none."""
    names = tuple(table.header[at] for at in columns)
    if not encoders:
        remedy = ", because the training data had only numbers and no gaps"
        return Features(names, table.read_numbers(columns, remedy)[:, None, None])
    return Features(names, *_read_values(table, dict(zip(columns, encoders, strict=True)), ""))


def _read_values(
    table: Table, encoders: dict[int, Encoder], remedy: str
) -> tuple[Array, tuple[Encoder, ...], Words]:
    """The encoders that this returns also know how the file writes its dates."""
    table.check_numbers([at for at, each in encoders.items() if each.kind == "number"], remedy, gaps=True)
    values, found, words = [], [], dict[float, str]()
    for at, encoder in encoders.items():
        if isinstance(encoder, CategoryEncoder):
            values.append(_hash_words(table, at, words))
        elif isinstance(encoder, DateEncoder):
            seconds, day_first = read_dates(table, at, encoder.day_first)
            encoder = encoder.model_copy(update={"day_first": day_first})
            values.append(seconds)
        else:
            values.append(table.columns[at].numbers)
        found.append(encoder)
    return np.column_stack(values)[:, None, None], tuple(found), words


def _hash_words(table: Table, at: int, words: dict[float, str]) -> Array:
    """Return each cell's hash, and add the column's words to `words`."""
    cells, codes = table.columns[at].factorize()
    for code, cell in enumerate(cells):
        if "\n" in cell:
            problem = "the category holds a line break. Is a quotation mark left open?"
            raise table.make_error(int((codes == code).argmax()), problem, at)
    distinct = [normalise_word(cell) for cell in cells]
    hashes = [hash_word(word) for word in distinct]
    words.update(zip(hashes, distinct))
    return np.asarray(np.array(hashes)[codes])


def _infer_kind(column: Column) -> type[NumberEncoder | CategoryEncoder] | None:
    """Go by most of the filled cells, so that a typo among numbers is refused and not made a category."""
    if column.is_numeric:
        return None if np.isnan(column.numbers).all() and column.is_in(NUMERIC_GAPS).all() else NumberEncoder
    (filled,) = np.nonzero(~column.is_in(NUMERIC_GAPS))
    if not len(filled):
        return None
    sample = column.take(filled[:: len(filled) // SAMPLED_CELLS + 1])
    if sample.match(DATE).mean() >= 0.5:
        return DateEncoder
    (words,) = np.nonzero(~sample.match(NUMBER_LIKE))
    if len(words) > len(sample) / 2:
        return CategoryEncoder
    if len(words) <= max(FEW_TYPOS, TYPO_SHARE * len(sample)):
        return NumberEncoder
    # Words are common here. They are either codes among numeric codes, or a mark such as "unknown".
    are_codes = _count_distinct(sample) <= FEW_CATEGORIES or _count_distinct(sample.take(words)) > FEW_TYPOS
    return CategoryEncoder if are_codes else NumberEncoder


def _is_unique_id(table: Table, at: int) -> bool:
    """Whether a column is named like an id, and has a different whole number in every row."""
    if not ID_NAME.fullmatch(table.header[at]) or len(table.lines) <= FEW_CATEGORIES:
        return False
    values = table.columns[at].numbers
    return bool((values % 1 == 0).all() and np.diff(np.sort(values)).all())


def _is_identifier(column: Column) -> bool:
    return _count_distinct(column) > max(FEW_CATEGORIES, (~column.is_in(NUMERIC_GAPS)).sum() / 2)


def _count_distinct(column: Column) -> int:
    return len(column.factorize()[0])


def _refuse_units(table: Table) -> None:
    """A row of units below the header is refused for its words, unless it has only dashes."""
    if all(column.take(np.array([0])).is_in(NUMERIC_GAPS)[0] for column in table.columns):
        raise table.make_error(0, "the row below the header holds no values. Remove it.")


def _refuse_footer(table: Table) -> None:
    """Refuse a last row that is no sample.

    With words and gaps allowed, a total or a remark below the table would pass for a sample.
    """
    row = len(table.lines) - 1
    last = [(column, column.take(np.array([row]))[0]) for column in table.columns]
    filled = [(column, cell) for column, cell in last if cell]
    if not filled:
        return
    column, cell = filled[0]
    is_suspect = SUMMARY.fullmatch(cell) or (len(filled) == 1 and len(last) > 2)
    if is_suspect and column.is_in([cell]).sum() == 1:
        raise table.make_error(row, f"the row of {cell[:40]!r} looks like a total or a remark. Remove it.")
