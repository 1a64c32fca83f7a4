"""What a loader tells the `shard` that it reads, however deep in the dataset that lies, and what it hears back."""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

from unstall._config.settings import StreamOptions
from unstall._errors import UserCodeError
from unstall._system.topology import Topology
from unstall._transport.messages import SourceDigest

_Method = TypeVar("_Method", bound=Callable[..., Any])

_reading_code: list[CodeType] = []


class ReadingContext:
    """Belongs to one `StreamPass`, whose methods that call the dataset are marked with `gives_context`."""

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

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """The items that are skipped within this have been reported before, and are not counted again."""
        bad = self.bad
        self.bad = []
        try:
            yield
        finally:
            self.bad = bad


def gives_context(method: _Method) -> _Method:
    """A decorator. While the method runs, `current_context` returns its object's `context`."""
    _reading_code.append(method.__code__)
    return method


def current_context() -> ReadingContext | None:
    """Return the context of the loader that is reading on this thread, or None if it is not one of unstall's.

    It reads the stack, since Ctrl-C could leave a variable set.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if any(frame.f_code is code for code in _reading_code):
            context: ReadingContext = frame.f_locals["self"].context
            return context
    return None
