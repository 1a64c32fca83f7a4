"""What all the passes of one loader share."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from unstall._doctor.recording.events import Events
from unstall._executor.base import Executor
from unstall._executor.in_process_stream import MainProcessStream
from unstall._executor.worker_manager import WorkerManager
from unstall._inspect.kinds import NotInspected
from unstall._sampling.history import PassHistory
from unstall._transport.device.transfer import Transfers


class LoaderState(NotInspected):
    """A loader's running state: its workers, its history, its records, and the lock that guards them.

    The `IteratorFactory` makes it, and it lives as long as the loader or any of its iterators. `close` releases the
    workers and the buffers, and leaves it ready for another epoch.
    """

    def __init__(self) -> None:
        self.owner_pid = os.getpid()
        self.lock = threading.RLock()
        self.events = Events()
        self.history = PassHistory()
        self.transfers = Transfers()
        self.main_process_stream = MainProcessStream()
        self.worker_manager = WorkerManager(self.events)
        # The index and the error of each sample that was left out of the batch that is being delivered.
        self.new_bad_samples: list[tuple[Any, Exception]] = []
        self.executors: weakref.WeakSet[Executor] = weakref.WeakSet()  # those that load ahead, and so hold batches
        self.generation = 0  # advances when what was loaded ahead must be dropped
        # A signal handler can run in the middle of any call, on the thread that holds the lock. It must not take away
        # the workers that the call is using. So while `is_busy` is set, what a handler asks for waits in `postponed`.
        self.is_busy = False
        self.postponed: list[Callable[[], None]] = []

    def refresh(self, reason: str = "refresh() was called") -> None:
        """Drop what was loaded ahead and stop the workers, except those that an iterable dataset's pass needs."""
        self.when_idle(functools.partial(self.refresh_now, reason))

    def refresh_now(self, reason: str) -> None:
        """Like `refresh`, for a caller that already holds the lock and has set `is_busy`."""
        self.generation += 1
        self.worker_manager.stop(reason, keep_streams=True)

    def close(self) -> None:
        """Stop all workers, and free the buffers."""
        self.when_idle(self._close_now)

    def _close_now(self) -> None:
        self.generation += 1
        self.worker_manager.close()
        for executor in list(self.executors):
            executor.close()
        self.transfers.close()

    def when_idle(self, action: Callable[[], None]) -> None:
        """Run an action under the lock. If a signal handler asks, it runs once the interrupted call has ended."""
        with self.lock:
            if self.is_busy:
                self.postponed.append(action)
                return
            try:
                self.is_busy = True
                action()
            finally:
                self.is_busy = False
                self.run_postponed()

    def run_postponed(self) -> None:
        """Run the actions that had to wait. Call it after clearing `is_busy`."""
        while self.postponed and not self.is_busy:
            self.when_idle(self.postponed.pop())
