"""A small cache for the things that trials share."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class RecentItems(Generic[Item]):
    """Keeps the items that were used most recently, up to a number."""

    def __init__(self, capacity: int) -> None:
        self.items: dict[Hashable, Item] = {}  # The least recently used comes first.
        self._capacity = capacity

    def get_or_make(self, key: Hashable, make: Callable[[], Item]) -> Item:
        self.items[key] = self.items.pop(key) if key in self.items else make()
        self.shrink(lambda: len(self.items) > self._capacity)
        return self.items[key]

    def shrink(self, is_too_large: Callable[[], bool]) -> None:
        while self.items and is_too_large():
            del self.items[next(iter(self.items))]
