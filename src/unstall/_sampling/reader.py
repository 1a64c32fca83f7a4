"""Numbers the batches that a sampler yields."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from unstall._config.settings import Settings
from unstall._rng.seeds import mix
from unstall._transport.messages import BatchSpec

_REMEMBERED_BATCHES = 64  # bad samples are replaced from these

_Mark = tuple[int, int, Any, Any]  # a reader's count, offset, first keys and last keys


class BatchRequest:
    """One batch that a sampler asked for, or the exception that it raised instead."""

    __slots__ = ("earlier", "error", "keys", "number", "offset", "size", "wide_replacements")

    def __init__(self, number: int, offset: int, keys: Any, size: int, error: Exception | None = None) -> None:
        self.number = number
        self.offset = offset  # how many samples come before it in the lap
        self.keys = keys
        self.size = size
        self.error = error
        self.earlier: Sequence[list[Any]] = ()  # the keys of the batches before it, unless errors are raised
        self.wide_replacements: list[Any] | None = None  # see `Order.widen_replacements`

    def wanted(self, seed: int) -> BatchSpec:
        """As a task names it, with keys that may take the place of bad samples."""
        replacements: Sequence[Any] | None = self.wide_replacements
        if replacements is None:
            replacements = self.earlier[mix(seed, self.number) % len(self.earlier)] if self.earlier else ()
        return BatchSpec(self.number, self.offset, self.keys, replacements, seed)


def same_keys(one: Any, other: Any) -> bool:
    try:
        return one is other or bool(one == other)
    except (ValueError, RuntimeError):  # keys that are arrays
        return False


class SamplerReader:
    def __init__(self, source: Iterator[Any], settings: Settings) -> None:
        self.count = 0
        self.first_keys: Any = None
        self.last_keys: Any = None
        self._source, self._batched = source, settings.batched
        self._offset = 0
        self._unconfirmed: _Mark | None = None  # from before a reading whose result may not have been stored
        self.is_lost = False  # an interruption has cost indices
        self._peeked: deque[Any] = deque()  # keys, and perhaps at the end what the sampler raised
        self._earlier = None if settings.on_error == "raise" else deque[list[Any]](maxlen=_REMEMBERED_BATCHES)

    def read(self) -> BatchRequest | None:
        """Call `confirm` once the result is stored."""
        self._unconfirmed = self._mark()
        try:
            keys = self._peeked.popleft() if self._peeked else self._next()
            if isinstance(keys, Exception):
                raise keys
        except StopIteration:
            return None
        request = BatchRequest(self.count, self._offset, keys, len(keys) if self._batched else 1)
        if not self.count:
            self.first_keys = keys
        if self._earlier is not None:
            request.earlier = tuple(self._earlier)
            self._earlier.append(self.as_list(keys))
        self.last_keys = keys
        self.count += 1
        self._offset += request.size
        return request

    def confirm(self) -> None:
        self._unconfirmed = None

    def recover(self) -> None:
        """After an interruption. One that fell into a reading has dropped indices, or ended the sampler's generator."""
        if self._unconfirmed is not None:
            self.count, self._offset, self.first_keys, self.last_keys = self._unconfirmed
            self.is_lost = True
            self._peeked = deque()
            self.confirm()

    def peek(self) -> Iterator[Any]:
        """The keys of the batches that `read` will give. The sampler is read only as far as these are."""
        for place in itertools.count():
            if place == len(self._peeked):
                self._unconfirmed = self._mark()
                try:
                    self._peeked.append(self._next())
                except Exception as error:
                    self._peeked.append(error)
                self.confirm()
            if isinstance(self._peeked[place], Exception):
                return
            yield self._peeked[place]

    def as_list(self, keys: Any) -> list[Any]:
        return list(keys) if self._batched else [keys]

    def _mark(self) -> _Mark:
        return self.count, self._offset, self.first_keys, self.last_keys

    def _next(self) -> Any:
        if self.is_lost:
            raise RuntimeError(
                "Ctrl-C interrupted the sampler, so this pass cannot be finished. Iterate over the loader again to "
                "begin a new one, or load a state_dict() that was taken after the interruption."
            )
        keys = next(self._source)
        if self._batched and (type(keys) is list or not hasattr(keys, "__len__")):  # some samplers refill one list
            return list(keys)
        return keys
