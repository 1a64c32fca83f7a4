"""What ``iter(wrapper)`` returns, and the running state that the passes share."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from time import perf_counter
from typing import Any

from torch.utils.data import DistributedSampler

from unstall._doctor.recording.events import Events
from unstall._errors import warn_user
from unstall._inspect.kinds import NotInspected
from unstall._prefetch.background import GRACE_SECONDS, Background, Setting
from unstall._prefetch.buffer import Buffer, BufferPosition
from unstall._prefetch.source import Source
from unstall._prefetch.trail import SourcePass
from unstall._sampling.samplers import layers
from unstall._transport.device.transfer import Transfer, Transfers

# Dropping a wrapper waits only as long as an idle thread needs to end. A busy one ends when its call returns.
_DROP_SECONDS = 0.05
_TAKEN_OVER = "A newer iterator has taken over this source, which can serve only one at a time."


class PrefetchState(NotInspected):
    """Owns the thread, which ends once the wrapper and its iterators are gone."""

    def __init__(self, iterable: Iterable[Any], depth: int, copies: bool) -> None:
        self.owner = os.getpid()
        self.lock = threading.RLock()
        self.events, self.transfers = Events(), Transfers()
        self.source, self._depth = Source(iterable, copies, self.events), depth
        self.shared: Buffer | None = None  # of a source that is its own iterator: the next pass may go on with it
        self._shared_epochs: list[int] = []
        self._set_epoch_calls = 0
        self._passes: weakref.WeakSet[PrefetchIterator] = weakref.WeakSet()
        self._background: Background | None = None

    def begin(self, transfer: Transfer | None) -> "PrefetchIterator":
        with self.lock:
            last = self.source.trail.source_pass
            if last is not None:
                self._take_over()
            self._follow(Setting.here())
            buffer = self.shared
            if buffer is not None and self._goes_on(buffer):
                buffer.fill(self.background())
            else:
                buffer = self.open()
            if last is not None and last.length is None:
                self._warn_of_gap(last, buffer.source_pass)
            self._passes.add(new := PrefetchIterator(self, buffer, transfer))
            return new

    def open(self) -> Buffer:
        """The consumer waits meanwhile, so whatever the source's ``__iter__`` draws or raises, it does so in order."""
        background, self.shared = self.background(), None
        try:
            source_pass = background.submit(functools.partial(self.source.open, lambda: background.stopping)).result()
        except CancelledError:
            if not background.stopping:
                raise
            raise RuntimeError("unstall.prefetch was closed while a pass was beginning.") from None
        buffer = Buffer(self.source, source_pass, self._depth)
        if source_pass.is_source:
            self.shared, self._shared_epochs = buffer, self.epochs()
        buffer.fill(background)
        return buffer

    def background(self) -> Background:
        if self._background is None or self._background.stopping:
            self._background = Background(Setting.here(), after=self._background)
            self.source.trail.reader, self.source.trail.background = weakref.ref(self), self._background
        return self._background

    def abandon(self, buffer: Buffer | None) -> None:
        if buffer is not None and not buffer.source_pass.is_source and self._background is not None:
            self._background.clean_up(buffer.source_pass.end)

    def set_epoch(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._set_epoch_calls += 1
        return method(*args, **kwargs)

    def epochs(self) -> list[int]:
        """It changes only by a call to ``set_epoch``: samplers that may advance their own epoch are left out."""
        stock = DistributedSampler.__iter__
        samplers = [one for one in layers(self.source.iterable) if getattr(type(one), "__iter__", None) is stock]
        return [self._set_epoch_calls, *(one.epoch for one in samplers)]

    def close(self) -> None:
        """It takes no lock, since another thread may be waiting for a batch."""
        self._retire("This iterator's unstall.prefetch was closed in the middle of the pass.")
        if self._background is not None:
            self._background.stop(GRACE_SECONDS)
        self.transfers.close()

    def __del__(self, getpid: Any = os.getpid) -> None:
        if self._background is not None and not self._background.stopping and self.owner == getpid():
            self._background.stop(_DROP_SECONDS)

    def _take_over(self) -> None:
        """From this wrapper's last pass, or from another wrapper, whose thread must leave the source first."""
        trail = self.source.trail
        assert trail.reader is not None
        assert trail.background is not None
        if (holder := trail.reader()) is not None:
            holder._retire(_TAKEN_OVER)
        if holder is not self:
            trail.background.stop(0)
            self._background, self.shared = trail.background, None

    def _warn_of_gap(self, last: SourcePass, source_pass: SourcePass) -> None:
        """An unsized iterator cannot be drained, and nothing tells whether it has been rewound."""
        name = type(self.source.iterable).__name__
        if source_pass is not last and last.pulled > last.taken:
            text = (
                f"An earlier unstall.prefetch had read {last.pulled - last.taken} more batches from this {name} than "
                "it delivered. Unless that has been rewound, they are lost. Keep one wrapper for all epochs."
            )
        elif source_pass is last and source_pass.taken and self.source.may_rewind():
            text = (
                f"unstall.prefetch goes on where it left this {name}, which is its own iterator and has no length, "
                "without calling its __iter__. To begin anew, give it a __len__, or make its __iter__ a generator."
            )
        else:
            return
        warn_user(text)

    def _follow(self, setting: Setting) -> None:
        """The thread takes its setting once: a generator may have changed it for itself, as with ``no_grad``."""
        if self._background is not None and self._background.setting != setting:
            with contextlib.suppress(CancelledError):
                self._background.submit(lambda: None).result()
            self._background.stop(0)

    def _goes_on(self, buffer: Buffer) -> bool:
        """An unsized iterator may have no end to drain to, and a pass that gave nothing is still whole."""
        if buffer.source_pass.length is None:
            return not buffer.ended
        return not (buffer.ended or buffer.source_pass.taken) and self._shared_epochs == self.epochs()

    def _retire(self, reason: str) -> None:
        for old in list(self._passes):
            old.retire(reason)
        self._passes.clear()


class PrefetchIterator(Iterator[Any], NotInspected):
    """Not a generator, since iteration can go on after an exception."""

    def __init__(self, reader: PrefetchState, buffer: Buffer, transfer: Transfer | None) -> None:
        self._reader, self._transfer = reader, transfer
        self._buffer: Buffer | None = buffer
        self._epochs = reader.epochs()
        self._begun = False
        self._refusal: str | None = None

    def __next__(self) -> Any:
        """A signal's handler can raise at any instant. So nothing stands between the `try` and the return."""
        had_begun = self._begun
        places: list[BufferPosition] = []
        try:
            return self._next(places)
        except Exception:
            places.clear()  # the traceback would hold the slot, and that holds the error
            raise
        except BaseException as interruption:
            with self._reader.lock:
                self._begun = had_begun
                if places:
                    places.pop().rewind(interruption)
            raise

    def _next(self, places: list[BufferPosition]) -> Any:
        """Adds the buffer's place to `places`, ahead of any change to it."""
        reader, asked = self._reader, perf_counter()
        if reader.owner != os.getpid():
            raise RuntimeError("This iterator's thread belongs to the process that made it. Call iter() again.")
        with reader.lock:
            try:
                batch = self._take(places) if self._begun else self._take_first(places)
            except StopIteration:
                reader.events.ended(asked, perf_counter())
                raise
        reader.events.delivered(asked, perf_counter())
        return batch

    def retire(self, reason: str) -> None:
        if self._buffer is not None and not self._buffer.ended:
            self._refusal = f"{reason} Iterate over the wrapper again to begin a new pass."
        self._reader.abandon(self._buffer)
        self._buffer = None

    def __del__(self) -> None:
        self._reader.abandon(self._buffer)

    def _take_first(self, places: list[BufferPosition]) -> Any:
        reader, buffer = self._reader, self._buffer
        if buffer is None:
            return self._take(places)
        # Lightning calls set_epoch after iter() when it resumes.
        if self._epochs != reader.epochs() and not (buffer.source_pass.is_source and buffer.source_pass.length is None):
            reader.abandon(buffer)
            self._buffer, self._epochs = reader.open(), reader.epochs()
        try:
            return self._take(places)
        except StopIteration:
            if not (buffer.source_pass.taken or buffer.source_pass.begins_midway):
                raise
        # The last pass was left just before its end, which is not the end of this one.
        self._buffer = reader.open()
        return self._take(places)

    def _take(self, places: list[BufferPosition]) -> Any:
        while True:
            buffer = self._buffer
            if self._refusal is not None:
                raise RuntimeError(self._refusal)
            if buffer is None or buffer.ended:
                raise StopIteration
            background = self._reader.background()
            buffer.fill(background)
            if buffer.wait():
                break
        self._begun = True
        places.append(buffer.place())
        try:
            batch = buffer.take(self._transfer)
        finally:
            if not buffer.ended:
                buffer.fill(background)
        if self._transfer is not None:
            buffer.move_ahead(self._transfer)
        return batch
