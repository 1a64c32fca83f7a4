"""The batches of one pass that are read ahead, on the consumer's side."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from unstall._prefetch.background import BackgroundThread
from unstall._prefetch.history import SourcePass
from unstall._prefetch.source import Source, SourceBatch
from unstall._transport.device.transfer import TRANSFERS_AHEAD, Transfer


class _BufferEntry:
    """The request for one batch, from before it is submitted until the consumer takes it."""

    def __init__(self) -> None:
        self.future: Future[SourceBatch | None] = Future()  # the result is None at the end of the pass
        self.is_submitted = False
        self.finish_transfer: Callable[[], Any] | None = None  # what `Transfer.start` returned


class BufferPosition(NamedTuple):
    """Where a buffer stood before a `take`, so that Ctrl-C can be undone."""

    buffer: "PrefetchBuffer"
    entry: _BufferEntry  # the first in the buffer
    batches_taken: int

    def rewind(self, interruption: BaseException) -> None:
        """Put the buffer back to this position."""
        self.buffer.undo_take(self, interruption)


class PrefetchBuffer:
    """The requests for the next batches of one pass, in order.

    There are always `depth` of them, so how far the source gets in a pass does not depend on timing. The pass's
    iterator owns the buffer. If the source is its own iterator, the `PrefetchState` keeps it too, for the next pass.
    """

    def __init__(self, source: Source, source_pass: SourcePass, depth: int) -> None:
        self.source_pass = source_pass
        self.ended = False  # the consumer has reached the end of the pass
        self._source = source
        self._depth = depth
        self._entries: deque[_BufferEntry] = deque()

    def fill(self, thread: BackgroundThread) -> None:
        """Request batches until `depth` are outstanding."""
        # An entry is stored before it is submitted, so that Ctrl-C cannot leave a batch without one.
        while len(self._entries) < self._depth:
            self._entries.append(_BufferEntry())
        for entry in list(self._entries):
            if not entry.is_submitted:
                thread.submit(functools.partial(self._source.read_batch, self.source_pass), entry.future)
                entry.is_submitted = True

    def wait(self) -> bool:
        """Wait for the first request, and return whether `take` can follow.

        If not, the thread was stopped before it read the batch, and the caller must `fill` and wait again.
        """
        try:
            self._entries[0].future.exception()  # unlike result(), it does not raise the source's error
        except CancelledError:
            self._entries.popleft()
            return False
        except RuntimeError as error:  # Python's Condition raises it in place of a Ctrl-C that came as it began to wait
            if error.__context__ is not None:
                raise error.__context__ from None
            raise
        return True

    def position(self) -> BufferPosition:
        """Note where the buffer stands, between `wait` and `take`."""
        return BufferPosition(self, self._entries[0], self.source_pass.batches_taken)

    def undo_take(self, position: BufferPosition, interruption: BaseException) -> None:
        """Undo a `take`, however far it got, unless the interruption is what the source itself raised."""
        if self.ended or position.entry.future.exception() is interruption:
            return
        position.entry.finish_transfer = None
        self.source_pass.batches_taken = position.batches_taken
        if position.entry not in self._entries:
            self._entries.appendleft(position.entry)

    def take(self, transfer: Transfer | None) -> Any:
        """Remove the first batch and return it. Raises the source's error in its place, or StopIteration at the end."""
        entry = self._entries.popleft()
        try:
            if entry.future.exception() is None and entry.future.result() is None:
                self.ended = True
                self._entries.clear()
                raise StopIteration
            self.source_pass.batches_taken += 1
            ready = entry.future.result()
            assert ready is not None
            ready.handover.accept()
            if transfer is None:
                return ready.batch
            if entry.finish_transfer is None:
                return transfer.move(ready.batch)
            return entry.finish_transfer()
        finally:
            del entry  # it holds the error, whose traceback holds this frame: that would be a cycle

    def start_transfers(self, transfer: Transfer) -> None:
        """Begin to move the next few batches to the device, as far as they have been read."""
        for entry in itertools.islice(self._entries, TRANSFERS_AHEAD):
            if entry.finish_transfer is not None:
                continue
            future = entry.future
            has_result = future.done() and not future.cancelled() and future.exception() is None
            if not has_result:
                continue
            ready = future.result()
            if ready is not None:
                with contextlib.suppress(Exception):  # `take` will raise it at its turn
                    entry.finish_transfer = transfer.start(ready.batch)
