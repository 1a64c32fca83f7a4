"""One reader's share of a stream that does not split itself. Each reads all of it, and keeps every so many items."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from unstall import _torch
from unstall._doctor.recording.digests import loose_digest_of
from unstall._errors import UserCodeError, is_fatal
from unstall._rng.generators import comparable_state, controls_of, get_state, global_generators, set_state
from unstall._transport.messages import SourceDigest
from unstall._util import typed_json
from unstall._util.own_state import NoStateError, has_state, state_or_none
from unstall._util.user_calls import calls_user_code
from unstall._worker.streams.context import ReadingContext

_ITEMS_TO_SEE_DRAWS = 32  # a stream that has drawn nothing for so many is no longer given common draws


class ReaderShare(NamedTuple):
    """Which items one reader keeps."""

    first: int
    step: int  # the number of readers
    seed: int  # the same for all of them
    name: str  # tells this stream from others, in the same way for all of them
    spans_ranks: bool  # other ranks read it too, even if a trainer does the splitting between those

    @property
    def has_other_readers(self) -> bool:
        return self.step > 1 or self.spans_ranks


class _CommonDraws:
    """Gives a stream the same draws from the global generators in every reader, and leaves them as they were.

    Changing generators costs more than most items, so it goes on only for those that the first items drew from.
    """

    def __init__(self, seed: int) -> None:
        self._generators = global_generators()
        readers_states = self._states()
        for generator in self._generators:
            controls_of(generator).seed(seed)
        self._marks = list(map(comparable_state, self._generators))
        self._other_states = self._states()
        self._set(readers_states)

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def are_used(self) -> bool:
        return any(self._used())

    def keep_only_those_used(self) -> None:
        used = self._used()
        self._generators = list(itertools.compress(self._generators, used))
        self._marks = list(itertools.compress(self._marks, used))
        self._other_states = list(itertools.compress(self._other_states, used))

    def _used(self) -> list[bool]:
        with self:
            pairs = zip(self._generators, self._marks, strict=True)
            return [comparable_state(generator) != mark for generator, mark in pairs]

    def _swap(self) -> None:
        states = self._states()
        self._set(self._other_states)
        self._other_states = states

    def _states(self) -> list[Any]:
        return list(map(get_state, self._generators))

    def _set(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            set_state(generator, state)


class ShardIterator(Iterator[Any]):
    """One pass. It is not a generator, since it must go on after the transform has raised."""

    def __init__(
        self, stream: Any, transform: Callable[[Any], Any] | None, share: ReaderShare, context: ReadingContext | None
    ) -> None:
        self._stream = stream
        self._transform = transform
        self._share = share
        self._context = context
        self._position = 0  # how many items the stream has given
        self._has_ended = False
        self._digests: list[tuple[int, int]] = []  # the position and the digest of each item, until it is reported
        self._draws = _CommonDraws(share.seed) if share.has_other_readers else None
        self._has_seen_draws = False
        self._items: Iterator[Any] = self._call(iter, stream)

    def __next__(self) -> Any:
        skipped = 0
        while True:
            item = self._next_of_share()
            if self._transform is None:
                return item
            try:
                return self._apply(self._transform, item)
            except UserCodeError as caught:
                context = self._context
                max_skipped = None if context is None else context.max_skipped
                if context is None or max_skipped is None or skipped > max_skipped or is_fatal(caught.error):
                    error = caught.annotated()
                    break
                context.bad.append((self._position - 1, caught))
                skipped += 1
        raise error

    @calls_user_code("loading")
    def _apply(self, transform: Callable[[Any], Any], item: Any) -> Any:
        try:
            return transform(item)
        except Exception as error:
            raise UserCodeError(error, f"transforming item {self._position - 1} of the stream") from None

    def _next_of_share(self) -> Any:
        if self._has_ended:
            raise StopIteration
        try:
            item = self._call(self._read_to_own_item)
        except StopIteration:
            self._has_ended = True
            raise
        finally:
            if self._digests:
                self._report_digests()
        if self._draws is not None and not self._has_seen_draws and self._position >= _ITEMS_TO_SEE_DRAWS:
            self._has_seen_draws = True
            self._draws.keep_only_those_used()
            if not self._draws.are_used():
                self._draws = None
        return item

    @calls_user_code("loading")
    def _read_to_own_item(self) -> Any:
        first = self._share.first
        step = self._share.step
        while True:
            item = next(self._items)
            position = self._position
            self._position += 1
            is_power_of_two_or_zero = not position & (position - 1)
            if is_power_of_two_or_zero and self._share.has_other_readers:
                self._digests.append((position, loose_digest_of(item)))
            if position % step == first:
                return item

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the stream as if there were no other reader. One that splits itself among workers then gives all."""
        worker_info = _torch.swap_worker_info(None)
        try:
            if self._draws is None:
                return function(*arguments)
            with self._draws:
                return function(*arguments)
        finally:
            _torch.swap_worker_info(worker_info)

    def _has_drawn(self) -> bool:
        return self._draws is not None and self._draws.are_used()

    def _report_digests(self) -> None:
        if self._context is not None and self._context.compares_sources:
            share = self._share
            has_drawn = self._has_drawn()
            self._context.source_digests += [
                SourceDigest(share.name, position, digest, share.spans_ranks, has_drawn)
                for position, digest in self._digests
            ]
        self._digests = []

    def state_dict(self) -> dict[str, Any]:
        """The position, and the state of the stream's iterator. The stream's own state is that of the `Shard`."""
        iterator_has_state = has_state(self._items)
        # The common draws can be had again only from the start.
        if self._has_drawn() or not (iterator_has_state or has_state(self._stream)):
            raise NoStateError
        items: Any = self._items
        return {"position": self._position, "iterator": items.state_dict() if iterator_has_state else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
        if self._position >= _ITEMS_TO_SEE_DRAWS:
            self._draws = None
        items: Any = self._items
        if state["iterator"] is None:
            return
        is_loaded = items is self._stream and state_or_none(items) == typed_json.write(state["iterator"])
        if not is_loaded:
            items.load_state_dict(state["iterator"])
