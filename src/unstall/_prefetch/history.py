"""How far a source has been read.

For a source that is its own iterator, that record outlives the wrapper, since users may make a new wrapper each epoch.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from unstall._prefetch.background import BackgroundThread


class SourcePass:
    """The progress of one pass over the source. `Source.open` makes it, and the pass's buffer holds it."""

    def __init__(self, iterator: Iterator[Any] | None, length: int | None) -> None:
        """`iterator` is None if the source is its own iterator, because a `SourceHistory` must not refer to that."""
        self.iterator = iterator
        self.is_own_iterator = iterator is None  # the source then has one position for all passes
        self.length = length  # as it was before anything was read: some count down, and DALI's changes at the end
        # An error counts as a batch in both of these.
        self.batches_read = 0  # by the thread
        self.batches_taken = 0  # of those, by the consumer
        self.is_over = False  # the source has raised StopIteration, or is not wanted any more
        self.iterator_was_used = False  # an earlier pass has had batches from this very iterator
        self.begins_midway = False  # it begins where another wrapper left off, which may be just before the end

    def end(self) -> None:
        """Drop the iterator. That runs a generator's ``finally``, so call it on the thread that ran the rest."""
        self.iterator = None
        self.is_over = True


@dataclasses.dataclass
class SourceHistory:
    """Who read a source last, and how far. Nothing in it may refer to the source, which would then never be freed."""

    last_pass: SourcePass | None = None  # kept only if the source is its own iterator
    last_reader: "weakref.ref[Any] | None" = None  # the `PrefetchState` that read it last
    last_thread: BackgroundThread | None = None  # that reader's thread, which may still be inside the source


_histories: dict[int, SourceHistory] = {}  # by the id of the source, for as long as that lives


def history_of(source: Iterable[Any]) -> SourceHistory:
    """Return the history that all wrappers of an iterator share.

    A source that is no iterator, or that cannot be weakly referred to, gets a new history at each call.
    """
    can_share = isinstance(source, Iterator) and type(source).__weakrefoffset__ != 0
    if can_share and id(source) not in _histories:
        _histories[id(source)] = SourceHistory()
        finalizer = weakref.finalize(source, _histories.pop, id(source), None)
        finalizer.atexit = False
    return _histories.get(id(source), SourceHistory())
