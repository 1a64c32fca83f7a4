"""Loads the samples of one batch one by one, and deals with the bad ones as ``on_error`` says.

Here `batch` is the position of a batch in its task, and `position` is that of a sample in its batch. Replacements take
the positions after the last sample's. Negative positions are the special values of a thread status.
"""

import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

from unstall._config.settings import OnError
from unstall._errors import Raised, UserCodeError, is_fatal, name_index, name_indices
from unstall._inspect import batching
from unstall._rng.seeds import mix
from unstall._transport.messages import BatchSpec
from unstall._transport.status import AT_ONCE, AT_ONCE_AGAIN, BATCH, POSITION
from unstall._worker.fetching import fetch

_MAX_FAILED_REPLACEMENTS = 128  # for one bad sample

# What a call of the user's code is for. These words go into seeds, so "spare" must stay the word for a replacement.
Purpose = Literal["sample", "spare", "batch", "collate"]
# The bad samples of a batch: the key of each, with its error.
Bad = list[tuple[Any, UserCodeError]]
# For each batch and position at which workers have died, the text of the error to raise in place of loading there.
PoisonedPositions = dict[tuple[int, int], str]
# Called before each call of the dataset, with what its seed is made from: a purpose, a number and a key.
PrepareCall = Callable[[Purpose, int, Any], None]
# Loads one sample, given its position and its key.
_LoadOne = Callable[[int, Any], Any]


class Fetcher:
    """Calls the dataset for the samples of a batch, and skips or replaces those that fail.

    A worker makes one for each task, and the main process one for each batch. Its methods raise `UserCodeError` for
    an error of the dataset's that is not skipped.
    """

    __slots__ = ("_batched", "_dataset", "_on_error", "_poisoned", "_prepare_call", "_takes_batches", "_thread_status")

    def __init__(
        self,
        dataset: Any,
        batched: bool,
        on_error: OnError,
        thread_status: Any = None,
        prepare_call: PrepareCall | None = None,
        poisoned: PoisonedPositions | None = None,
        takes_batches: bool | None = None,
    ) -> None:
        """`takes_batches` says whether to call ``__getitems__``. If it is not given, the dataset is looked at."""
        if thread_status is None:
            thread_status = [0, 0, 0]  # which nobody reads
        if takes_batches is None:
            takes_batches = batched and batching.takes_batches(dataset)
        self._dataset = dataset
        self._batched = batched
        self._on_error = on_error
        self._thread_status = thread_status
        self._prepare_call = prepare_call
        self._poisoned = poisoned
        self._takes_batches = takes_batches

    def enter(self, batch: int, position: int, name_keys: Callable[[Any], str], keys: Any) -> None:
        """Show in the thread's status where the worker is about to work, and raise if that position is poisoned.

        `name_keys` puts `keys` into words for the error. That is slow, so it is called only then.
        """
        self._thread_status[BATCH] = batch
        self._thread_status[POSITION] = position
        if not self._poisoned:
            return
        reason = self._poisoned.get((batch, position))
        if reason:
            raise UserCodeError(RuntimeError(reason), f"loading {name_keys(keys)}")

    def load(
        self, spec: BatchSpec, batch: int, preloaded: Sequence[Any] | None, bad: Bad, singly: bool = False
    ) -> tuple[Any, Any]:
        """Return what ``collate_fn`` is to be given, and the keys of those samples. Bad samples are added to `bad`.

        `preloaded` is what has been loaded elsewhere: a result for each sample, or one result of ``__getitems__`` if
        the dataset has that method. `singly` says that there is one for each sample even so.
        """
        if self._takes_batches and not singly:
            return self._load_with_getitems(spec, batch, preloaded, bad)
        keys = spec.keys if self._batched else [spec.keys]

        def load_one(position: int, key: Any) -> Any:
            return self.load_sample(spec, batch, position, key, preloaded, is_replacement=position >= len(keys))

        if self._on_error == "raise":
            samples = [load_one(position, key) for position, key in enumerate(keys)]
            used_keys = keys
        else:
            samples, used_keys = self._skip_or_replace(spec, list(keys), load_one, bad)
        if self._batched:
            return samples, used_keys
        return samples[0], used_keys[0]

    def load_sample(
        self,
        spec: BatchSpec,
        batch: int,
        position: int,
        key: Any,
        preloaded: Sequence[Any] | None,
        is_replacement: bool = False,
    ) -> Any:
        """Return one sample, from `preloaded` if there is one. A replacement is never preloaded."""
        if preloaded is not None and not is_replacement:
            self.enter(batch, position, name_index, key)
            return _value_of(preloaded[position])
        if self._prepare_call is not None:
            if is_replacement:
                self._prepare_call("spare", mix(spec.number, position), key)
            else:
                self._prepare_call("sample", spec.offset + position, key)
        self.enter(batch, position, name_index, key)
        return fetch.load_sample(self._dataset, key)

    def load_at_once(
        self, spec: BatchSpec, batch: int, position: int, keys: Any, preloaded: Sequence[Any] | None = None
    ) -> Any:
        """Return the result of one call of ``__getitems__``. With `preloaded`, that is its only item."""
        if preloaded is not None:
            self.enter(batch, position, name_indices, keys)
            return _value_of(preloaded[0])
        if self._prepare_call is not None:
            self._prepare_call("batch", spec.number, None)
        self.enter(batch, position, name_indices, keys)
        return fetch.load_at_once(self._dataset, keys)

    def _load_with_getitems(
        self, spec: BatchSpec, batch: int, preloaded: Sequence[Any] | None, bad: Bad
    ) -> tuple[Any, Any]:
        try:
            return self.load_at_once(spec, batch, AT_ONCE, spec.keys, preloaded), spec.keys
        except UserCodeError as caught:
            if self._on_error == "raise" or is_fatal(caught.error):
                raise

        def load_one(position: int, key: Any) -> Any:
            return self.load_at_once(spec, batch, position, [key])

        # Only loading the samples singly shows which are bad. The good ones are then loaded together again.
        _, good_keys = self._skip_or_replace(spec, list(spec.keys), load_one, bad)
        return self.load_at_once(spec, batch, AT_ONCE_AGAIN, good_keys), good_keys

    def _skip_or_replace(
        self, spec: BatchSpec, keys: list[Any], load_one: _LoadOne, bad: Bad
    ) -> tuple[list[Any], list[Any]]:
        """Load each key, and return the samples that are to make up the batch, and their keys."""
        loaded: list[tuple[Any, Any] | None] = []  # each sample with its key; None for a bad one
        for position, key in enumerate(keys):
            try:
                loaded.append((load_one(position, key), key))
            except UserCodeError as caught:
                if is_fatal(caught.error):
                    raise
                bad.append((key, caught))
                loaded.append(None)
        good = [pair for pair in loaded if pair is not None]
        # Skipping must not leave a batch empty, so one that has no good sample is filled with replacements too.
        if bad and (self._on_error == "replace" or not good):
            replacements = _Replacements(spec, [key for _, key in good], len(keys), load_one, bad)
            good = [replacements.take() if pair is None else pair for pair in loaded]
        samples = [sample for sample, _ in good]
        used_keys = [key for _, key in good]
        return samples, used_keys


