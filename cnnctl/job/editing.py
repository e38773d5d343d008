"""Applies `extends` and command-line overrides to a job, before it is validated.

A YAML alias makes one value appear in several places, so these functions change only copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

from cnnctl.errors import InputError
from cnnctl.job.document import MAX_DEPTH, LocatedDict, LocatedList, read_file, read_text
from cnnctl.job.sweep import Range
from cnnctl.spec import resolve_path

MAX_EXTENDS = 8
# A single value in place of a mapping is usually short for its `type`: `schedule: cosine` means
# `schedule: {type: cosine}`. These two tables list the exceptions.
SHORTHAND_KEYS = {"memory": "level", "model": "zoo"}
WITHOUT_SHORTHAND = ("algorithm", "decay_mult", "lr_mult", "normalize", "weights")
# In each of these sections, two sets of keys exclude each other. Giving one removes the other.
ALTERNATIVES = {
    "model": (["zoo"], ["layers", "blocks"]),
    "normalize": (["percentiles"], ["mean", "std"]),
    "optimizer": (["lr"], ["initial_step"]),
}


def apply_extends(document: Any, source: str, depth: int = 0) -> LocatedDict:
    """Merge a document into the file that it `extends`, which may extend another one in turn."""
    if not isinstance(document, LocatedDict):
        raise InputError(f"{source}: a job must be a mapping of sections, such as `data:` and `model:`.")
    if "extends" not in document:
        return document
    changes, location = document.copy(), document.locations["extends"]
    extends = changes.pop("extends")
    if depth == MAX_EXTENDS:
        raise InputError(f"{location}: `extends` forms a cycle, or is over the limit of {MAX_EXTENDS} files.")
    try:
        path = resolve_path(extends if isinstance(extends, str) else "")
        base_document = read_file(path)
    except (ValueError, InputError) as error:
        raise InputError(f"{location}: extends: {error}") from None
    base = apply_extends(base_document, str(path), depth + 1).copy()
    base.pop("name", None)
    merged: LocatedDict = _merge(base, changes, section="")
    return merged


def _merge(base: Any, changes: Any, section: str) -> Any:
    """Merge two mappings key by key. Any other value, or a mapping of another `type`, replaces the base."""
    if not isinstance(changes, LocatedDict) or isinstance(base, list):
        return changes
    result = _expand_shorthand(base, section, changes.location)
    if "type" in changes and changes["type"] != result.get("type"):
        return changes
    _remove_alternatives(result, section, list(changes))
    for key, value in changes.items():
        # A block is replaced as a whole, because half of one and half of another would make no sense.
        if key in result and section != "blocks":
            value = _merge(result[key], value, key)
        result.put(key, value, changes.locations[key])
    return result


def _expand_shorthand(value: Any, section: str, location: str) -> LocatedDict:
    """Return a copy of a mapping, or the mapping that a single value is short for."""
    if isinstance(value, LocatedDict):
        return value.copy()
    mapping = LocatedDict(location)
    if value is not None and section not in WITHOUT_SHORTHAND:
        mapping.put(SHORTHAND_KEYS.get(section, "type"), value, getattr(value, "location", location))
    return mapping


def _remove_alternatives(mapping: LocatedDict, section: str, new_keys: Sequence[str]) -> None:
    """Remove the keys that the new keys exclude, such as `layers` when `zoo` is given."""
    for chosen, excluded in permutations(ALTERNATIVES.get(section, ()), 2):
        if chosen[0] in new_keys:
            for key in excluded:
                mapping.pop(key, None)


def apply_override(document: LocatedDict, override: str) -> LocatedDict:
    """Return the document with one `dotted.key=value` applied. The items of a list are numbered from 0."""
    dotted_key, equals, text = override.partition("=")
    location = f"the override {override[:200]!r}"
    if not equals or not is_dotted_key(dotted_key):
        raise InputError(f"{location}: write it as key=value, such as optimizer.lr=0.01.")
    return set_key(document, dotted_key, read_text(text, location, Path.cwd(), numbered=False), location)


def is_dotted_key(text: str) -> bool:
    path = text.strip().split(".")
    return all(path) and len(path) <= MAX_DEPTH


def set_key(document: LocatedDict, dotted_key: str, value: Any, location: str) -> LocatedDict:
    """Return the document with a value at a dotted key. Errors about that value will name `location`."""
    path = dotted_key.strip().split(".")
    if path[:2] == ["sweep", "space"] and len(path) > 3:  # The keys in a search space have dots of their own.
        end = -1 if path[-1] in Range.model_fields else None
        path[2:end] = [".".join(path[2:end])]
    result: LocatedDict = _set_value(document, "", path, value, location)
    return result


def _set_value(parent: Any, section: str, path: Sequence[str], value: Any, location: str) -> Any:
    """Return a copy of `parent` that has `value` at the end of `path`. `section` is the parent's own key."""
    if not path:
        return value
    if isinstance(parent, LocatedList):
        return _set_in_list(parent, section, path, value, location)
    key, rest = path[0], path[1:]
    mapping = _expand_shorthand(parent, section, location)
    if value is not None:
        _remove_alternatives(mapping, section, [key])
    # Only the last key of the path gets the override's location. The others keep their line in the file.
    key_location = mapping.locations.get(key, location) if rest else location
    mapping.put(key, _set_value(mapping.get(key), key, rest, value, location), key_location)
    return mapping


def _set_in_list(items: LocatedList, section: str, path: Sequence[str], value: Any, location: str) -> Any:
    key, rest = path[0], path[1:]
    if key not in map(str, range(len(items))):
        raise InputError(f"{location}: {section} is a list of {len(items)} items, numbered from 0.")
    index, result = int(key), LocatedList()
    result.extend(items)
    result.locations.extend(items.locations)
    result[index] = _set_value(items[index], key, rest, value, location)
    if not rest:
        result.locations[index] = location
    return result
