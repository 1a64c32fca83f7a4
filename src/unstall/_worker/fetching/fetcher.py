"""Loads the samples of one batch one by one, and deals with the bad ones as ``on_error`` says."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

from unstall._config.settings import OnError
from unstall._errors import Raised, UserCodeError, is_fatal, name_index, name_indices
from unstall._rng.seeds import mix
from unstall._transport.messages import BatchSpec
from unstall._transport.status import AT_ONCE, AT_ONCE_AGAIN, BATCH, POSITION
from unstall._worker.fetching import fetch

_MOST_FAILED_SPARES = 128

Purpose = Literal["sample", "spare", "batch", "collate"]
Bad = list[tuple[Any, UserCodeError]]
Prepare = Callable[[Purpose, int, Any], None]  # called with what a seed is made from: a purpose, a place and a key


class Fetcher:
    def __init__(
        self, dataset: Any, batched: bool, on_error: OnError, thread_status: Any = None, prepare: Prepare | None = None
    ) -> None:
        self._dataset, self._batched, self._on_error, self._prepare = dataset, batched, on_error, prepare
        self._thread_status = [0, 0, 0] if thread_status is None else thread_status
        self.takes_batches = batched and fetch.takes_batches(dataset)
        self.poisoned: dict[tuple[int, int], str] = {}  # by batch and place, what has killed workers

    def visit(self, batch: int, place: int, doing: Callable[[Any], str], what: Any) -> None:
        """Show where the worker is, unless it must not go there again."""
        self._thread_status[BATCH], self._thread_status[POSITION] = batch, place
        if self.poisoned and (text := self.poisoned.get((batch, place))):
            raise UserCodeError(RuntimeError(text), f"loading {doing(what)}")

    def load(
        self, wanted: BatchSpec, batch: int, given: Sequence[Any] | None, bad: Bad, singly: bool = False
    ) -> tuple[Any, Any]:
        """What ``collate_fn`` is to get, and its keys. `given` is what has been loaded elsewhere, perhaps `singly`."""
        if self.takes_batches and not singly:
            return self._load_at_once(wanted, batch, given, bad)
        keys = wanted.keys if self._batched else [wanted.keys]

        def load(place: int, key: Any) -> Any:
            return self.sample(wanted, batch, place, key, given, spare=place >= len(keys))

        if self._on_error == "raise":
            samples, used = [load(place, key) for place, key in enumerate(keys)], keys
        else:
            samples, used = self._mend(wanted, list(keys), load, bad)
        return (samples, used) if self._batched else (samples[0], used[0])

    def sample(
        self, wanted: BatchSpec, batch: int, place: int, key: Any, given: Sequence[Any] | None, spare: bool = False
    ) -> Any:
        if given is not None and not spare:
            self.visit(batch, place, name_index, key)
            return _unwrap(given[place])
        if self._prepare is not None and spare:
            self._prepare("spare", mix(wanted.number, place), key)
        elif self._prepare is not None:
            self._prepare("sample", wanted.offset + place, key)
        self.visit(batch, place, name_index, key)
        return fetch.load_sample(self._dataset, key)

    def at_once(self, wanted: BatchSpec, batch: int, place: int, keys: Any, given: Sequence[Any] | None = None) -> Any:
        if self._prepare is not None and given is None:
            self._prepare("batch", wanted.number, None)
        self.visit(batch, place, name_indices, keys)
        return fetch.load_at_once(self._dataset, keys) if given is None else _unwrap(given[0])

    def _load_at_once(self, wanted: BatchSpec, batch: int, given: Sequence[Any] | None, bad: Bad) -> tuple[Any, Any]:
        try:
            return self.at_once(wanted, batch, AT_ONCE, wanted.keys, given), wanted.keys
        except UserCodeError as caught:
            if self._on_error == "raise" or is_fatal(caught.error):
                raise
        # Only loading the samples singly shows which are bad.
        _, keys = self._mend(wanted, list(wanted.keys), lambda at, key: self.at_once(wanted, batch, at, [key]), bad)
        return self.at_once(wanted, batch, AT_ONCE_AGAIN, keys), keys

    def _mend(
        self, wanted: BatchSpec, keys: list[Any], load: Callable[[int, Any], Any], bad: Bad
    ) -> tuple[list[Any], list[Any]]:
        loaded: list[tuple[Any, Any] | None] = []
        for place, key in enumerate(keys):
            try:
                loaded.append((load(place, key), key))
            except UserCodeError as caught:
                if is_fatal(caught.error):
                    raise
                bad.append((key, caught))
                loaded.append(None)
        good = [pair for pair in loaded if pair is not None]
        if bad and (self._on_error == "replace" or not good):
            replacements = _Replacements(wanted, [key for _, key in good], len(keys), load, bad)
            good = [pair or replacements.take() for pair in loaded]
        return [sample for sample, _ in good], [key for _, key in good]


class _Replacements:
    """Samples of other batches come first, in an order that follows from the seed; then the batch's own good ones."""

    def __init__(self, wanted: BatchSpec, own: list[Any], size: int, load: Callable[[int, Any], Any], bad: Bad) -> None:
        draw = random.Random(mix(wanted.seed, wanted.number))
        self._keys = deque(key for keys in (wanted.replacements, own) for key in draw.sample(keys, len(keys)))
        self._place, self._load, self._bad = size, load, bad

    def take(self) -> tuple[Any, Any]:
        for _ in range(_MOST_FAILED_SPARES):
            if not self._keys:
                break
            key, self._place = self._keys.popleft(), self._place + 1
            try:
                sample = self._load(self._place - 1, key)
            except UserCodeError as caught:
                if is_fatal(caught.error):
                    raise
                continue
            self._keys.append(key)
            return sample, key
        key, first = self._bad[0]
        error = RuntimeError(f"No good sample was found to replace {name_index(key)}, which raised {first.error!r}")
        error.__cause__ = first.error
        raise UserCodeError(error, "replacing bad samples")


def _unwrap(result: Any) -> Any:
    if type(result) is Raised:
        raise result.error
    return result
