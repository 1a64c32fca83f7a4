"""What ``iter(wrapper)`` returns."""

import os
from collections.abc import Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

from unstall._inspect.kinds import NotInspected
from unstall._prefetch.buffer import BufferPosition, PrefetchBuffer
from unstall._transport.device.transfer import Transfer

if TYPE_CHECKING:
    from unstall._prefetch.state import PrefetchState


class PrefetchIterator(Iterator[Any], NotInspected):
    """Delivers the batches of one pass. The user owns it, and it keeps the wrapper's state and thread alive.

    It is not a generator, since iteration can go on after an exception.
    """

    def __init__(self, state: "PrefetchState", buffer: PrefetchBuffer, transfer: Transfer | None) -> None:
        self._state = state
        self._transfer = transfer
        self._buffer: PrefetchBuffer | None = buffer  # None once the iterator is invalidated
        self._epochs = state.epochs()
        self._has_begun = False
        self._error_text: str | None = None  # what every ``next()`` raises, if it was invalidated before its end

    def __next__(self) -> Any:
        # A signal's handler can raise at any instant, and must lose no batch. So nothing stands between the `try` and
        # the return, and an interruption puts the buffer back to where it was.
        had_begun = self._has_begun
        undo_log: list[BufferPosition] = []
        try:
            return self._next(undo_log)
        except Exception:
            undo_log.clear()  # it holds the error, whose traceback holds this frame: that would be a cycle
            raise
        except BaseException as interruption:
            with self._state.lock:
                self._has_begun = had_begun
                if undo_log:
                    undo_log.pop().rewind(interruption)
            raise

    def invalidate(self, reason: str) -> None:
        """End this pass. Unless it had ended already, each later ``next()`` raises an error that gives `reason`."""
        if self._buffer is not None and not self._buffer.ended:
            self._error_text = f"{reason} Iterate over the wrapper again to begin a new pass."
        self._state.abandon(self._buffer)
        self._buffer = None

    def __del__(self) -> None:
        self._state.abandon(self._buffer)

    def _next(self, undo_log: list[BufferPosition]) -> Any:
        """Take a batch under the lock, and record the wait for the report."""
        state = self._state
        asked_at = perf_counter()
        if state.owner_pid != os.getpid():
            raise RuntimeError("This iterator's thread belongs to the process that made it. Call iter() again.")
        with state.lock:
            try:
                batch = self._take(undo_log) if self._has_begun else self._take_first(undo_log)
            except StopIteration:
                state.events.ended(asked_at, perf_counter())
                raise
        state.events.delivered(asked_at, perf_counter())
        return batch

    def _take_first(self, undo_log: list[BufferPosition]) -> Any:
        """Like `_take`, but it begins the pass anew where the buffer from ``iter()`` turns out to be the wrong one."""
        state = self._state
        buffer = self._buffer
        if buffer is None:
            return self._take(undo_log)
        source_pass = buffer.source_pass

        # Lightning calls set_epoch after iter() when it resumes.
        is_unsized_iterator = source_pass.is_own_iterator and source_pass.length is None  # it cannot be begun anew
        if self._epochs != state.epochs() and not is_unsized_iterator:
            state.abandon(buffer)
            new_buffer = state.open_buffer()
            new_epochs = state.epochs()
            self._buffer = new_buffer
            self._epochs = new_epochs

        try:
            return self._take(undo_log)
        except StopIteration:
            continues_last_pass = source_pass.batches_taken > 0 or source_pass.begins_midway
            if not continues_last_pass:
                raise
        # The last pass was left just before its end, which is not the end of this one.
        self._buffer = state.open_buffer()
        return self._take(undo_log)

    def _take(self, undo_log: list[BufferPosition]) -> Any:
        """Wait for the next batch and take it. The buffer's position is added to `undo_log` before it changes."""
        while True:
            buffer = self._buffer
            if self._error_text is not None:
                raise RuntimeError(self._error_text)
            if buffer is None or buffer.ended:
                raise StopIteration
            thread = self._state.running_thread()
            buffer.fill(thread)
            if buffer.wait():
                break
        self._has_begun = True
        undo_log.append(buffer.position())
        try:
            batch = buffer.take(self._transfer)
        finally:
            if not buffer.ended:
                buffer.fill(thread)
        if self._transfer is not None:
            buffer.start_transfers(self._transfer)
        return batch
