"""A bounded cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Keeps the `size` values that were used last. Threads may share it, and a pickled copy starts empty.

    Unlike `functools.lru_cache`, it takes a key apart from the arguments, which are arrays and cannot be hashed.
    """

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def __reduce__(self) -> tuple:
        return Cache, (self._size,)

    def get(self, key: Hashable | None, compute: Callable[[], Value]) -> Value:
        """The value for `key`, which must determine it in full. Nothing is kept under a key of None."""
        with self._lock:
            if (found := self._values.get(key)) is not None:
                self._values.move_to_end(key)
                return found
        value = compute()
        if key is not None:
            with self._lock:
                self._values[key] = value
                if len(self._values) > self._size:
                    self._values.popitem(last=False)
        return value

    def values(self) -> list[Value]:
        """The latest first."""
        with self._lock:
            return list(reversed(self._values.values()))
