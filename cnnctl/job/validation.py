"""Validates a document, and words each mistake with its file, line and key."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from cnnctl.errors import InputError
from cnnctl.job.document import Items, Table
from cnnctl.spec import Spec

MAX_REPORTED = 10
NOUNS = {"tuple_type": "a list", "dict_type": "a mapping", "model_type": "a mapping", "path_type": "a path"}
S = TypeVar("S", bound=Spec)
Keys = tuple[str, ...]


def validated(spec: type[S], document: Any, source: str) -> S:
    try:
        return spec.model_validate(document)
    except ValidationError as failure:
        raise InputError(_report(failure.errors(include_url=False), document, source)) from None


def _report(errors: list[ErrorDetails], document: Any, source: str) -> str:
    found: dict[tuple[str, Keys], list[ErrorDetails]] = defaultdict(list)
    for error in errors:
        found[_locate(error, document, source)].append(error)
    # Each alternative of a union fails by itself; the one that got furthest is what the user meant.
    parents = {keys[:length] for _, keys in found for length in range(len(keys))}
    lines = [
        ": ".join(filter(None, [place, ".".join(keys), _worded(group)]))
        for (place, keys), group in found.items()
        if keys not in parents
    ]
    more = [f"and {len(lines) - MAX_REPORTED} more mistakes"] if len(lines) > MAX_REPORTED else []
    return "\n".join(lines[:MAX_REPORTED] + more)


def _locate(error: ErrorDetails, value: Any, place: str) -> tuple[str, Keys]:
    """Follows the error's path as far as the document goes. It also holds the names of union members."""
    keys: list[str | int] = []
    for key in error["loc"]:
        in_list = isinstance(value, list) and isinstance(key, int) and key < len(value)
        if in_list or (isinstance(value, dict) and key in value):
            if isinstance(value, Table | Items):
                place = value.places[key]  # type: ignore[index]
            value = value[key]
            keys.append(key)
    if error["type"] == "missing":
        keys.append(error["loc"][-1])
    return place, tuple(repr(str(key)[:80])[1:-1] for key in keys)


def _worded(errors: list[ErrorDetails]) -> str:
    """One sentence for all the complaints about one value."""
    for error in errors:
        if error["type"] in ("mistake", "value_error"):
            return error["msg"].removeprefix("Value error, ")
        if error["type"] == "missing":
            return "this is required, but missing"
    wanted = dict.fromkeys(NOUNS.get(e["type"]) or e["msg"].removeprefix("Input should be ") for e in errors)
    given = errors[0]["input"]
    shown = "a list" if isinstance(given, list) else "a mapping" if isinstance(given, dict) else repr(given)
    if not all(e["type"] in NOUNS or e["msg"].startswith("Input should be ") for e in errors):
        return "; or ".join(text[0].lower() + text[1:] for text in wanted)
    expected = " or ".join(text.split(", unable")[0].split(", got")[0] for text in wanted)
    return f"should be {expected}, not {'empty' if given is None else shown[:80]}"
