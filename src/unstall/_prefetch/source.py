"""The user's iterable, and the rules that make each pass over it whole."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from unstall._doctor.recording.events import Events
from unstall._prefetch.copying import copy_batch
from unstall._prefetch.history import SourcePass, history_of
from unstall._transport.device.cuda import Handover
from unstall._transport.messages import Cost
from unstall._util.user_calls import calls_user_code

# A length can be wrong by a few batches. A source that runs on to twice its length, and this many more, has no end.
_EXTRA_BATCHES = 100


class SourceBatch(NamedTuple):
    """A batch as the background thread passes it to the consumer."""

    batch: Any
    handover: Handover  # for any tensors of the batch that are on a GPU


class Source:
    """Makes the calls into the user's iterable. A `PrefetchState` owns it.

    `open` and `read_batch` run on the background thread alone.
    """

    def __init__(self, iterable: Iterable[Any], copies_batches: bool, events: Events) -> None:
        self.iterable = iterable
        self._copies_batches = copies_batches
        self._events = events
        self.history = history_of(iterable)
        # The last iterator that gave a batch and then ended, in case the source's __iter__ returns it again.
        self._finished_iterator: object = None

    def length(self) -> int | None:
        """The source's length, or None if it is unknown. DALI's iterators say that with a length of zero or less."""
        try:
            length = len(self.iterable)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError, ValueError):  # ValueError is for a negative length
            return None
        if length == 0 and isinstance(self.iterable, Iterator):
            return None
        return length

    def may_rewind(self) -> bool:
        """Whether ``iter()`` might rewind this iterator, because its ``__iter__`` does more than return itself.

        One whose ``__len__`` says that it has no length, like DALI's, runs on.
        """
        kind = type(self.iterable)
        return_self = Iterator.__iter__.__code__
        code = getattr(kind.__iter__, "__code__", return_self)  # a method that is written in C has no code
        return code.co_code != return_self.co_code and not hasattr(kind, "__len__")

    @calls_user_code("loading")
    def open(self, is_stopping: Callable[[], bool]) -> SourcePass:
        """Begin a pass. A source that is its own iterator and has a length is first read to the end of its last one."""
        last_pass = self.history.last_pass
        if last_pass is not None and last_pass.batches_read and last_pass.length is not None:
            self._drain(last_pass, max_batches=2 * last_pass.length + _EXTRA_BATCHES, is_stopping=is_stopping)

        iterator = iter(self.iterable)
        is_own_iterator = iterator is self.iterable
        new_pass = SourcePass(None if is_own_iterator else iterator, self.length())
        if is_own_iterator and last_pass is not None:
            new_pass.iterator_was_used = last_pass.iterator_was_used or last_pass.batches_read > 0
            was_left_midway = last_pass.length is None and not last_pass.is_over
            new_pass.begins_midway = new_pass.iterator_was_used and was_left_midway
        else:
            new_pass.iterator_was_used = iterator is self._finished_iterator

        self.history.last_pass = new_pass if is_own_iterator else None
        self._finished_iterator = iterator if new_pass.iterator_was_used else None
        return new_pass

    @calls_user_code("loading")
    def read_batch(self, source_pass: SourcePass) -> SourceBatch | None:
        """Read the next batch, or return None at the end. A pass never asks the source again after StopIteration."""
        start = perf_counter()
        cpu_start = thread_time()
        try:
            batch = self._next(source_pass)
        except StopIteration:
            return None
        loading = perf_counter() - start
        if self._copies_batches:
            batch = copy_batch(batch)
        self._events.worked(Cost(loading=loading, total=perf_counter() - start, cpu=thread_time() - cpu_start), None)
        return SourceBatch(batch, Handover(batch))

    def _next(self, source_pass: SourcePass) -> Any:
        """Call the source's ``next()``, and keep count. An iterator that an earlier pass used up is an error."""
        if source_pass.is_over:
            raise StopIteration
        iterator: Any = self.iterable if source_pass.is_own_iterator else source_pass.iterator
        source_pass.batches_read += 1  # beforehand, since an error counts too
        try:
            return next(iterator)
        except StopIteration:
            source_pass.batches_read -= 1
            source_pass.end()
            if source_pass.batches_read:
                self._finished_iterator = iterator
            elif source_pass.iterator_was_used and not source_pass.begins_midway:
                raise RuntimeError(
                    f"The {type(self.iterable).__name__} given to unstall.prefetch is used up, so this epoch would be "
                    "empty. Pass an object whose __iter__ begins anew, or call prefetch on a new iterator each epoch."
                ) from None
            raise

    def _drain(self, source_pass: SourcePass, max_batches: int, is_stopping: Callable[[], bool]) -> None:
        """Read an abandoned pass to its end, since such a source rewinds only there. Batches and errors are dropped."""
        last_error = None
        for _ in range(max_batches):
            if is_stopping():
                raise RuntimeError("unstall.prefetch was closed while it was finishing the last pass.")
            try:
                self._next(source_pass)
            except StopIteration:
                return
            except Exception as error:
                last_error = error
        raise RuntimeError(
            f"The {type(self.iterable).__name__} given to unstall.prefetch has a length of {source_pass.length}, but "
            f"has not ended after {source_pass.batches_read} batches, so no new pass can begin. If it is endless, hide "
            "its length: prefetch(batch for batch in source) goes on where it was at each iter()."
        ) from last_error
