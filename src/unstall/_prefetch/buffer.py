"""The batches of one pass that are loaded ahead, on the consumer's side."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from unstall._prefetch.background import Background
from unstall._prefetch.source import Loaded, Source
from unstall._prefetch.trail import SourcePass
from unstall._transport.device.transfer import TRANSFERS_AHEAD, Transfer


class _BufferEntry:
    def __init__(self) -> None:
        self.future: Future[Loaded | None] = Future()
        self.is_submitted = False
        self.finish: Callable[[], Any] | None = None


class BufferPosition(NamedTuple):
    """Where a buffer stood before a `take`."""

    buffer: "Buffer"
    slot: _BufferEntry
    taken: int

    def rewind(self, interruption: BaseException) -> None:
        self.buffer.put_back(self, interruption)


class Buffer:
    """There are always `depth` requests out, so how far the source gets in a pass does not depend on timing."""

    def __init__(self, source: Source, source_pass: SourcePass, depth: int) -> None:
        self.source_pass = source_pass
        self.ended = False
        self._source, self._depth = source, depth
        self._slots: deque[_BufferEntry] = deque()

    def fill(self, background: Background) -> None:
        """A slot is stored before it is submitted, so that Ctrl-C cannot leave a batch without one."""
        while len(self._slots) < self._depth:
            self._slots.append(_BufferEntry())
        for slot in list(self._slots):
            if not slot.is_submitted:
                background.submit(functools.partial(self._source.pull, self.source_pass), slot.future)
                slot.is_submitted = True

    def wait(self) -> bool:
        """Whether `take` can follow. If not, the thread was stopped before it read the batch: `fill` again."""
        try:
            self._slots[0].future.exception()
        except CancelledError:
            self._slots.popleft()
            return False
        except RuntimeError as error:  # Python's Condition raises it in place of a Ctrl-C that came as it began to wait
            raise error.__context__ or error from None
        return True

    def place(self) -> BufferPosition:
        return BufferPosition(self, self._slots[0], self.source_pass.taken)

    def put_back(self, place: BufferPosition, interruption: BaseException) -> None:
        """Undo a `take`, however far it got, unless the interruption is what the source itself raised."""
        if self.ended or place.slot.future.exception() is interruption:
            return
        place.slot.finish = None
        self.source_pass.taken = place.taken
        if place.slot not in self._slots:
            self._slots.appendleft(place.slot)

    def take(self, transfer: Transfer | None) -> Any:
        slot = self._slots.popleft()
        try:
            if slot.future.exception() is None and slot.future.result() is None:
                self.ended = True
                self._slots.clear()
                raise StopIteration
            self.source_pass.taken += 1
            loaded = slot.future.result()
            assert loaded is not None
            loaded.handover.accept()
            if transfer is None:
                return loaded.batch
            return transfer.move(loaded.batch) if slot.finish is None else slot.finish()
        finally:
            del slot  # an error's traceback would hold it, and it holds the error

    def move_ahead(self, transfer: Transfer) -> None:
        for slot in itertools.islice(self._slots, TRANSFERS_AHEAD):
            future = slot.future
            if slot.finish is not None or not future.done() or future.cancelled() or future.exception() is not None:
                continue
            if (loaded := future.result()) is not None:
                with contextlib.suppress(Exception):  # `take` will raise it at its turn
                    slot.finish = transfer.start(loaded.batch)
