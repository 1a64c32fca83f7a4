"""Numbers the batches that a sampler yields."""

from collections.abc import Iterator
from typing import Any

from unstall._settings import Settings


class Request:
    """One batch that a sampler asked for, or the exception that it raised instead."""

    __slots__ = ("error", "keys", "number", "offset", "size")

    def __init__(self, number: int, offset: int, keys: Any, size: int, error: Exception | None = None) -> None:
        self.number = number
        self.offset = offset  # how many samples come before it in the lap
        self.keys = keys
        self.size = size
        self.error = error


class Reader:
    def __init__(self, source: Iterator[Any], settings: Settings) -> None:
        self.count = 0
        self.first_keys: Any = None
        self.last_keys: Any = None
        self._source, self._batched = source, settings.batched
        self._offset = 0

    def read(self) -> Request | None:
        try:
            keys = next(self._source)
        except StopIteration:
            return None
        size = 1
        if self._batched:
            if type(keys) is list or not hasattr(keys, "__len__"):  # some samplers refill one list
                keys = list(keys)
            size = len(keys)
        request = Request(self.count, self._offset, keys, size)
        if not self.count:
            self.first_keys = keys
        self.last_keys = keys
        self.count += 1
        self._offset += size
        return request
