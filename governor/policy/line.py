"""A collection that stays sorted while its items' keys change."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from sortedcontainers import SortedKeyList

T = TypeVar("T")


class Line(Generic[T]):
    """Items in order of the key that each was last put with."""

    def __init__(self) -> None:
        self.keys: dict[T, Any] = {}
        self.items: SortedKeyList[T, Any] = SortedKeyList(key=self.keys.__getitem__)

    def put(self, item: T, key: Any) -> None:
        if self.keys.get(item) != key:
            self.discard(item)
            self.keys[item] = key
            self.items.add(item)

    def discard(self, item: T) -> None:
        if item in self.keys:
            self.items.remove(item)
            del self.keys[item]

    def first(self) -> T | None:
        return self.items[0] if self.keys else None

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.keys)
