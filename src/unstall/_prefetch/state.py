"""What the passes of one wrapper share: the thread, and the rules for what each ``iter()`` does with the source."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any

from torch.utils.data import DistributedSampler

from unstall._doctor.recording.events import Events
from unstall._errors import warn_user
from unstall._inspect.kinds import NotInspected
from unstall._prefetch.background import GRACE_SECONDS, BackgroundThread, ThreadSettings
from unstall._prefetch.buffer import PrefetchBuffer
from unstall._prefetch.history import SourcePass
from unstall._prefetch.iterator import PrefetchIterator
from unstall._prefetch.source import Source
from unstall._sampling.samplers import layers
from unstall._transport.device.transfer import Transfer, Transfers

# Dropping a wrapper waits only as long as an idle thread needs to end. A busy one ends when its call returns.
_DROP_SECONDS = 0.05


class PrefetchState(NotInspected):
    """The running state of one wrapper, in one process. It owns the background thread.

    The wrapper and each of its iterators refer to it, so the thread ends once all of those are gone.
    """

    def __init__(self, iterable: Iterable[Any], depth: int, copies_batches: bool) -> None:
        self.owner_pid = os.getpid()
        self.lock = threading.RLock()  # several threads may share the wrapper, or one iterator
        self.events = Events()
        self.transfers = Transfers()
        self.source = Source(iterable, copies_batches, self.events)
        self._depth = depth
        # The latest buffer of a source that is its own iterator, since the next pass may go on with it.
        self._kept_buffer: PrefetchBuffer | None = None
        self._kept_buffer_epochs: list[int] = []  # what `epochs` gave when that buffer was opened
        self._set_epoch_calls = 0
        self._iterators: weakref.WeakSet[PrefetchIterator] = weakref.WeakSet()
        self._thread: BackgroundThread | None = None

    def begin_pass(self, transfer: Transfer | None) -> PrefetchIterator:
        """Do the work of ``iter(wrapper)``: go on with the kept buffer if that is right, or else open a new one."""
        with self.lock:
            last_pass = self.source.history.last_pass
            if last_pass is not None:
                self._take_over_source()
            self._stop_thread_unless_it_has(ThreadSettings.current())
            buffer = self._kept_buffer
            if buffer is not None and self._can_go_on_with(buffer):
                buffer.fill(self.running_thread())
            else:
                buffer = self.open_buffer()
            if last_pass is not None and last_pass.length is None:
                self._warn_about_unsized_iterator(last_pass, buffer.source_pass)
            iterator = PrefetchIterator(self, buffer, transfer)
            self._iterators.add(iterator)
            return iterator

    def open_buffer(self) -> PrefetchBuffer:
        """Call the source's ``__iter__`` on the thread, and begin to read ahead.

        The consumer waits meanwhile, so whatever ``__iter__`` draws or raises, it does so in order.
        """
        thread = self.running_thread()
        self._kept_buffer = None
        open_source = functools.partial(self.source.open, is_stopping=lambda: thread.stopping)
        try:
            source_pass = thread.submit(open_source).result()
        except CancelledError:
            if not thread.stopping:  # the source itself raised it
                raise
            raise RuntimeError("unstall.prefetch was closed while a pass was beginning.") from None
        buffer = PrefetchBuffer(self.source, source_pass, self._depth)
        if source_pass.is_own_iterator:
            self._kept_buffer_epochs = self.epochs()
            self._kept_buffer = buffer
        buffer.fill(thread)
        return buffer

    def running_thread(self) -> BackgroundThread:
        """Return the thread, after starting a new one if there is none or it has been stopped."""
        if self._thread is None or self._thread.stopping:
            self._thread = BackgroundThread(ThreadSettings.current(), after=self._thread)
            self.source.history.last_reader = weakref.ref(self)
            self.source.history.last_thread = self._thread
        return self._thread

    def abandon(self, buffer: PrefetchBuffer | None) -> None:
        """Have the thread drop the iterator of a pass that is not wanted any more. This is safe in a finalizer.

        A source that is its own iterator is left as it is, for the next pass.
        """
        if buffer is not None and not buffer.source_pass.is_own_iterator and self._thread is not None:
            self._thread.submit_cleanup(buffer.source_pass.end)

    def length(self) -> int | None:
        """The number of batches in a whole pass, or None if the source does not know it."""
        buffer = self._kept_buffer
        if buffer is not None and not buffer.ended:  # an iterator's own length may count down during a pass
            return buffer.source_pass.length
        return self.source.length()

    def set_epoch(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the source's own ``set_epoch``, which is `method`, and count the call for `epochs`."""
        self._set_epoch_calls += 1
        return method(*args, **kwargs)

    def epochs(self) -> list[int]:
        """Return a value that changes by ``set_epoch`` on the wrapper or on a ``DistributedSampler``, and no other way.

        A sampler with an ``__iter__`` of its own is left out, since it may advance its epoch itself.
        """
        epochs = [self._set_epoch_calls]
        for layer in layers(self.source.iterable):
            if getattr(type(layer), "__iter__", None) is DistributedSampler.__iter__:
                epochs.append(layer.epoch)
        return epochs

    def close(self) -> None:
        """End the open passes and the thread. It takes no lock, since another thread may be waiting for a batch."""
        self._invalidate_iterators("This iterator's unstall.prefetch was closed in the middle of the pass.")
        if self._thread is not None:
            self._thread.stop(timeout=GRACE_SECONDS)
        self.transfers.close()

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self._thread is not None and not self._thread.stopping and self.owner_pid == getpid():
            self._thread.stop(timeout=_DROP_SECONDS)

    def _take_over_source(self) -> None:
        """Take a source that is its own iterator from whoever read it last: this wrapper, or another."""
        history = self.source.history
        assert history.last_reader is not None
        assert history.last_thread is not None
        last_reader = history.last_reader()
        if last_reader is not None:
            last_reader._invalidate_iterators(
                "A newer iterator has taken over this source, which can serve only one at a time."
            )
        if last_reader is not self:
            # The other wrapper's thread must leave the source first. Adopting it makes our next thread wait for that.
            history.last_thread.stop(timeout=0)
            self._thread = history.last_thread
            self._kept_buffer = None

    def _stop_thread_unless_it_has(self, settings: ThreadSettings) -> None:
        """Stop a thread with other settings, once it has run the jobs that are queued.

        A thread applies its settings only once, because a generator may have changed them, as with ``no_grad``.
        """
        if self._thread is not None and self._thread.settings != settings:
            with contextlib.suppress(CancelledError):
                self._thread.submit(lambda: None).result()
            self._thread.stop(timeout=0)

    def _can_go_on_with(self, buffer: PrefetchBuffer) -> bool:
        """Whether a new pass is to use the kept buffer instead of beginning anew."""
        if buffer.ended:
            return False
        if buffer.source_pass.length is None:  # it may have no end to be drained to
            return True
        # A pass from which nothing was taken is still whole.
        return buffer.source_pass.batches_taken == 0 and self._kept_buffer_epochs == self.epochs()

    def _warn_about_unsized_iterator(self, last_pass: SourcePass, this_pass: SourcePass) -> None:
        """Warn if batches may have been lost, or if the user may have expected the source to begin anew.

        An iterator without a length cannot be drained, and nothing tells whether it has been rewound.
        """
        name = type(self.source.iterable).__name__
        if this_pass is not last_pass:
            undelivered = last_pass.batches_read - last_pass.batches_taken
            if undelivered > 0:
                warn_user(
                    f"An earlier unstall.prefetch had read {undelivered} more batches from this {name} than "
                    "it delivered. Unless that has been rewound, they are lost. Keep one wrapper for all epochs."
                )
        elif this_pass.batches_taken and self.source.may_rewind():
            warn_user(
                f"unstall.prefetch goes on where it left this {name}, which is its own iterator and has no length, "
                "without calling its __iter__. To begin anew, give it a __len__, or make its __iter__ a generator."
            )

    def _invalidate_iterators(self, reason: str) -> None:
        for iterator in list(self._iterators):
            iterator.invalidate(reason)
        self._iterators.clear()
