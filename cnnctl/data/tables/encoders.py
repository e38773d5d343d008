"""How each column of a table becomes features. An encoder is fitted to the training rows and then stored.

A column first becomes one float64 for each row, its raw value: a number is itself, a date is its seconds
since 1970, and a word is its hash. A gap among numbers or dates is NaN. Raw values do not depend on the
training rows, so the split and the data's fingerprint use them.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from cnnctl.data.samples import Array
from cnnctl.data.tables.spelling import GAPS, simplify_name

Words = Mapping[float, str]  # by their hashes

MAX_CATEGORIES = 100  # that get a feature, in one column
RAREST_SHARE = 1e-3  # of the training rows. A rarer category gets no feature.
DAY = 86_400.0  # seconds
PERIODS = (DAY, 7 * DAY, 365.2425 * DAY)


class NumberEncoder(BaseModel):
    """Fills gaps with the median. If the training rows had gaps, a second feature flags them."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["number"] = "number"
    name: str
    fill: float = 0
    flags_gaps: bool = False

    @property
    def scaled(self) -> list[bool]:
        """For each feature, whether it is divided by its standard deviation. Flags and sines are not."""
        return [True] + [False] * self.flags_gaps

    def fit(self, values: Array, words: Words) -> Self:
        known = values[~np.isnan(values)]
        fill = float(np.median(known)) if len(known) else 0.0
        return self.model_copy(update={"fill": fill, "flags_gaps": len(known) < len(values)})

    def encode(self, values: Array, out: Array) -> None:
        """Write the features of some raw values into `out`, which is (rows, features) of zeros."""
        is_gap = np.isnan(values)
        out[:, 0] = np.where(is_gap, self.fill, values)
        if self.flags_gaps:
            out[:, 1] = is_gap


class DateEncoder(NumberEncoder):
    """Adds the sine and cosine of the time of day, of the week and of the year to the number of seconds."""

    kind: Literal["date"] = "date"  # type: ignore[assignment]
    day_first: bool | None = None  # how the training file wrote dates such as 01/02/2024, if it had any
    periods: tuple[float, ...] = ()  # in seconds

    @property
    def scaled(self) -> list[bool]:
        return super().scaled + [False] * 2 * len(self.periods)

    def fit(self, values: Array, words: Words) -> Self:
        """A period is used if the training rows cover it, and fall at different times within it."""
        known = values[~np.isnan(values)]
        periods = tuple(p for p in PERIODS if len(known) and np.ptp(known) >= p and np.ptp(known % p) > 0)
        return super().fit(values, words).model_copy(update={"periods": periods})

    def encode(self, values: Array, out: Array) -> None:
        super().encode(values, out)
        periods, start = np.array(self.periods), 1 + self.flags_gaps
        angles = np.fmod(out[:, :1], periods) * (math.tau / periods)
        out[:, start:] = np.hstack([np.sin(angles), np.cos(angles)])


class CategoryEncoder(BaseModel):
    """One-hot encoding. A gap is a category like any other, and a rare or unseen category is all zeros."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["category"] = "category"
    name: str
    categories: tuple[str, ...] = ()  # The empty one stands for a gap.
    spellings: dict[str, int] = {}  # the index of each other spelling that the training rows had
    is_complete: bool = True  # whether every category of the training rows has a feature

    @property
    def scaled(self) -> list[bool]:
        return [False] * len(self.categories)

    @property
    def indices(self) -> dict[str, int]:
        """Each category's index, also under the other spellings that programs give it, as TRUE for True."""
        seen = {category: index for index, category in enumerate(self.categories)} | self.spellings
        return {other: index for word, index in seen.items() for other in _list_spellings(word)} | seen

    def fit(self, values: Array, words: Words) -> Self:
        """Spellings such as Male and MALE are one category, which is named by the most common of them."""
        hashes, counts = np.unique(values, return_counts=True)
        groups = defaultdict[str, Counter[str]](Counter)
        for word, count in zip(map(words.__getitem__, hashes.tolist()), counts.tolist()):
            groups[simplify_name(word) or word][word] = count
        common = [group for group in groups.values() if group.total() >= RAREST_SHARE * len(values)]
        kept = sorted(common, key=Counter.total, reverse=True)[:MAX_CATEGORIES]
        named = {group.most_common(1)[0][0]: group for group in kept}
        categories = tuple(sorted(named))
        spellings = {word: at for at, name in enumerate(categories) for word in named[name] if word != name}
        fitted = {"categories": categories, "spellings": spellings, "is_complete": len(kept) == len(groups)}
        return self.model_copy(update=fitted)

    def look_up(self, values: Array) -> Array:
        """Return the index of each raw value's category, or -1 if it has none."""
        by_hash = {hash_word(word): index for word, index in self.indices.items()}
        hashes = np.unique(values)
        return np.array([by_hash.get(each, -1) for each in hashes.tolist()], int)[hashes.searchsorted(values)]

    def encode(self, values: Array, out: Array) -> None:
        indices = self.look_up(values)
        (known,) = np.nonzero(indices >= 0)
        out[known, indices[known]] = 1


Encoder = Annotated[NumberEncoder | DateEncoder | CategoryEncoder, Field(discriminator="kind")]
Encoders = Mapping[str, tuple[Encoder, ...]]  # by input, with one encoder for each column


def flag_scaled(encoders: Sequence[Encoder]) -> list[bool]:
    """Return `scaled` for all features of a table."""
    return [flag for encoder in encoders for flag in encoder.scaled]


def encode_rows(encoders: Sequence[Encoder], raw: Array) -> Array:
    """Turn (N, 1, 1, columns) of raw values into (N, 1, 1, features)."""
    edges = np.cumsum([0, *(len(encoder.scaled) for encoder in encoders)])
    features = np.zeros((len(raw), edges[-1]))
    for encoder, values, (start, stop) in zip(
        encoders, raw[:, 0, 0].T, itertools.pairwise(edges), strict=True
    ):
        encoder.encode(np.ascontiguousarray(values), features[:, start:stop])
    return features[:, None, None]


def normalise_word(cell: str) -> str:
    return "" if cell in GAPS else unicodedata.normalize("NFC", cell)


def hash_word(word: str) -> float:
    """Return 52 bits, which a float64 holds exactly."""
    return float(int.from_bytes(hashlib.sha256(word.encode()).digest()[:7], "little") >> 4)


def _list_spellings(word: str) -> Sequence[str]:
    if not word:
        return GAPS
    spellings = [
        word.lower(),
        word.upper(),
        word.capitalize(),
        word.title(),
        unicodedata.normalize("NFD", word),
    ]
    if whole := re.fullmatch(r"0*([0-9]+)(\.0)?", word):  # pandas writes 3 as 3.0 in a column with gaps.
        spellings += [whole[1], f"{whole[1]}.0"]
    return [each for each in spellings if each not in GAPS]
