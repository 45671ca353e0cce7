"""A bounded mapping that evicts the least recently used entry."""

from collections import OrderedDict
from collections.abc import Hashable

from nnjit.support.locks import create_fork_safe_lock


class LruCache[Key: Hashable, Item]:
    """Thread-safe. The lock is never held while an item is computed."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Key, Item] = OrderedDict()
        self._lock = create_fork_safe_lock()

    def get(self, key: Key) -> Item | None:
        with self._lock:
            if (item := self._items.get(key)) is not None:
                self._items.move_to_end(key)
            return item

    def put(self, key: Key, item: Item) -> None:
        with self._lock:
            self._items[key] = item
            self._items.move_to_end(key)
            if len(self._items) > self._capacity:
                self._items.popitem(last=False)

    def values(self) -> list[Item]:
        with self._lock:
            return list(self._items.values())

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
