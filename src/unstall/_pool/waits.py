"""The main process's wait for a batch."""

from collections.abc import Callable, Collection
from time import monotonic
from typing import NamedTuple

LONG_WAIT_SECONDS = 60.0  # with no timeout, a wait this long is logged


class TimedOutError(Exception):
    """The loader's ``timeout`` has passed. Executors give the user torch's RuntimeError, with the same text."""


class Awaited(NamedTuple):
    """What the main process is waiting for."""

    description: str  # completes "waiting for ..."
    task_ids: Collection[int]  # the tasks that it depends on


class Wait:
    """The wait for one batch, which may span several calls of `Supervisor.collect`.

    An executor makes one when it finds that the batch is not ready. A `timeout` of 0 means none. `awaited` is called
    only to word a message.
    """

    def __init__(self, timeout: float, awaited: Callable[[], Awaited], clock: Callable[[], float] = monotonic) -> None:
        self.timeout = timeout
        self.awaited = awaited
        self.clock = clock
        self.restart()

    def restart(self) -> None:
        """Count the timeout from now."""
        self.deadline = self.clock() + (self.timeout or LONG_WAIT_SECONDS)
