"""Reads a sampler's iterator, and numbers the batches that it yields.

A batch's *keys* are what the sampler yields for it: a list of dataset indices, or one index if there is no batching.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from unstall._config.settings import Settings
from unstall._rng.seeds import mix
from unstall._sampling import distributed
from unstall._transport.messages import BatchSpec

_REMEMBERED_BATCHES = 64  # bad samples are replaced from these

# A reader's count, offset, first keys and last keys. It is a plain tuple because one is made for each batch.
ReaderProgress = tuple[int, int, Any, Any]


class BatchRequest:
    """One batch that a sampler asked for, or the exception that it raised instead.

    A cursor holds it from its reading to its delivery. A predictor makes them too, from a copy of the sampler.
    """

    __slots__ = ("earlier", "error", "keys", "number", "offset", "size", "wide_replacements")

    def __init__(self, number: int, offset: int, keys: Any, size: int, error: Exception | None = None) -> None:
        self.number = number  # how many batches come before it in the pass
        self.offset = offset  # how many samples do
        self.keys = keys
        self.size = size
        self.error = error
        self.earlier: Sequence[list[Any]] = ()  # the keys of the batches just before it, unless on_error is "raise"
        self.wide_replacements: list[Any] | None = None  # see `SamplerCursor.widen_replacements`

    def batch_spec(self, seed: int) -> BatchSpec:
        """Describe the batch for a task, with keys that may take the place of bad samples.

        Those are the keys of one earlier batch, which the pass's `seed` chooses.
        """
        replacements: Sequence[Any] = ()
        if self.wide_replacements is not None:
            replacements = self.wide_replacements
        elif self.earlier:
            replacements = self.earlier[mix(seed, self.number) % len(self.earlier)]
        return BatchSpec(self.number, self.offset, self.keys, replacements, seed)


def same_keys(one: Any, other: Any) -> bool:
    """Return whether two batches have equal keys. Keys that ``==`` cannot decide on count as different."""
    try:
        return one is other or bool(one == other)
    except (ValueError, RuntimeError):  # keys that are arrays
        return False


class SamplerReader:
    """Turns what one iterator of a sampler yields into requests. A cursor or a predictor has one for each pass.

    Ctrl-C may land after the sampler has given a batch and before the caller has stored it. So each `read` stays
    unconfirmed until `confirm`, and `recover` can tell whether indices were lost.
    """

    def __init__(
        self,
        source: Iterator[Any],
        settings: Settings,
        start: ReaderProgress = (0, 0, None, None),
        is_whole_order: bool = True,
    ) -> None:
        """`start` is where the source stands. Without `is_whole_order`, it gives what is left of a pass, unpadded."""
        # The batches and the samples that have been read, and the keys of the first and the last batch.
        self.count, self._offset, self.first_keys, self.last_keys = start
        if is_whole_order and distributed.padded_samples(settings):
            source = distributed.without_padding(source, settings, self._offset)
        self.is_lost = False  # an interruption has cost indices
        self._source = source
        self._batched = settings.batched
        self._unconfirmed: ReaderProgress | None = None  # from before a reading whose result may not have been stored
        self._peeked: deque[Any] = deque()  # keys, and perhaps at the end what the sampler raised
        self._earlier: deque[list[Any]] | None = None
        if settings.on_error != "raise":
            self._earlier = deque(maxlen=_REMEMBERED_BATCHES)

    def read(self) -> BatchRequest | None:
        """Return the next batch, or None at the end. Call `confirm` once the result is stored."""
        self._unconfirmed = self.progress()
        try:
            keys = self._peeked.popleft() if self._peeked else self._next_keys()
            if isinstance(keys, Exception):
                raise keys
        except StopIteration:
            return None
        size = len(keys) if self._batched else 1
        request = BatchRequest(self.count, self._offset, keys, size)
        if not self.count:
            self.first_keys = keys
        if self._earlier is not None:
            request.earlier = tuple(self._earlier)
            self._earlier.append(self.as_list(keys))
        self.last_keys = keys
        self.count += 1
        self._offset += size
        return request

    def confirm(self) -> None:
        """Note that the result of the latest `read` is safely stored."""
        self._unconfirmed = None

    def recover(self) -> None:
        """After an interruption, undo an unconfirmed reading, if there is one, and refuse to read further.

        Such a reading has dropped indices, or has ended the Python generator that the sampler yields from.
        """
        if self._unconfirmed is not None:
            self.count, self._offset, self.first_keys, self.last_keys = self._unconfirmed
            self.is_lost = True
            self._peeked = deque()
            self.confirm()

    def peek(self) -> Iterator[Any]:
        """Yield the keys of the batches that `read` will give. The sampler is read only as far as these are."""
        for position in itertools.count():
            if position == len(self._peeked):
                self._unconfirmed = self.progress()
                try:
                    self._peeked.append(self._next_keys())
                except Exception as error:  # StopIteration too. `read` raises it in its turn
                    self._peeked.append(error)
                self.confirm()
            if isinstance(self._peeked[position], Exception):
                return
            yield self._peeked[position]

    @property
    def has_peeked(self) -> bool:
        """Whether the sampler has given more batches than have been read."""
        return bool(self._peeked)

    def as_list(self, keys: Any) -> list[Any]:
        """Return a batch's keys as a new list of indices, with or without batching."""
        return list(keys) if self._batched else [keys]

    def progress(self) -> ReaderProgress:
        return self.count, self._offset, self.first_keys, self.last_keys

    def _next_keys(self) -> Any:
        if self.is_lost:
            raise RuntimeError(
                "Ctrl-C interrupted the sampler, so this pass cannot be finished. Iterate over the loader again to "
                "begin a new one, or load a state_dict() that was taken after the interruption."
            )
        keys = next(self._source)
        # A list is copied because some samplers refill one list. Keys with no length are an iterator.
        if self._batched and (type(keys) is list or not hasattr(keys, "__len__")):
            return list(keys)
        return keys