class _Replacements:
    """Finds replacements for the bad samples of one batch, and lasts while that batch is loaded.

    It tries the keys from other batches first, and then the batch's own good ones, each in an order that follows
    from the seed.
    """

    def __init__(self, spec: BatchSpec, good_keys: list[Any], batch_size: int, load_one: _LoadOne, bad: Bad) -> None:
        generator = random.Random(mix(spec.seed, spec.number))
        self._candidates = deque(generator.sample(spec.replacements, len(spec.replacements)))
        self._candidates.extend(generator.sample(good_keys, len(good_keys)))
        self._next_position = batch_size
        self._load_one = load_one
        self._bad = bad

    def take(self) -> tuple[Any, Any]:
        """Return a good sample and its key. It raises if the candidates run out, or if too many of them fail."""
        for _ in range(_MAX_FAILED_REPLACEMENTS):
            if not self._candidates:
                break
            key = self._candidates.popleft()
            position = self._next_position
            self._next_position += 1
            try:
                sample = self._load_one(position, key)
            except UserCodeError as caught:
                if is_fatal(caught.error):
                    raise
                continue
            self._candidates.append(key)  # it can serve again once the others have had their turn
            return sample, key
        key, first = self._bad[0]
        error = RuntimeError(f"No good sample was found to replace {name_index(key)}, which raised {first.error!r}")
        error.__cause__ = first.error
        raise UserCodeError(error, "replacing bad samples")


def _value_of(result: Any) -> Any:
    """Return what was loaded elsewhere, or raise the error that loading it raised."""
    if type(result) is Raised:
        raise result.error
    return result
