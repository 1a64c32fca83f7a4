"""What a loader tells the `shard` that it reads, however deep in the dataset that lies, and what it hears back."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

from unstall._config.settings import StreamOptions
from unstall._errors import UserCodeError
from unstall._system.topology import Topology
from unstall._transport.messages import SourceDigest


class _Current(threading.local):
    context: "ReadingContext | None" = None


_current = _Current()


class ReadingContext:
    """Belongs to one `StreamPass`, which enters it around each call of the dataset."""

    def __init__(self, options: StreamOptions, topology: Topology, pass_number: int) -> None:
        self.max_skipped = options.max_skipped
        self.topology = topology
        self.pass_number = pass_number  # as all ranks count it
        # Readers open the same shards in the same order, and so give them the same numbers. Those that go on from
        # snapshots may be at different ones, and compare nothing.
        self.shard_numbers = itertools.count()
        self.compares_sources = True
        # The owner of the pass takes these after each batch:
        self.bad: list[tuple[Any, UserCodeError]] = []  # the position and the error of each item that was skipped
        self.source_digests: list[SourceDigest] = []
        self._outer: ReadingContext | None = None

    def __enter__(self) -> None:
        self._outer = _current.context
        _current.context = self

    def __exit__(self, *exception: object) -> None:
        _current.context = self._outer

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """The items that are skipped within this have been reported before, and are not counted again."""
        bad = self.bad
        self.bad = []
        try:
            yield
        finally:
            self.bad = bad


def current_context() -> ReadingContext | None:
    """Return the context of the loader that is reading on this thread, or None if it is not one of unstall's."""
    return _current.context
